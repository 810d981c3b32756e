"""The shape of a model, checked once."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

DERIVED: Any = None  # the default of a size that follows from the others
# Far above any real model, so that a slip of the finger is refused before it is allocated.
LIMITS = {"vocab_size": 2**24, "context": 2**26, "layers": 2**12, "width": 2**17}
LIMITS |= {"mlp_width": 2**21, "heads": 2**12, "kv_heads": 2**12, "head_dim": 2**17}
LIMITS |= {"latent_dim": 2**18, "rope_dim": 2**17, "rope_features": 2**17}
BUILT_IN = ("grouped", "latent", "delta", "lowrank")
# These are saved only when they are set.
EXTRAS = ("pattern", "rope_scaling", "rope_features", "qkv_bias", "cache_bits")
CACHE_BITS = (2, 3, 4, 5, 6, 8)
UNQUANTISED = 16
Bits = int | tuple[int, int]  # for all that a layer caches, or for its K and its V


class ModelError(ValueError):
    """A setting that cannot work. The message gives the values that would."""


def divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


def default_kv_heads(heads: int) -> int:
    """GQA's default: the divisor nearest a quarter of `heads`, and 1 only if it must be."""
    proper = divisors(heads)[1:-1] or [1]
    return min(proper, key=lambda kv_heads: abs(kv_heads - heads / 4))


def default_latent_sizes(heads: int, head_dim: int, rope_dim: int | None = None) -> tuple[int, int]:
    """MLA's (latent_dim, rope_dim): the default GQA's cache, with half a head for the key."""
    rope_dim = max(2, head_dim // 4 * 2) if rope_dim is None else rope_dim
    return 2 * default_kv_heads(heads) * head_dim - rope_dim, rope_dim


@dataclass(frozen=True)
class LayerSpec:
    """One layer's attention: a registered kind, and values for that kind's `Options`."""

    kind: str
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "options", dict(self.options))
        for name, value in self.options.items():
            if not isinstance(value, bool | int | float | str | None):  # or it could not be saved
                raise ModelError(f"option {name} must be a number, text, a bool or None: {value!r}")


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
    heads: int = 8
    kv_heads: int | None = DERIVED  # as many as `heads`; None for latent attention
    head_dim: int = DERIVED  # width / heads
    attention: str = "grouped"  # MHA, GQA and MQA; "latent" for MLA; or a kind of your own
    latent_dim: int | None = DERIVED  # latent attention's two sizes
    rope_dim: int | None = DERIVED
    # "llama": RMSNorm, RoPE, SwiGLU. "gpt2": LayerNorm, learned positions, GELU, biases.
    block: str = "llama"
    tie_embeddings: bool = False
    rope_base: float = 10_000.0
    norm_eps: float = 1e-5
    dropout: float = 0.0
    # Set by pruning: for each layer, how many query heads read each of its KV heads.
    # `heads` and `kv_heads` then describe the model before it was pruned.
    groups: tuple[tuple[int, ...], ...] | None = None
    # Repeated over the layers. Empty: every layer is `attention`, with its default options.
    pattern: tuple[LayerSpec, ...] = ()
    rope_scaling: RopeScaling | None = None
    rope_features: int | None = None  # RoPE turns only the first so many of each head
    qkv_bias: bool = False  # biases on Q, K and V, in a block that has no others
    cache_bits: tuple[Bits, ...] = ()  # repeated over the layers; see quantise.py

    def __post_init__(self) -> None:
        self._check_sizes()
        self._derive()
        self._check_sizes()
        self._check()

    def _check_sizes(self) -> None:
        for name, limit in LIMITS.items():
            value = getattr(self, name)
            if value is not None and not 1 <= value <= limit:
                bound = "1 or more" if value < 1 else f"at most {limit:,}"
                raise ModelError(f"{name} must be {bound}, not {value:,}")

    def _derive(self) -> None:
        if self.head_dim is None and self.width % self.heads:
            raise ModelError(
                f"heads={self.heads} does not divide width={self.width}: give head_dim"
            )
        head_dim, usual_mlp = self.head_dim or self.width // self.heads, -(-self.width // 12) * 32
        usual = {"head_dim": head_dim, "mlp_width": 4 * self.width if self.bias else usual_mlp}
        if self.attention == "latent":
            sizes = default_latent_sizes(self.heads, head_dim, self.rope_dim)
            usual["latent_dim"], usual["rope_dim"] = sizes
        else:
            usual["kv_heads"] = self.heads
        values: dict[str, Any] = {k: v for k, v in usual.items() if getattr(self, k) is None}
        if self.groups is not None:
            values["groups"] = tuple(map(tuple, self.groups))
        pattern = tuple(LayerSpec(**s) if isinstance(s, dict) else s for s in self.pattern)
        values["pattern"] = () if pattern == (LayerSpec(self.attention),) else pattern
        if isinstance(self.rope_scaling, dict):
            values["rope_scaling"] = RopeScaling(**self.rope_scaling)
        if self.rope_features == head_dim:
            values["rope_features"] = None
        bits = tuple(tuple(b) if isinstance(b, list) else b for b in self.cache_bits)
        values["cache_bits"] = () if set(bits) == {UNQUANTISED} else bits
        for name, value in values.items():
            object.__setattr__(self, name, value)

    def _check(self) -> None:
        if self.block not in ("llama", "gpt2"):
            raise ModelError(f"block must be llama or gpt2, not {self.block!r}")
        if not 0 <= self.dropout < 1:
            raise ModelError(f"dropout must be at least 0 and below 1, not {self.dropout}")
        if not (self.rope_base > 0 and self.norm_eps > 0):
            raise ModelError("rope_base and norm_eps must be above 0")
        if self.pattern and "latent" in (self.attention, *(spec.kind for spec in self.pattern)):
            raise ModelError("MLA has a RoPE of its own size, so it cannot be part of a pattern")
        if self.attention == "latent":
            if self.kv_heads is not None:
                raise ModelError("MLA takes latent_dim and rope_dim, and no kv_heads")
            if self.rope_features or self.qkv_bias:
                raise ModelError("MLA takes neither rope_features nor qkv_bias")
        elif self.kv_heads not in divisors(self.heads):
            raise ModelError(
                f"kv_heads={self.kv_heads} does not divide heads={self.heads}: "
                f"use one of {divisors(self.heads)}"
            )
        if self.block == "gpt2" and (self.rope_scaling or self.rope_features):
            raise ModelError("rope_scaling and rope_features need block=llama, which has RoPE")
        if (self.rope_features or 0) > self.head_dim:
            raise ModelError(f"rope_features must be at most head_dim={self.head_dim}")
        if self.rotary_dim % 2:
            name = next(n for n in ("rope_dim", "rope_features", "head_dim") if getattr(self, n))
            raise ModelError(
                f"RoPE turns pairs of features, so {name}={self.rotary_dim} must be even: "
                f"use {name}={self.rotary_dim + 1}"
            )
        for bits in set(self.cache_bits) - {UNQUANTISED}:
            pair = bits if isinstance(bits, tuple) and len(bits) == 2 else (bits,)
            if not all(type(each) is int and each in CACHE_BITS for each in pair):
                raise ModelError(
                    f"cache_bits takes one of {CACHE_BITS}, a pair of those for K and V, "
                    f"or {UNQUANTISED} for a layer that is not quantised, not {bits!r}"
                )
        groups = self.groups
        if groups is not None and (len(groups) != self.layers or any(0 in g for g in groups)):
            raise ModelError("groups needs one entry per layer, and no empty group")

    @property
    def kind(self) -> str:
        """The name that `attn=` takes."""
        if self.attention != "grouped":
            return "mla" if self.attention == "latent" else self.attention
        return "mha" if self.kv_heads == self.heads else "mqa" if self.kv_heads == 1 else "gqa"

    @property
    def is_stock(self) -> bool:
        """Whether all layers are plain MHA, GQA, MQA or MLA, which tools that read weights know."""
        return self.attention in ("grouped", "latent") and not self.extras

    @property
    def kinds(self) -> set[str]:
        """The kinds of attention that its layers have."""
        return {self.spec(layer).kind for layer in range(self.layers)}

    @property
    def is_built_in(self) -> bool:
        """Whether no layer is a plugin's, whatever the options. Such a model is one graph."""
        return self.kinds.issubset(BUILT_IN)

    @property
    def extras(self) -> list[str]:
        """The fields that are set here and that a checkpoint of format 1 cannot hold."""
        return [name for name in EXTRAS if getattr(self, name)]

    @property
    def bias(self) -> bool:
        return self.block == "gpt2"

    @property
    def rotary_dim(self) -> int:
        """How many features of a key RoPE turns; 0 with learned positions."""
        return 0 if self.block == "gpt2" else self.rope_dim or self.rope_features or self.head_dim

    def spec(self, layer: int) -> LayerSpec:
        pattern = self.pattern or (LayerSpec(self.attention),)
        return pattern[layer % len(pattern)]

    def bits(self, layer: int) -> Bits | None:
        bits = self.cache_bits[layer % len(self.cache_bits)] if self.cache_bits else UNQUANTISED
        return None if bits == UNQUANTISED else bits

    def group_sizes(self, layer: int) -> tuple[int, ...]:
        """Query heads for each KV head of a layer. All of MLA's heads form one group."""
        if self.groups is not None:
            return self.groups[layer]
        kv_heads = self.kv_heads or 1
        return (self.heads // kv_heads,) * kv_heads

    def to_dict(self) -> dict[str, Any]:
        """Plain values that `ModelConfig(**values)` takes back."""
        return {name: value for name, value in asdict(self).items() if name not in EXTRAS or value}
