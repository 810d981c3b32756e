"""A group's name shows what sets it apart, as in gqa-kv2, mha-h16 or mqa layers=6.

The baseline is chosen by name, and under a budget a group is labelled as the target would be.
"""

import re
from dataclasses import replace
from functools import cache
from pathlib import PurePath
from typing import Any

from headlab.errors import UserError
from headlab.model import Layout
from headlab.tools.target import Target, size_of
from headlab.wording import printable

from .groups import LAYOUT_KEYS, Group, differing

ORDER = {"mha": 0, "gqa": 1, "mqa": 2, "mla": 3}  # other kinds come after these
# A key that begins as on the left goes unsaid if one that begins as on the right differs too.
FOLLOWS: dict[str, str | tuple[str, ...]] = {
    "model.": ("model.name", "init"),
    "model.mlp_width": "model.width",
    "match": "init",
    "data.": "data.name",
    "data_hash": ("data.", "tokenizer.", "init"),
    "tokenizer.": ("tokenizer.kind", "init"),
    "optimizer.": "optimizer.kind",
    "train.warmup_steps": "train.steps",
    "train.lr": ("optimizer.kind", "model.width"),
}


def is_ladder(groups: list[Group]) -> bool:
    return all(group.first.study == "ladder" for group in groups)


def name_and_sort(groups: list[Group]) -> None:
    keys, ladder = differing(groups), is_ladder(groups)
    unsaid = (*LAYOUT_KEYS, "train.steps") if ladder else LAYOUT_KEYS  # its steps follow its size
    others = [key for key in keys if not key.startswith(unsaid)]
    main = [key for key in others if not follows(key, keys)]
    for group in groups:
        group.layout_name = printable(layout_name(group, keys))
    with_layout = not main or len({group.layout_name for group in groups}) > 1
    # The shortest names that tell all groups apart. Two paths can end alike.
    for said, whole_paths in (main, False), (others, False), (main, True), (keys, True):
        for group in groups:
            words = [word(key, group.settings.get(key), said, whole_paths) for key in said]
            group.label = group.name = " ".join(
                [group.layout_name, *words] if with_layout else words
            )
        if len({group.name for group in groups}) == len(groups):
            break
    groups.sort(key=lambda group: (ORDER.get(group.settings["attn.kind"], 4), natural(group.name)))
    if ladder:
        groups.sort(key=lambda group: group.size)


def name_at_target(groups: list[Group], target: Target) -> None:
    for group in groups:
        config = group.first.config
        layout = target.stood_for(Layout.from_settings(config), size_of(config))
        group.label, group.cache = layout.short_name, target.cache_bytes(layout)
        group.fits = group.cache <= target.cache_budget
    if len({group.label for group in groups}) < len(groups):  # more differs than the layout
        for group in groups:
            group.label += f" ({group.name})"


def follows(key: str, keys: list[str]) -> bool:
    return any(
        key.startswith(start) and other != key and other.startswith(leaders)
        for start, leaders in FOLLOWS.items()
        for other in keys
    )


def layout_name(group: Group, keys: list[str]) -> str:
    stored: str = group.summary.get("head_config", group.settings["attn.kind"])
    if not group.layout:
        return stored
    name = short_name(group.layout, "heads" in keys, "head_dim" in keys)
    if group.settings.get("init"):  # it says more than the sizes of a converted model's layers
        name = group.layout.kind if "layout" in group.settings else name
        name += "".join(re.findall(r"-pruned\d+|-bits", stored))
    return name


@cache
def short_name(layout: Layout, with_heads: bool, with_head_dim: bool) -> str:
    if not with_head_dim:  # at this width, the name leaves it out
        layout = replace(layout, width=layout.heads * layout.head_dim)
    kind, dash, rest = layout.short_name.partition("-")
    return f"{kind}-h{layout.heads}{dash}{rest}" if with_heads else layout.short_name


def word(key: str, value: Any, keys: list[str], whole_paths: bool) -> str:
    section, _, last = key.rpartition(".")
    if last in ("name", "kind"):
        key = section
    elif sum(other.endswith(f".{last}") for other in keys) == 1:
        key = last
    if isinstance(value, str) and not whole_paths:
        value = PurePath(value.removesuffix("/last.ckpt")).name
    return printable(f"{key}={'none' if value is None else value}")


def natural(name: str) -> list[str | float]:
    """A sort key that puts 2 before 16. The pieces are text and numbers in turn."""
    pieces = re.split(r"([0-9]+\.?[0-9]*(?:e[-+][0-9]+)?)", name)
    return [float(piece) if index % 2 else piece for index, piece in enumerate(pieces)]


def set_baselines(groups: list[Group], wanted: str | None) -> None:
    """In a ladder, each size has its own. Unless another is wanted, it is the first group."""
    if ladder := is_ladder(groups):  # "mqa width=32" stands for that layout at every size
        wanted = next((group.layout_name for group in groups if group.name == wanted), wanted)
    for group in groups:
        peers = [other for other in groups if not ladder or other.size == group.size]
        group.baseline = find_group(peers, wanted) if wanted else peers[0]


def find_group(groups: list[Group], wanted: str) -> Group:
    """By its name, or by words that fit it alone, such as gqa or heads=8."""
    words = set(wanted.lower().split())
    found = [group for group in groups if group.name == wanted]
    found = found or [group for group in groups if words <= aliases(group)]
    if len(found) != 1:
        cause = "fits several groups" if found else "fits no group"
        names = ", ".join(repr(group.name) for group in found or groups)
        raise UserError(f"--baseline {wanted!r} {cause}. Choose one of {names}")
    return found[0]


def aliases(group: Group) -> set[str]:
    kind, full_name = group.settings["attn.kind"], group.summary.get("head_config")
    names = f"{group.name} {group.label} {full_name}"
    settings = " ".join(f"{key}={value}" for key, value in group.settings.items())
    return set(f"{names} {kind} attn={kind} {settings}".lower().split())
