"""Whether the C step may stand in for PyTorch's."""

import sys
from collections.abc import Callable

import torch
from torch import Tensor

from headlab.model import GPT, GroupedAttention, KVCache

from .build import compiler, library
from .step import Step

MOST_ROWS = 16  # past this, arithmetic is the limit, and PyTorch's matrix products are as fast
TOLERANCE = 2e-4  # of the largest logit; rounding gives about 1e-5


def make_step(model: GPT, cache: KVCache) -> Callable[[Tensor], Tensor] | None:
    """For `Generation`: a step from ids (B, 1) to logits (B, V), or None."""
    return None if why_not(model, len(cache.lengths)) else Step(model, cache)


def why_not(model: GPT, batch: int) -> str | None:
    """Why PyTorch has to decode this model, or None if the C step can."""
    if not all(p.is_cpu and p.dtype == torch.float32 for p in model.parameters()):
        return "the C step is for fp32 on a CPU"
    if unknown := model.config.kinds - {"grouped", "latent"}:
        return f"the C step does not know attention {min(unknown)!r}"
    if model.training:
        return "the model is in training mode"
    if batch > MOST_ROWS:
        return f"the C step is for {MOST_ROWS} rows or fewer"
    if sys.platform != "linux":
        return "the C step is built on Linux only"
    if compiler() in ("", "none"):
        return "HEADLAB_CC switches the C step off"
    if any(module._forward_hooks or module._forward_pre_hooks for module in model.modules()):
        return "the model has hooks"
    if not has_stock_weights(model):
        return "the model's weights are not those that the C step reads"
    if isinstance(built := library(compiler()), str):
        return f"the C step could not be built: {built}"
    return None if agrees(model) else "the C step gives other logits than this model's code"


def has_stock_weights(model: GPT) -> bool:
    """C checks no bounds, so the shapes are spelled out here, whatever model/ has become."""
    config, gpt2 = model.config, model.config.block == "gpt2"
    D, d, c, r = config.width, config.head_dim, config.latent_dim or 0, config.rope_dim or 0
    biased: dict[str, tuple[int, ...]] = {"norm": (D,)}  # in GPT-2's block
    plain: dict[str, tuple[int, ...]] = {"embed": (config.vocab_size, D)}
    plain |= {} if config.tie_embeddings else {"head": (config.vocab_size, D)}
    plain |= {"embed_positions": (config.context, D)} if gpt2 else {}
    for layer in range(config.layers):
        groups, block = config.group_sizes(layer), f"blocks.{layer}"
        H, latent = sum(groups), config.attention == "latent"
        layout = GroupedAttention.Options.of(config, layer)
        owns = layout.owner(config, layer) == layer
        qkv = H * (d + r) + r + c if latent else (H + 2 * len(groups) * owns) * d
        biased |= {
            f"{block}.attn_norm": (D,),
            f"{block}.attn.qkv": (qkv, D),
            f"{block}.attn.out": (D, H * d),
            f"{block}.mlp_norm": (D,),
            f"{block}.mlp.up": (config.mlp_width * (1 if gpt2 else 2), D),
            f"{block}.mlp.down": (D, config.mlp_width),
        }
        if layout.gate:
            biased |= {f"{block}.attn.gate": (H * d, D)}
        if layout.qk_norm:
            plain |= {f"{block}.attn.{part}_norm": (d,) for part in ("qk" if owns else "q")}
        if latent:
            plain |= {f"{block}.attn.latent_norm": (c,), f"{block}.attn.expand": (2 * H * d, c)}
    stock = {f"{name}.weight": shape for name, shape in (biased | plain).items()}
    for name, shape in biased.items():
        if gpt2 or (config.qkv_bias and name.endswith(".qkv")):
            stock[f"{name}.bias"] = shape[:1]
    weights = model.state_dict()
    same = stock == {name: tuple(weight.shape) for name, weight in weights.items()}
    return same and all(weight.is_contiguous() for weight in weights.values())


@torch.inference_mode()
def agrees(model: GPT) -> bool:
    """Try a few tokens both ways, since people edit model/ and decode.c does not follow."""
    length = min(4, model.config.context)
    ids = torch.arange(1, length + 1)[None] % model.config.vocab_size
    cache = model.new_cache(1, length)
    expected = model(ids, cache, last_only=True)[:, 0]
    cache.lengths = [length - 1]
    try:
        error = (Step(model, cache)(ids[:, -1:]) - expected).abs().max()
    except ValueError:  # the cache or the rotation has another shape
        return False
    return bool(error <= TOLERANCE * (1 + expected.abs().max()))
