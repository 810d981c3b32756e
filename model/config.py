"""The shape of a model, checked once."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

from .errors import LIMITS, ModelError, require_range
from .kinds import attention_class
from .layout import LayerSpec, Layout, usual_head_dim
from .names import digest

DERIVED: Any = None  # the default of a size that follows from the others
CACHE_BITS = (2, 3, 4, 5, 6, 8)
STORED_BITS = (1, *CACHE_BITS)  # one bit suits only the parts that calibration finds idle
MOST_RECENT = 128
UNQUANTISED = 16
Bits = int | tuple[int, int]  # for all that a layer caches, or for its K and its V


@dataclass(frozen=True)
class RopeScaling:
    """Slows each frequency by how often it turns in the original context.

    Under `low` turns it is divided by `factor`, over `high` it stays, and between it is a blend.
    """

    factor: float
    low: float
    high: float
    original_context: int

    def __post_init__(self) -> None:
        if not all(0 < value < math.inf for value in vars(self).values()) or self.low >= self.high:
            raise ModelError(f"RoPE scaling needs values above 0, and low below high: {self}")


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    context: int
    layers: int
    width: int
    mlp_width: int = DERIVED  # 8/3 of the width; 4 times it in GPT-2's block
    # These four are the `layout`.
    heads: int = 8
    kv_heads: int | None = DERIVED  # as many as `heads`; None if no layer has KV heads
    head_dim: int = DERIVED  # width / heads
    pattern: tuple[LayerSpec, ...] = (LayerSpec("grouped"),)  # repeated over the layers
    # "llama": RMSNorm, RoPE, SwiGLU. "gpt2": LayerNorm, learned positions, GELU, biases.
    block: str = "llama"
    tie_embeddings: bool = False
    rope_base: float = 10_000.0
    norm_eps: float = 1e-5
    dropout: float = 0.0
    # Set by importing a model.
    rope_scaling: RopeScaling | None = None
    rope_features: int | None = None  # RoPE turns only the first so many of each head
    qkv_bias: bool = False  # biases on Q, K and V, in a block that has no others
    # Set by pruning: for each layer, how many query heads read each of its KV heads.
    # `heads` and `kv_heads` then describe the model before it was pruned.
    groups: tuple[tuple[int, ...], ...] | None = None
    cache_bits: tuple[Bits, ...] = ()  # repeated over the layers; see quantise.py
    cache_recent: int = 0  # the newest tokens that such a cache keeps exact; see recent.py

    def __post_init__(self) -> None:
        for name, most in LIMITS.items():
            require_range(self, name, most)
        for name, value in self._derived().items():
            object.__setattr__(self, name, value)
        self._check()

    def _derived(self) -> dict[str, Any]:
        """The sizes that were left out, and what `to_dict` had made plain."""
        head_dim = self.head_dim or usual_head_dim(self.width, self.heads)
        pattern = tuple(LayerSpec(**s) if isinstance(s, dict) else s for s in self.pattern)
        layout = Layout(pattern, self.width, self.heads, self.kv_heads, head_dim)
        usual_mlp = 4 * self.width if self.bias else 32 * math.ceil(self.width / 12)
        bits = tuple(tuple(b) if isinstance(b, list) else b for b in self.cache_bits)
        scaling = self.rope_scaling
        return vars(layout) | {
            "mlp_width": self.mlp_width or usual_mlp,
            "rope_scaling": RopeScaling(**scaling) if isinstance(scaling, dict) else scaling,
            "rope_features": None if self.rope_features == head_dim else self.rope_features,
            "groups": None if self.groups is None else tuple(map(tuple, self.groups)),
            "cache_bits": () if set(bits) == {UNQUANTISED} else bits,
            "cache_recent": self.cache_recent if set(bits) - {UNQUANTISED} else 0,
        }

    def _check(self) -> None:
        if self.block not in ("llama", "gpt2"):
            raise ModelError(f"block must be llama or gpt2, not {self.block!r}")
        if not 0 <= self.dropout < 1:
            raise ModelError(f"dropout must be at least 0 and below 1, not {self.dropout}")
        if not (0 < self.rope_base < math.inf and 0 < self.norm_eps < math.inf):
            raise ModelError("rope_base and norm_eps must be finite and above 0")
        if self.block == "gpt2" and (self.rope_scaling or self.rope_features):
            raise ModelError("rope_scaling and rope_features need block=llama, which has RoPE")
        require_range(self, "rope_features", self.head_dim)
        if self.kv_heads and self.rotary_dim % 2:
            name = "rope_features" if self.rope_features else "head_dim"
            raise ModelError(
                f"RoPE turns pairs of features, so {name}={self.rotary_dim} must be even: "
                f"use {name}={self.rotary_dim + 1}"
            )
        require_range(self, "cache_recent", MOST_RECENT, least=0)
        for bits in set(self.cache_bits) - {UNQUANTISED}:
            pair = bits if isinstance(bits, tuple) and len(bits) == 2 else (bits,)
            if not all(type(each) is int and each in STORED_BITS for each in pair):
                raise ModelError(
                    f"cache_bits takes one of {STORED_BITS}, a pair of those for K and V, "
                    f"or {UNQUANTISED} for a layer that is not quantised, not {bits!r}"
                )
        groups = self.groups
        if groups is not None and (len(groups) != self.layers or any(0 in g for g in groups)):
            raise ModelError("groups needs one entry per layer, and no empty group")

    @property
    def layout(self) -> Layout:
        return Layout(self.pattern, self.width, self.heads, self.kv_heads, self.head_dim)

    def with_layout(self, layout: Layout) -> "ModelConfig":
        if len(layout.pattern) > self.layers:
            raise ModelError(
                f"{layout.short_name} repeats every {len(layout.pattern)} layers, and "
                f"model.layers={self.layers} would leave out its last"
            )
        return replace(self, **vars(layout))

    @property
    def name(self) -> str:
        """The `head_config` that runs are grouped by. What no layout can spell gets a checksum."""
        name = self.layout.abbreviated(self.layout.name, 100)
        if pruned := sum(self.heads - sum(sizes) for sizes in self.groups or ()):
            name += f"-pruned{pruned}-{digest(self.groups)}"
        name += f"-bits{digest(self.cache_bits)}" if self.cache_bits else ""
        return f"{name}-recent{self.cache_recent}" if self.cache_recent else name

    @property
    def bias(self) -> bool:
        return self.block == "gpt2"

    @property
    def rotary_dim(self) -> int:
        """How many features of a head RoPE turns; 0 with learned positions."""
        return 0 if self.block == "gpt2" else self.rope_features or self.head_dim

    def spec(self, layer: int) -> LayerSpec:
        return self.pattern[layer % len(self.pattern)]

    def bits(self, layer: int) -> Bits | None:
        bits = self.cache_bits[layer % len(self.cache_bits)] if self.cache_bits else UNQUANTISED
        return None if bits == UNQUANTISED else bits

    def group_sizes(self, layer: int) -> tuple[int, ...]:
        """Query heads for each KV head of a layer. All of MLA's heads form one group."""
        if self.groups is not None:
            return self.groups[layer]
        spec, kv_heads = self.spec(layer), 1
        if attention_class(spec.kind).has_kv_heads:
            kv_heads = spec.kv_heads or self.kv_heads or self.heads
        return (self.heads // kv_heads,) * kv_heads

    def to_dict(self) -> dict[str, Any]:
        """Plain values that `ModelConfig(**values)` takes back."""
        return asdict(self)


def with_attention(config: ModelConfig, kind: str, /, **options: Any) -> ModelConfig:
    """The same shape with a registered kind of attention, as `attn=KIND attn.OPTION=…` gives."""
    return replace(config, pattern=LayerSpec(kind, options).expanded())
