"""A layout: each layer's attention and the sizes of its heads, to and from a name.

gqa-h8-kv2-window64     a kind, then its sizes and options
3xdelta+mla             a pattern, repeated over the layers: each part is so many layers
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

from .errors import LIMITS, ModelError, require_range
from .kinds import attention_class
from .names import LETTERS, PRESETS, digest, option_defaults, parse_part, require_meaning, spell


def divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


def default_kv_heads(heads: int) -> int:
    """GQA's default: the divisor nearest a quarter of `heads`, and 1 only if it must be."""
    proper = divisors(heads)[1:-1] or [1]
    return min(proper, key=lambda kv_heads: abs(kv_heads - heads / 4))


def usual_head_dim(width: int, heads: int) -> int:
    if width % heads:
        raise ModelError(
            f"heads={heads} does not divide width={width}. Use one of {divisors(width)[:-1]}, "
            f"or give a head size as well, such as head_dim={max(2, width // heads // 2 * 2)}"
        )
    return width // heads


@dataclass(frozen=True)
class LayerSpec:
    """One layer's attention: a registered kind, and values for that kind's `Options`."""

    kind: str
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    kv_heads: int | None = None  # where it differs from the layout's

    def __post_init__(self) -> None:
        for name, value in self.options.items():
            if not isinstance(value, bool | int | float | str | None):  # or it could not be saved
                raise ModelError(f"option {name} must be a number, text, a bool or None: {value!r}")

    def expanded(self) -> tuple["LayerSpec", ...]:
        """The layers that `attn=` makes of it, such as three with a window and one without."""
        kind = attention_class(self.kind)
        layers = kind.pattern(kind.make_options(**self.options))
        return tuple(replace(layer, kv_heads=layer.kv_heads or self.kv_heads) for layer in layers)


@dataclass(frozen=True)
class Layout:
    """Kept in one standard form, so that two ways to spell a model's attention are equal."""

    pattern: tuple[LayerSpec, ...]  # repeated over the layers
    width: int
    heads: int
    kv_heads: int | None  # of the first layer that has KV heads
    head_dim: int

    def __post_init__(self) -> None:
        for name in "width", "heads", "head_dim":
            require_range(self, name, LIMITS[name])
        layers = [self._checked(layer) for spec in self.pattern for layer in spelled_out(spec)]
        kv_heads = next((layer.kv_heads for layer in layers if layer.kv_heads), None)
        layers = [replace(s, kv_heads=None) if s.kv_heads == kv_heads else s for s in layers]
        period = next(n for n in divisors(len(layers)) if layers[n:] == layers[:-n])
        object.__setattr__(self, "pattern", tuple(layers[:period]))
        object.__setattr__(self, "kv_heads", kv_heads)

    def _checked(self, spec: LayerSpec) -> LayerSpec:
        kind = attention_class(spec.kind)
        options = kind.spec(kind.make_options(**spec.options)).options
        options = kind.default_sizes(options, self.heads, self.head_dim) | options
        kind.make_options(**options)
        if not kind.has_kv_heads:
            return LayerSpec(spec.kind, options)
        kv_heads = next(n for n in (spec.kv_heads, self.kv_heads, self.heads) if n is not None)
        if kv_heads not in divisors(self.heads):
            raise ModelError(
                f"kv_heads={kv_heads} does not divide heads={self.heads}: "
                f"use one of {divisors(self.heads)}"
            )
        return LayerSpec(spec.kind, options, kv_heads)

    @classmethod
    def parse(
        cls,
        name: str,
        width: int,
        heads: int = 8,
        kv_heads: int | None = None,
        head_dim: int | None = None,
        **options: Any,
    ) -> "Layout":
        """What `name` spells. The arguments fill in the rest; options go to each part with them."""
        parts = [parse_part(text) for text in re.split(r"(?<!\de)\+", name)]  # not within 1e+20
        sizes: dict[str, Any] = {"heads": heads, "head_dim": head_dim}
        for size in sizes:
            if len(spelled := {values.pop(size) for *_, values in parts if size in values}) > 1:
                raise ModelError(f"layout={name} must have the same {size} in all its parts")
            sizes[size] = spelled.pop() if spelled else sizes[size]
        shape = cls((LayerSpec("grouped"),), width, sizes["heads"], None, 1)  # checks the limits
        heads, head_dim = shape.heads, sizes["head_dim"]
        head_dim = usual_head_dim(width, heads) if head_dim is None else head_dim

        alone = len(parts) == 1 and parts[0][0] is None
        pattern: list[LayerSpec] = []
        unused = {key for key, value in options.items() if value is not None}
        for count, preset, values in parts:
            kind = PRESETS.get(preset, preset)
            own = option_defaults(kind) if alone else attention_class(kind).layer_options()
            unused -= set(own)
            values = {key: value for key, value in options.items() if key in own} | values
            fixed = {"mha": heads, "mqa": 1}.get(preset)
            usual = default_kv_heads(heads) if kv_heads is None else kv_heads
            groups = values.pop("kv_heads", fixed or usual)
            if fixed and groups != fixed:
                raise ModelError(f"{preset} has kv_heads={fixed}: write gqa-kv{groups}")
            spec = LayerSpec(kind, values, groups)
            pattern += spec.expanded() if alone else [spec] * (count or 1)
        if unused:
            require_meaning(min(unused), name)
            known = sorted({key for spec in pattern for key in option_defaults(spec.kind)})
            raise ModelError(
                f"{name} has no setting attn.{min(unused)}. It takes {', '.join(known) or 'none'}"
            )
        if len(pattern) > LIMITS["layers"]:
            raise ModelError(f"layout={name} has more than {LIMITS['layers']:,} layers")
        return cls(tuple(pattern), width, heads, None, head_dim)

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> "Layout":
        """From a run's config, with dotted keys. `layout` goes before `attn.kind`."""
        options = {k.removeprefix("attn."): v for k, v in settings.items() if k.startswith("attn.")}
        kind = options.pop("kind", None)
        name, kv_heads = settings.get("layout") or kind, settings["kv_heads"]
        sizes = settings["model.width"], settings["heads"], kv_heads, settings["head_dim"]
        layout = cls.parse(name, *sizes, **options)
        used = {None, layout.kv_heads, *(layer.kv_heads for layer in layout.pattern)}
        if kv_heads not in used and layout.kind in PRESETS:
            raise ModelError(
                f"{name} has kv_heads={layout.kv_heads or 'null'}, not {kv_heads}. "
                f"Leave kv_heads out, or use attn=gqa with one of {divisors(layout.heads)}. "
                "To sweep unlike kinds, name them: layout=gqa-kv4,gqa-kv2,mla"
            )
        return layout

    @property
    def settings(self) -> dict[str, Any]:
        """The config keys that give this layout."""
        found = {"heads": self.heads, "kv_heads": self.kv_heads, "head_dim": self.head_dim}
        if not (spec := self._as_one_kind()):
            return {"layout": self.name, "attn.kind": self.kind, **found}
        return {"attn.kind": self.kind, **found} | {f"attn.{k}": v for k, v in spec.options.items()}

    @property
    def kind(self) -> str:
        """As `attn=` calls it. A pattern's kinds are joined, as in delta+mla."""
        specs = [spec] if (spec := self._as_one_kind()) else self.pattern
        return "+".join(dict.fromkeys(map(self._preset, specs)))

    @property
    def name(self) -> str:
        return self._spell(with_heads=True)

    @property
    def short_name(self) -> str:
        """Without the heads, for a table in which all have the same."""
        return self.abbreviated(self._spell(with_heads=False), 60)

    def abbreviated(self, name: str, longest: int) -> str:
        """A converted model has sizes of its own in each layer, which are too many to read."""
        return name if len(name) <= longest else f"{self.kind}-pattern{digest(self.name)}"

    def _as_one_kind(self) -> LayerSpec | None:
        """The kind and options that `attn=` would turn into this pattern, if there are any."""
        first, last = self.pattern[0], self.pattern[-1]
        hybrid = {**last.options, **first.options, "full_every": len(self.pattern)}
        for spec in *self.pattern, LayerSpec(first.kind, hybrid):
            with suppress(ModelError):
                if replace(self, pattern=spec.expanded()) == self:
                    return spec
        return None

    def _preset(self, spec: LayerSpec) -> str:
        if spec.kind != "grouped":
            return "mla" if spec.kind == "latent" else spec.kind
        return {1: "mqa", self.heads: "mha"}.get(spec.kv_heads or self.kv_heads or 0, "gqa")

    def _spell(self, with_heads: bool) -> str:
        one = self._as_one_kind()
        runs = [(one, 1)] if one else [(s, len(list(run))) for s, run in groupby(self.pattern)]
        parts: list[str] = []
        for spec, count in runs:
            kind, preset = attention_class(spec.kind), self._preset(spec)
            values = {"heads": self.heads} if with_heads and not parts else {}
            kv_heads = spec.kv_heads or self.kv_heads
            evident = preset in ("mha", "mqa") and not with_heads
            if kv_heads and (one or kind.has_kv_heads) and not evident:
                values["kv_heads"] = kv_heads
            if self.heads * self.head_dim != self.width and not parts:
                values["head_dim"] = self.head_dim
            usual = option_defaults(spec.kind)
            sizes = kind.default_sizes({}, self.heads, self.head_dim)
            if sizes.items() <= spec.options.items():
                usual |= sizes
            options = usual | dict(spec.options)
            for key in sorted(options, key=lambda key: key not in LETTERS):  # sizes come first
                if options[key] != usual[key]:
                    values[key] = options[key]
            counted = count > 1 or (len(runs) == 1 and not one)
            words = [f"{count}x{preset}" if counted else preset, *map(spell, values.items())]
            parts.append("-".join(words))
        return "+".join(parts)


def spelled_out(spec: LayerSpec) -> tuple[LayerSpec, ...]:
    """`full_every` becomes layers of their own, so that a layer's options describe it alone."""
    layers = spec.expanded() if spec.options.get("full_every") else (spec,)
    return (spec,) if any(layer.options.get("full_every") for layer in layers) else layers
