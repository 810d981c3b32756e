"""The small layers. Inside a `GPT`, their weights are seeded by name or loaded."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .config import ModelConfig
from .fast import kernels


def matrix(rows: int, columns: int) -> nn.Parameter:
    weight, bound = torch.empty(rows, columns), max(1, columns) ** -0.5
    return nn.Parameter(weight if weight.is_meta else weight.uniform_(-bound, bound))


class Linear(nn.Module):
    """One or more matrices that read the same input, stored stacked so that one product runs all.

    Seeding, Muon and export treat each of the named `parts` as a matrix of its own.
    """

    def __init__(self, inputs: int, bias: bool, **parts: int) -> None:
        super().__init__()
        self.parts = parts
        outputs = sum(parts.values())
        self.weight = matrix(outputs, inputs)
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return kernels.linear(x, self.weight, self.bias)


class Embedding(nn.Module):
    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.weight = matrix(rows, width)

    def forward(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.weight)


class RMSNorm(nn.RMSNorm):
    eps: float

    def forward(self, x: Tensor) -> Tensor:
        return kernels.rms_norm(x, self.weight, self.eps)


def make_norm(config: ModelConfig) -> nn.Module:
    norm = nn.LayerNorm if config.block == "gpt2" else RMSNorm
    return norm(config.width, config.norm_eps)


@kernels.replaceable
def swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


class MLP(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.gated = config.block == "llama"
        parts = dict.fromkeys(["gate", "up"] if self.gated else ["up"], config.mlp_width)
        self.up = Linear(config.width, config.bias, **parts)
        self.down = Linear(config.mlp_width, config.bias, down=config.width)

    @kernels.replaceable
    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.down(swiglu(self.up(x)) if self.gated else self.gelu(self.up(x)))
        return out

    def gelu(self, x: Tensor) -> Tensor:
        if self.training:
            return F.gelu(x, approximate="tanh")
        # Step by step, it rounds as transformers does. Fused, GPT-2's logits drift by 1e-3.
        inner = x.pow(3.0).mul_(0.044715).add_(x).mul_(math.sqrt(2 / math.pi))
        return 0.5 * x * (1.0 + inner.tanh_())
