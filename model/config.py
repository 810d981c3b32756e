"""The shape of a model, checked once."""

from dataclasses import dataclass, fields


class ModelError(ValueError):
    """A setting that cannot work. The message gives the values that would."""


def divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


def default_kv_heads(heads: int) -> int:
    """GQA's default: the divisor nearest a quarter of `heads`, and 1 only if it must be."""
    proper = divisors(heads)[1:-1] or [1]
    return min(proper, key=lambda kv_heads: abs(kv_heads - heads / 4))


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    context: int
    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int | None  # None for latent attention
    head_dim: int
    attention: str = "grouped"  # MHA, GQA and MQA; or "latent" for MLA
    latent_dim: int | None = None
    rope_dim: int | None = None  # latent attention's rotary key
    # "llama": RMSNorm, RoPE, SwiGLU. "gpt2": LayerNorm, learned positions, GELU, biases.
    block: str = "llama"
    tie_embeddings: bool = False
    rope_base: float = 10_000.0
    norm_eps: float = 1e-5
    dropout: float = 0.0
    # Set by pruning: for each layer, how many query heads read each of its KV heads.
    # `heads` and `kv_heads` then describe the model before it was pruned.
    groups: tuple[tuple[int, ...], ...] | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type in (int, int | None) and value is not None and value < 1:
                raise ModelError(f"{field.name} must be 1 or more, not {value}")
        if self.block not in ("llama", "gpt2"):
            raise ModelError(f"block must be llama or gpt2, not {self.block!r}")
        if not 0 <= self.dropout < 1:
            raise ModelError(f"dropout must be at least 0 and below 1, not {self.dropout}")
        if not (self.rope_base > 0 and self.norm_eps > 0):
            raise ModelError("rope_base and norm_eps must be above 0")
        if self.attention == "latent":
            if self.kv_heads is not None or self.latent_dim is None or self.rope_dim is None:
                raise ModelError("MLA takes latent_dim and rope_dim, and no kv_heads")
        elif self.kv_heads not in divisors(self.heads):
            raise ModelError(
                f"kv_heads={self.kv_heads} does not divide heads={self.heads}: "
                f"use one of {divisors(self.heads)}"
            )
        if self.rotary_dim % 2:
            name = "rope_dim" if self.rope_dim else "head_dim"
            raise ModelError(
                f"RoPE turns pairs of features, so {name}={self.rotary_dim} must be even: "
                f"use {name}={self.rotary_dim + 1}"
            )
        if self.groups is not None:
            object.__setattr__(self, "groups", tuple(tuple(sizes) for sizes in self.groups))
            if len(self.groups) != self.layers or any(0 in sizes for sizes in self.groups):
                raise ModelError("groups needs one entry a layer, and no empty group")

    @property
    def kind(self) -> str:
        if self.attention != "grouped":
            return "mla" if self.attention == "latent" else self.attention
        return "mha" if self.kv_heads == self.heads else "mqa" if self.kv_heads == 1 else "gqa"

    @property
    def bias(self) -> bool:
        return self.block == "gpt2"

    @property
    def rotary_dim(self) -> int:
        """How many features of a key RoPE turns; 0 with learned positions."""
        return 0 if self.block == "gpt2" else self.rope_dim or self.head_dim

    def group_sizes(self, layer: int) -> tuple[int, ...]:
        """Query heads for each KV head of a layer. All of MLA's heads form one group."""
        if self.groups is not None:
            return self.groups[layer]
        kv_heads = self.kv_heads or 1
        return (self.heads // kv_heads,) * kv_heads
