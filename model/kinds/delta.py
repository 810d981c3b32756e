"""Gated DeltaNet: linear attention, whose state has one size whatever the length.

Each head keeps a matrix S (dk, dv). A token lets it decay by α, then corrects what it holds for k:

    u = β (v − α Sᵀk)      S ← α S + k uᵀ      o = Sᵀq

Further shapes: N chunks of C tokens, dk and dv the sizes of a key and a value.
"""

import math
import operator
from dataclasses import dataclass, fields
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..attention import Attention, Cost, Dimensions
from ..cache import LayerState, Span
from ..config import ModelConfig
from ..conv import ShortConv
from ..errors import LIMITS, MOST_TAPS, ModelError, require_range
from ..fast import kernels
from ..layers import Linear, RMSNorm
from ..layout import LayerSpec
from ..softmax import SoftmaxOptions

UNIT_EPS = 1e-6  # under the root of a query's or key's length, as in Qwen3.5
LOG_FLOOR = -30.0  # a smaller decay is as good as 0, and leads to denormals, which are slow
LEAST_KEY_DIM = 4  # `scaled` stops here: shorter keys can hardly be told apart
FOR_FULL_LAYERS = [option.name for option in fields(SoftmaxOptions)]


class DeltaAttention(Attention, kind="delta", capturable=True):
    has_kv_heads = reads_mask = False
    adamw_modules = ("beta", "step")  # each row serves one head: there is nothing to orthogonalise

    @dataclass(frozen=True)
    class Options(SoftmaxOptions):
        """With `full_every`, the inherited options are for the layers of full attention."""

        value_heads: int | None = None  # `heads`
        key_heads: int | None = None  # `value_heads`; each serves a run of value heads
        key_dim: int | None = None  # `head_dim`
        value_dim: int | None = None  # `head_dim`
        conv_width: int | None = None  # 4
        negative: bool = False  # β reaches 2, so that a step can reflect S and track swaps

        def __post_init__(self) -> None:
            super().__post_init__()
            require_range(self, "full_every", LIMITS["layers"], least=2)
            require_range(self, "conv_width", MOST_TAPS)
            for name in "value_heads", "key_heads":
                require_range(self, name, LIMITS["heads"])
            for name in "key_dim", "value_dim":
                require_range(self, name, LIMITS["head_dim"])
            if self.window:
                raise ValueError(
                    "a state of fixed size has no window. To mix the two, write a pattern such as "
                    f"layout=3xdelta+gqa-window{self.window}"
                )
            given = [name for name in FOR_FULL_LAYERS if getattr(self, name)]
            if self.conv and not self.full_every:
                raise ValueError(f"DeltaNet has a convolution already: use conv_width={self.conv}")
            if given and not self.full_every:
                raise ValueError(
                    f"{given[0]} acts on softmax attention, and DeltaNet has none: "
                    "give full_every too, for the layers between"
                )

    @classmethod
    def layer_options(cls) -> list[str]:
        return [name for name in super().layer_options() if name not in FOR_FULL_LAYERS]

    @classmethod
    def pattern(cls, options: Any) -> tuple[LayerSpec, ...]:
        given = dict(cls.spec(options).options)
        linear = LayerSpec(cls.kind, {k: given.pop(k) for k in cls.layer_options() if k in given})
        every = given.pop("full_every", None)
        return (linear,) * (every - 1) + (LayerSpec("grouped", given),) if every else (linear,)

    @classmethod
    def scaled(cls, options: dict[str, Any], old: Dimensions, new: Dimensions) -> dict[str, Any]:
        """A head tells about `key_dim` tokens apart, so that follows the context, as a window does.

        The floor leaves no trace of the size that it replaced. So a key grows back only as far as
        a head, or as many heads as it was long.
        """
        key_dim = options.get("key_dim", old.head_dim)
        exact = math.ceil(key_dim * new.context / old.context)
        most = new.head_dim * max(1, key_dim // old.head_dim) if exact > key_dim else exact
        key_dim = max(min(exact, most), min(key_dim, LEAST_KEY_DIM))
        options["key_dim"] = None if key_dim == new.head_dim else key_dim
        if value_dim := options.get("value_dim"):
            options["value_dim"] = math.ceil(value_dim * new.head_dim / old.head_dim)
        heads = options.get("value_heads", old.heads)
        run = heads // options.get("key_heads", heads)  # the value heads of one key head
        key_heads = math.ceil(heads / run * new.heads / old.heads)
        sizes = {"value_heads": key_heads * run, "key_heads": key_heads}
        return options | {name: size for name, size in sizes.items() if name in options}

    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__(config, layer)
        self.heads = H = self.options.value_heads or config.heads
        self.key_heads: int = self.options.key_heads or H
        self.key_dim = self.options.key_dim or config.head_dim
        self.head_dim = self.options.value_dim or config.head_dim
        self.scale, self.rotary_dim = self.key_dim**-0.5, 0
        if H % self.key_heads:
            raise ModelError(f"key_heads={self.key_heads} must divide the {H} value heads")
        keys, values = self.key_heads * self.key_dim, H * self.head_dim
        self.qkv = Linear(config.width, config.bias, q=keys, k=keys, v=values)
        self.gate = Linear(config.width, config.bias, gate=values)
        self.norm = RMSNorm(self.head_dim, config.norm_eps)
        self.out = Linear(values, config.bias, out=config.width)
        self.conv = ShortConv(2 * keys + values, self.options.conv_width or 4)
        self.beta = nn.Linear(config.width, H, bias=False)
        self.step = nn.Linear(config.width, H, bias=False)
        # log α = −rate × softplus(step + bias). As in Mamba-2, the factors start in these ranges.
        self.log_rate = nn.Parameter(torch.empty(H).uniform_(1, 16).log())
        steps = torch.empty(H).uniform_(math.log(0.001), math.log(0.1)).exp()
        self.step_bias = nn.Parameter(steps.expm1().log())

    def new_state(self, batch: int, capacity: int) -> LayerState:
        memory = self.zeros(batch, self.heads, self.key_dim, self.head_dim).float()
        return LayerState(memory, self.zeros(batch, *self.conv.tail_shape))

    def cost(self) -> Cost:
        H, dk, dv, C = self.heads, self.key_dim, self.head_dim, chunk_size(self.key_dim)
        # A head's multiply-adds for one token in `chunked`. Decoding takes only 3·dk·dv.
        within = C * (4 * dk + 2 * dv) + C * C // 2
        across = dk * (dk + 2 * dv) + dk * dk * (dk + 2 * dv) // C
        fixed = H * dk * dv + math.prod(self.conv.tail_shape)
        return Cost(fixed=fixed, fixed_fp32=H * dk * dv, flops_per_token=2 * H * (within + across))

    def mix(self, x: Tensor, span: Span, state: LayerState | None) -> Tensor:
        memory, tail = (None, None) if state is None else state.tensors
        qkv = F.silu(self.conv(self.qkv(x), tail))
        q, k, v = qkv.float().split(list(self.qkv.parts.values()), -1)
        q, k = self.unit_keys(q, self.scale), self.unit_keys(k, 1.0)
        v = v.unflatten(-1, (self.heads, -1)).transpose(1, 2)
        beta = self.beta(x).float().sigmoid().mT[..., None]  # (B, H, T, 1)
        beta = 2 * beta if self.options.negative else beta
        step = F.softplus(self.step(x).float() + self.step_bias)
        log_alpha = (-self.log_rate.float().exp() * step).clamp(min=LOG_FLOOR).mT[..., None]
        rule = recurrent if memory is not None and x.size(1) == 1 else chunked
        with torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False):
            o = rule(q, k, v, beta, log_alpha, memory).transpose(1, 2)
        gate = F.silu(self.gate(x)).view_as(o)
        y: Tensor = self.norm(o.type_as(gate).contiguous()) * gate
        return y.transpose(1, 2)

    def unit_keys(self, x: Tensor, length: float) -> Tensor:
        """Queries or keys side by side, to (B, H, T, dk) of this length."""
        x, dk = torch.unflatten(x, -1, (self.key_heads, -1)), self.key_dim
        # A vector's length is its root mean square times √dk.
        x = kernels.rms_norm(x, x.new_full([dk], length * dk**-0.5), UNIT_EPS / dk).transpose(1, 2)
        repeats = self.heads // self.key_heads
        return x if repeats == 1 else x.repeat_interleave(repeats, 1)


def recurrent(
    q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_alpha: Tensor, memory: Tensor | None
) -> Tensor:
    """The rule for one token. It updates `memory`, which is S."""
    assert memory is not None
    memory.mul_(log_alpha.exp())
    memory.addcmul_(k.mT, beta * (v - k @ memory))
    return q @ memory


@kernels.replaceable
def chunked(
    q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_alpha: Tensor, memory: Tensor | None
) -> Tensor:
    """The rule for any number of tokens, all (B, H, T, ·), as matrix products."""
    B, H, T, dk = k.shape
    C = chunk_size(dk)
    N = operator.index(-(-T // C))  # a plain int, since `scan` compiles slowly on a symbol
    q, k, v, beta, log_alpha = (in_chunks(x, N, C) for x in (q, k, v, beta, log_alpha))
    g = log_alpha.cumsum(2)  # (B × H, N, C, 1)
    causal = torch.ones(C, C, device=g.device).tril()
    between = decay(g - g.mT) * causal  # from token j to token i
    since_start, until_end = decay(g), decay(g[:, :, -1:] - g)

    # Each u depends on those before it: U = writes (V − since_start K S), with S at the chunk's
    # start. The decays factor out of the inverse. The solver reads only below the diagonal.
    writes = between * torch.linalg.solve_triangular(
        (beta * k) @ k.mT, beta[..., 0].diag_embed(), upper=False, unitriangular=True
    )
    # So U = U₀ − R S. Side by side, the two go through each product together, which is faster.
    sizes = [v.size(3), dk]
    u_and_r = writes @ torch.cat([v, since_start * k], 3)
    # A whole chunk takes S to keep S + add.
    add, erased = ((until_end * k).mT @ u_and_r).split(sizes, 3)
    keep = since_start[:, :, -1:] * torch.eye(dk, device=g.device) - erased
    first = torch.zeros_like(add[:, 0]) if memory is None else memory.flatten(0, 1)
    starts = scan(keep, add, first)

    within, overwritten = ((between * (q @ k.mT)) @ u_and_r).split(sizes, 3)
    o: Tensor = within + (since_start * q - overwritten) @ starts
    if memory is not None:
        memory.copy_((keep[:, -1] @ starts[:, -1] + add[:, -1]).view_as(memory))
    return o.view(B, H, N * C, -1)[:, :, :T]


def decay(log: Tensor) -> Tensor:
    return F.hardtanh(log, LOG_FLOOR, 0).exp()  # a clamp, with a faster backward pass


def chunk_size(key_dim: int) -> int:
    """The work within chunks grows with their size, and the work between them with the key's."""
    return 16 if key_dim <= 16 else 32 if key_dim <= 64 else 64


def in_chunks(x: Tensor, chunks: int, size: int) -> Tensor:
    """(B, H, T, ·) to (B × H, N, C, ·). A token of zeros neither writes nor decays."""
    if spare := chunks * size - x.size(2):
        x = F.pad(x, (0, 0, 0, spare))
    return x.contiguous().view(-1, chunks, size, x.size(3))


def scan(keep: Tensor, add: Tensor, first: Tensor) -> Tensor:
    """S before each of N steps S ← keep S + add, all (B × H, N, dk, ·).

    Two steps make one step of the same form, so it takes log N rounds. A loop would launch N
    rounds of small kernels, and a compiler would unroll them all.
    """
    steps = keep.size(1)
    if steps == 1:
        return first[:, None]
    if steps % 2:
        keep, add = (F.pad(x, (0, 0, 0, 0, 0, 1)) for x in (keep, add))
    (keep0, keep1), (add0, add1) = (torch.unflatten(x, 1, (-1, 2)).unbind(2) for x in (keep, add))
    even = scan(F.hardshrink(keep1 @ keep0, math.exp(LOG_FLOOR)), keep1 @ add0 + add1, first)
    return torch.stack([even, keep0 @ even + add0], 2).flatten(1, 2)[:, :steps]
