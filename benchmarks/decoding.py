"""The C step on a compressed cache and on DeltaNet, against their plain twins.

    python -m benchmarks.decoding                      # random weights of the real shapes
    python -m benchmarks.decoding --pair openai-community/gpt2 runs/gpt2-7x

A step costs the same whatever the weights and the cache hold. Run it on a quiet machine.
"""

import argparse
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from statistics import median
from typing import Any

import torch

from headlab import checkpoint, native
from headlab.model import GPT, Bits, LayerSpec, Layout, ModelConfig, skeleton
from headlab.model.matching import match_mha_parameters
from headlab.model.quantise import Codec
from headlab.tools.compress.bits import with_cache_bits
from headlab.tools.compress.compressor import RECENT

GPT2 = ModelConfig(50257, 1024, 12, 768, heads=12, block="gpt2", tie_embeddings=True)
SMOL = ModelConfig(49152, 8192, 30, 576, 1536, heads=9, kv_heads=3, tie_embeddings=True)
GQA = ModelConfig(32768, 8192, 12, 768, heads=12, kv_heads=3, tie_embeddings=True)
# What `convert` chose for each layer of GPT-2 at --ratio 7, and for six of SmolLM2's at 4.5
GPT2_RANKS = 608, 528, *[608] * 10
GPT2_BITS: list[Bits] = [6, 5, 6, 6, 6, 6, 6, 5, 5, 5, 4, 4]
SMOL_BITS: list[Bits] = [(3, 2), (4, 3), (5, 3), (4, 2), 2, (3, 2)]
SMOL_LATENT = LayerSpec("lowrank", {"rank": 320, "rotary": 96, "centred": True})

Pair = tuple[str, GPT, GPT, Sequence[int]]  # a name, the plain twin, the model, prompt lengths


def filled(config: ModelConfig, values: torch.dtype = torch.float32) -> GPT:
    """In fp32, with weights that fit `values`, as SmolLM2's fit bf16."""
    model, noise = skeleton(config).to_empty(device="cpu").eval(), 0.02 * torch.randn(1 << 16)
    for name, tensor in model.state_dict().items():
        repeated = noise.to(values).repeat(1 + tensor.numel() // len(noise))
        tensor.copy_(repeated[: tensor.numel()].view_as(tensor) + name.endswith("norm.weight"))
    return model


def converted(config: ModelConfig, bits: list[Bits], values: torch.dtype) -> GPT:
    """As from `convert`: what it fits has 16 bits, and without RoPE the basis is folded away."""
    model = with_cache_bits(filled(config, values), bits, recent=RECENT)
    attention: Any
    for attention in model.attentions:
        fitted = [attention.qkv.weight, attention.out.weight] * (attention.kind == "lowrank")
        fitted += [attention.expand.weight] if fitted else []
        for codec in (module for module in attention.modules() if isinstance(module, Codec)):
            if attention.kind == "lowrank" and not config.rotary_dim:
                codec.basis[:] = codec.inverse[:] = torch.eye(codec.features)
                codec.centre.zero_()
            fitted += [codec.basis, codec.inverse]
        for weight in fitted:
            weight.copy_(weight.half())
    return model


def random_pairs() -> Iterator[Pair]:
    latents = tuple(LayerSpec("lowrank", {"rank": rank}) for rank in GPT2_RANKS)
    small = converted(replace(GPT2, pattern=latents), GPT2_BITS, torch.float32)
    yield "GPT-2, a quantised latent", filled(GPT2), small, [900]
    plain = filled(SMOL, torch.bfloat16)
    yield "SmolLM2, quantised K and V", plain, converted(SMOL, SMOL_BITS, torch.bfloat16), [900]
    small = converted(replace(SMOL, pattern=(SMOL_LATENT,)), [4], torch.bfloat16)
    yield "SmolLM2, a quantised latent", plain, small, [900]
    hybrid = GQA.with_layout(Layout.parse("delta-kv3-full_every4", GQA.width, GQA.heads))
    yield "DeltaNet hybrid, the same MLP", filled(GQA), filled(hybrid), [16, 4096]
    plain, model = (filled(match_mha_parameters(config)) for config in (GQA, hybrid))
    yield "DeltaNet hybrid, equal parameters", plain, model, [16, 4096]


def stepper(model: GPT, length: int) -> Callable[[], object]:
    cache = model.new_cache(1, length + 1)
    step, token = native.make_step(model, cache), torch.ones(1, 1, dtype=torch.long)
    if step is None:
        raise SystemExit(f"No C step: {native.why_not(model, 1)}")

    def work() -> object:
        cache.lengths = [length]
        return step(token)

    return work


def rates(sides: Sequence[Callable[[], object]], turns: int) -> list[float]:
    """Median steps per second, taking turns. One thread is timed by the CPU's clock."""
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    seconds: list[list[float]] = [[] for _ in sides]
    for _ in range(turns):
        for work, times in zip(sides, seconds, strict=True):
            began = clock()
            work()
            times.append(clock() - began)
    return [1 / median(times) for times in seconds]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pair", nargs=2, metavar="MODEL", help="an original and its conversion")
    parser.add_argument("--turns", type=int, default=60)
    args = parser.parse_args()
    models = [checkpoint.load(name)[0] for name in args.pair or ()]
    pairs = [(args.pair[1], models[0], models[1], [900])] if models else random_pairs()
    print(f"Tokens per second on {torch.get_num_threads()} threads, and the plain twin's")
    for name, plain, model, lengths in pairs:
        for length in lengths:
            before, after = rates([stepper(plain, length), stepper(model, length)], args.turns)
            print(f"{name}, after {length:,}: {after:.1f} and {before:.1f}, {after / before:.2f}×")


if __name__ == "__main__":
    main()
