from dataclasses import replace

import pytest
import torch

from headlab.model import GPT, Generation, LayerSpec, ModelError, Sampling, cache_bytes
from headlab.tools.compress.bits import with_cache_bits
from tests.helpers import IMPORTED, random_ids, small_config

CENTRED = LayerSpec("lowrank", {"rank": 20, "rotary": 6, "centred": True})
MIXED = CENTRED, LayerSpec("grouped"), LayerSpec("lowrank", {"rank": 9, "rotary": 0})


def mixed_model(bits=16, **changes):
    model = GPT(replace(small_config(layers=3, **changes), pattern=MIXED), seed=None)
    generator = torch.Generator().manual_seed(0)
    for parameter in model.requires_grad_(False).parameters():
        parameter.copy_(0.3 * torch.randn(parameter.shape, generator=generator) + (parameter == 1))
    return with_cache_bits(model.eval(), bits).requires_grad_(False)


@pytest.mark.parametrize("changes", [{}, IMPORTED], ids=["plain", "imported"])
@pytest.mark.parametrize("bits", [16, 3])
def test_absorbed_decoding_equals_the_whole_pass_and_holds_the_planned_bytes(bits, changes):
    model, ids = mixed_model(bits, **changes), random_ids(2, 16)
    cache = model.new_cache(2, 16)
    pieces = [model(chunk, cache) for chunk in ids.split([3, 1, 4, 1, 1, 6], 1)]
    torch.testing.assert_close(torch.cat(pieces, 1), model(ids), atol=1e-4, rtol=0)
    assert cache.nbytes == 2 * cache_bytes(model.config, 16, itemsize=4)


def test_decoding_never_expands_the_cache():
    model, rows = mixed_model(), []
    cache = model.new_cache(1)
    model(random_ids(1, 5), cache)
    model.attentions[0].expand.register_forward_hook(lambda *_: rows.append(1))
    model(random_ids(1, 1), cache)
    assert not rows
    assert [tensor.size(-1) for tensor in cache.tensors] == [20, 8, 9]


def test_rows_of_unequal_length_decode_as_they_do_alone():
    model, prompts = mixed_model(), [[1, 2, 3, 4, 5], [6, 7]]
    greedy = Sampling(temperature=0)
    together = list(Generation(model, prompts, 6, greedy))
    for row, prompt in enumerate(prompts):
        alone = Generation(model, [prompt], 6, greedy, use_cache=False)
        assert [step[row] for step in together] == [step[0] for step in alone]


@pytest.mark.parametrize(
    ("options", "changes", "message"),
    [
        ({"rank": 0}, {}, "rank must be 1 or more"),
        ({"rank": 8, "rotary": 3}, {}, "even and at most rank=8"),
        ({"rank": 8, "rotary": 10}, {}, "even and at most rank=8"),
        ({"rotary": 2}, {"block": "gpt2"}, "needs block=llama"),
        ({"rotary": 0, "centred": True}, {}, "centred needs rotary"),
        ({}, {"groups": [[1, 2], [2]]}, "same number of query heads"),
    ],
)
def test_impossible_options_are_refused(options, changes, message):
    with pytest.raises(ModelError, match=message):
        GPT(small_config(pattern=(LayerSpec("lowrank", options),), **changes))
