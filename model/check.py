"""Before a run: is this a causal language model, and does its cache work?

A layer that sees the future gets a wonderful loss, and nothing else would give it away.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from .config import ModelConfig
from .cost import skeleton
from .errors import ModelError
from .gpt import GPT

TOKENS = 136  # enough to cross the bands and chunks that the fast paths work in
VOCAB_SIZE = 32
TOLERANCE = 1e-3  # of the largest logit. Rounding gives about 1e-6


def check_model(config: ModelConfig) -> dict[str, int]:
    """Raise unless the model is sound. Returns the weights that get no gradient, with their sizes.

    It tries a copy with random weights, since a new model's layers all start by adding nothing.
    """
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        model = random_copy(config)
        ids = torch.randint(VOCAB_SIZE, (1, min(TOKENS, config.context)))
        logits = seeded_pass(model, ids)
        if not logits.isfinite().all():
            raise ModelError(f"{config.name} gives logits that are not finite, from sound weights")
        logits.square().mean().backward()
        with torch.no_grad():
            require_causal(model, ids, logits)
            require_same_with_cache(model.eval(), ids)
    require_true_costs(real := skeleton(config))
    pairs = zip(matrices(model), matrices(real), strict=True)
    return {
        name: full[real_rows].numel()
        for (name, weight, rows), (_, full, real_rows) in pairs
        if full[real_rows].numel() and (weight.grad is None or not weight.grad[rows].any())
    }


def random_copy(config: ModelConfig) -> GPT:
    """With the same attention, and little else."""
    small = replace(config, vocab_size=VOCAB_SIZE, mlp_width=8, dropout=0.0, cache_bits=())
    model = GPT(small, seed=None)
    torch.default_generator.manual_seed(0)
    nn.init.normal_(model.embed.weight)
    for weight in model.blocks.parameters():
        fan_in = weight.size(-1) if weight.ndim > 1 else 100
        weight.data.add_(torch.randn_like(weight), alpha=max(1, fan_in) ** -0.5)
    return model.train()


def seeded_pass(model: GPT, ids: Tensor) -> Tensor:
    torch.default_generator.manual_seed(0)  # a kind may have dropout of its own
    logits: Tensor = model(ids)
    return logits


def differ(actual: Tensor, expected: Tensor) -> bool:
    return not (actual - expected).abs().max() <= TOLERANCE * expected.abs().max()  # or are NaN


def require_causal(model: GPT, ids: Tensor, logits: Tensor) -> None:
    length = ids.size(1)
    for kept in sorted({1, length // 2 + 1, length - 1} & set(range(1, length))):
        changed = torch.cat([ids[:, :kept], (ids[:, kept:] + 1) % VOCAB_SIZE], 1)
        if differ(seeded_pass(model, changed)[:, :kept], logits[:, :kept]):
            raise ModelError(
                f"{model.config.name} is not causal: it sees the future, since changing a later "
                "token changes an earlier logit. In `mix`, span.mask is None where the mask is "
                "the plain causal one: use attend(q, k, v, span.mask, scale), which knows that"
            )


def require_same_with_cache(model: GPT, ids: Tensor) -> None:
    """A prompt and then single tokens: in one row, and in two rows of unequal length."""
    expected, length = model(ids)[0], ids.size(1)
    steps = min(2, length - 1)
    for prompts in [length - steps], [length - steps, 1]:
        cache, found = model.new_cache(len(prompts), length), []
        for row, prompt in enumerate(prompts):
            part = cache.restart(row, row + 1)
            found.append(differ(model(ids[:, :prompt], part)[0], expected[:prompt]))
            cache.rejoin(row, part)
        for at in torch.arange(steps)[:, None] + torch.tensor(prompts):
            found.append(differ(model(ids[0, at, None], cache)[:, 0], expected[at]))
        if any(found):
            raise ModelError(
                f"{model.config.name} gives other logits with its cache than without, so its "
                "samples would be wrong. `mix` must store the new tokens and read the earlier "
                "ones, as `k, v = state.extend(span, k, v)` does, and heed span.mask, "
                "span.positions and the options that its kind inherits"
            )


def require_true_costs(model: GPT) -> None:
    """`plan` and `compare` believe `cost()`."""
    context = model.config.context
    for layer in model.attentions:
        held = sum(tensor.numel() for tensor in layer.new_state(1, context).held)
        if not layer.quantiser and held != (claimed := layer.cost().elements(context)):
            raise ModelError(
                f"attn={layer.kind} allocates {held:,} elements per row and layer, "
                f"and its cost() says {claimed:,}. Make the two agree"
            )


def matrices(model: GPT) -> Iterator[tuple[str, Tensor, Any]]:
    """Each trained weight's name, and its rows. Those of a stacked `Linear` come part by part."""
    for name, weight in model.named_parameters():
        module = model.get_submodule(name.rpartition(".")[0])
        parts, first = getattr(module, "parts", {}), 0
        if weight.requires_grad and len(parts) < 2:
            yield name, weight, ...
        elif weight.requires_grad:
            for part, rows in parts.items():
                yield f"{name}[{part}]", weight, slice(first, first + rows)
                first += rows
