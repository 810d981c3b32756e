"""One Gated DeltaNet layer's forward and backward pass, in turn with transformers' PyTorch one.

python -m benchmarks.delta
"""

import argparse
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import torch
from torch import Tensor
from transformers import Qwen3_5TextConfig
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet

from headlab.model import GPT, Layout, ModelConfig, Span, keep_freed_memory


def peer(ours: Any) -> Qwen3_5GatedDeltaNet:
    """transformers' layer with the same sizes and weights."""
    config = Qwen3_5TextConfig(
        hidden_size=ours.qkv.weight.size(1),
        linear_num_key_heads=ours.key_heads,
        linear_num_value_heads=ours.heads,
        linear_key_head_dim=ours.key_dim,
        linear_value_head_dim=ours.head_dim,
        linear_conv_kernel_dim=ours.conv.kernel_size[0],
        rms_norm_eps=ours.norm.eps,
    )
    names = {"qkv": "in_proj_qkv", "gate": "in_proj_z", "beta": "in_proj_b", "step": "in_proj_a"}
    names |= {"conv": "conv1d", "norm": "norm", "out": "out_proj"}
    weights = {f"{new}.weight": ours.get_parameter(f"{old}.weight") for old, new in names.items()}
    theirs = Qwen3_5GatedDeltaNet(config, 0)
    theirs.load_state_dict(weights | {"A_log": ours.log_rate, "dt_bias": ours.step_bias})
    return theirs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    defaults = {"width": 256, "context": 4096, "heads": 8, "batch": 1, "rounds": 15, "threads": 1}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    args = parser.parse_args()
    keep_freed_memory()
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    layout = Layout.parse("1xdelta", args.width, args.heads, kv_heads=args.heads)
    config = ModelConfig(256, args.context, 1, **vars(layout))
    ours = GPT(config, seed=None).attentions[0]
    theirs = peer(ours)
    x = torch.randn(args.batch, args.context, args.width, requires_grad=True)
    span, grad = Span(torch.arange(args.context)[None], args.context, 0), torch.randn_like(x)
    torch.testing.assert_close(ours(x, span, None), theirs(x), atol=1e-4, rtol=0)
    # One thread's CPU time leaves out whatever else the machine does.
    clock = time.process_time if args.threads == 1 else time.perf_counter

    def seconds(forward: Callable[[], Tensor]) -> float:
        began = clock()
        torch.autograd.backward(forward(), grad)
        return clock() - began

    turns = [
        (seconds(lambda: ours(x, span, None)), seconds(lambda: theirs(x)))
        for _ in range(args.rounds + 1)
    ][1:]  # the first turn warms up
    a, b = (1000 * median(side) for side in zip(*turns, strict=True))
    ratios = [slow / fast for fast, slow in turns]
    print(
        f"| DeltaNet, forward and backward | {a:.4g} ms | transformers {b:.4g} | "
        f"{median(ratios):.2f}× ({min(ratios):.2f}–{max(ratios):.2f}, n={len(ratios)}) |"
    )


if __name__ == "__main__":
    main()
