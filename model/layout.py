"""The options of MHA, GQA and MQA, and what they mean for each layer."""

from dataclasses import dataclass, replace

from .config import LIMITS, ModelConfig, ModelError


@dataclass(frozen=True)
class Layout:
    window: int | None = None  # a token sees this many, itself included
    full_every: int | None = None  # K: layers K - 1, 2K - 1, … have no window
    share: int | None = None  # K: each run of K layers uses its first layer's K and V
    qk_norm: bool = False  # RMSNorm on each head's query and key, before RoPE
    gate: bool = False  # a sigmoid gate on the heads' output

    def __post_init__(self) -> None:
        for name, counts in ("window", "context"), ("full_every", "layers"), ("share", "layers"):
            value, most = getattr(self, name), LIMITS[counts]
            if value is not None and not (type(value) is int and 1 <= value <= most):
                raise ModelError(f"{name} must be a whole number from 1 to {most:,}, not {value!r}")
        for name in "qk_norm", "gate":
            if not isinstance(getattr(self, name), bool):
                raise ModelError(f"{name} must be true or false, not {getattr(self, name)!r}")
        if self.full_every and not self.window:
            raise ModelError(
                "full_every needs a window for the other layers. Give one, or leave full_every out"
            )
        if self.full_every and self.shares:
            raise ModelError(
                "share cannot be used with full_every: a full layer needs K and V that a windowed "
                "layer does not keep. Leave one of the two out"
            )

    @property
    def shares(self) -> bool:
        return (self.share or 1) > 1

    @staticmethod
    def of(config: ModelConfig, layer: int) -> "Layout":
        """For a grouped or latent layer."""
        return Layout(**config.spec(layer).options).for_layer(layer)

    def for_layer(self, layer: int) -> "Layout":
        full = self.full_every and (layer + 1) % self.full_every == 0
        return replace(self, window=None if full else self.window, full_every=None)

    def owner(self, config: ModelConfig, layer: int) -> int:
        """The layer whose K and V this one reads: itself, or the first of its run."""
        first = layer - layer % (self.share or 1)
        if len({(config.spec(n), len(config.group_sizes(n))) for n in range(first, layer + 1)}) > 1:
            raise ModelError(
                f"layers {first} to {layer} share K and V, "
                "so they need the same kind, options and number of KV heads"
            )
        return first
