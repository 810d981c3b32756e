"""Layouts: their names, and what must hold for any pattern of kinds and options."""

import re

import pytest
import torch
from hypothesis import given, settings, strategies as st

from headlab.model import Layout, ModelConfig, ModelError, cache_bytes
from tests.helpers import ROOT, random_ids, random_model, small_config

SOFTMAX = ["-window1", "-window4", "-window17"], ["-share2", "-share3"], ["-conv2", "-conv4"]
SOFTMAX += ["-qk_norm"], ["-gate"], ["-sink"], ["-nope"]
OPTIONS = dict.fromkeys(["mha", "gqa", "gqa-kv4", "mqa", "mla", "mla-c12-r2"], SOFTMAX)
OPTIONS |= {"delta": (["-negative"], ["-conv_width2"]), "recurrent": (["-decay0.5"],)}


@st.composite
def parts(draw):
    kind = draw(st.sampled_from(list(OPTIONS)))
    options = [draw(st.sampled_from(["", *choices])) for choices in OPTIONS[kind]]
    return draw(st.sampled_from(["", "2x"])) + kind + "".join(options)


@given(
    name=st.lists(parts(), min_size=1, max_size=3).map("+".join),
    chunks=st.lists(st.sampled_from([1, 1, 2, 3, 7, 20]), min_size=2, max_size=5),
    bits=st.sampled_from([(), (), (8,)]),
)
@settings(max_examples=60)
@torch.no_grad()
def test_any_layout_is_causal_cached_costed_and_named(name, chunks, bits):
    length = sum(chunks)
    model, ids = random_model(name, layers=6, context=100), random_ids(2, length)
    config, whole = model.config, model(ids)

    cache = model.new_cache(2, length)
    pieces = [model(chunk, cache) for chunk in ids.split(chunks, 1)]
    torch.testing.assert_close(torch.cat(pieces, 1), whole, atol=5e-4, rtol=0)
    assert cache.nbytes == 2 * cache_bytes(config, length, itemsize=4)
    packed = random_model(name, layers=6, context=100, cache_bits=bits).bfloat16()
    assert packed.new_cache(1, length).nbytes == cache_bytes(packed.config, length)

    kept = chunks[0]
    changed = torch.cat([ids[:, :kept], ids[:, kept:] + 1], 1)
    assert torch.equal(model(changed)[:, :kept], whole[:, :kept])

    layout = config.layout
    assert Layout.parse(layout.name, layout.width, heads=1) == layout
    flat = {"model.width": layout.width} | layout.settings
    assert Layout.from_settings(flat) == layout
    assert ModelConfig(**config.to_dict()) == config


@pytest.mark.parametrize(
    ("typed", "printed"),
    [
        ("mha", "mha-h8-kv8"),
        ("gqa", "gqa-h8-kv2"),
        ("gqa-kv1", "mqa-h8-kv1"),
        ("gqa-kv8", "mha-h8-kv8"),
        ("2xgqa+gqa", "gqa-h8-kv2"),
        ("mla-c20-r4", "mla-h8-c20-r4"),
        ("gqa-d32-sink-conv4", "gqa-h8-kv2-d32-conv4-sink"),
        ("gqa-window128-sink+gqa-sink", "gqa-h8-kv2-window128-full_every2-sink"),
        ("3xdelta+gqa", "delta-h8-kv2-full_every4"),
        ("3xdelta-negative+mla", "3xdelta-h8-negative+mla"),
        ("3xgqa+gqa-nope", "3xgqa-h8-kv2+gqa-kv2-nope"),
    ],
)
def test_each_model_has_one_name(typed, printed):
    assert Layout.parse(typed, 128).name == printed


def test_a_setting_goes_to_each_part_that_has_it():
    layout = Layout.parse("delta+mla+gqa-conv2", 128, conv=4, negative=True)
    assert layout == Layout.parse("delta-negative+mla-conv4+gqa-conv2", 128)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("", "cannot read"),
        ("gqa+", "cannot read"),
        ("0xgqa", "cannot read"),
        ("gqa-sinks", "unknown part, 'sinks'"),
        ("gqa-kv3", "does not divide"),
        ("mha-kv2", "write gqa-kv2"),
        ("gqa-h4+gqa-h8", "same heads"),
        ("9999xgqa", "more than 4,096"),
        ("gqa-pruned3-0a0a0a0a", "init="),
        ("delta-nope+gqa", "DeltaNet has none"),
    ],
)
def test_a_name_that_means_nothing_is_refused(name, message):
    with pytest.raises(ModelError, match=message):
        Layout.parse(name, 128)


def test_a_pattern_longer_than_the_model_is_refused():
    with pytest.raises(ModelError, match="repeats every 4 layers"):
        small_config().with_layout(Layout.parse("3xdelta+mla", 32))


def test_the_known_models_in_the_docs_can_be_built():
    table = (ROOT / "docs/attention.md").read_text().partition("## Known models")[2]
    names = re.findall(r"(?m)^\|[^|]+\| `([^\s=]+)` \|", table.partition("\n## ")[0])
    assert len(names) > 8
    for name in names:
        config = ModelConfig(100, 8192, 12, 128).with_layout(Layout.parse(name, 128))
        assert cache_bytes(config, 8192) > 0
