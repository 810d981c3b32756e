"""The schema of conf/: Hydra checks every key against it, and a job carries it frozen."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from headlab.data import DataConfig, TokenizerConfig
from headlab.errors import UserError


def one_of(key: str, value: object, choices: Iterable[object]) -> None:
    if value not in choices:
        raise UserError(f"{key}={value} must be one of {', '.join(map(str, choices))}")


def within(section: object, prefix: str, names: str, low: float, high: float = math.inf) -> None:
    """Each of the named fields is null, or in [low, high)."""
    for name in names.split():
        value = getattr(section, name)
        if value is not None and not low <= value < high:
            bounds = f"{low} or more" if high == math.inf else f"at least {low} and below {high}"
            raise UserError(f"{prefix}{name}={value} must be {bounds}")


@dataclass(frozen=True)
class Attn:
    kind: str
    latent_dim: int | None = None
    rope_dim: int | None = None


@dataclass(frozen=True)
class Model:
    name: str
    layers: int
    width: int
    context: int
    mlp_width: int | None = None  # 8/3 of the width; 4 times it in GPT-2's block
    block: str = "llama"
    tie_embeddings: bool = False
    rope_base: float = 10_000.0
    norm_eps: float = 1e-5
    dropout: float = 0.0

    def __post_init__(self) -> None:
        within(self, "model.", "layers width context mlp_width", 1)


@dataclass(frozen=True)
class Train:
    steps: int
    batch_size: int
    micro_batch_size: int | None
    lr: float | None
    warmup_steps: int | None
    schedule: str
    clip: float
    label_smoothing: float
    activation_checkpointing: bool
    log_every: int
    eval_every: int
    eval_tokens: int
    save_every: int
    stop_after: int | None

    def __post_init__(self) -> None:
        within(self, "train.", "steps batch_size micro_batch_size stop_after", 1)
        within(self, "train.", "log_every eval_every eval_tokens save_every", 1)
        within(self, "train.", "lr warmup_steps clip", 0)
        within(self, "train.", "label_smoothing", 0, 1)
        one_of("train.schedule", self.schedule, ["linear", "cosine", "inverse_sqrt"])


@dataclass(frozen=True)
class Optimizer:
    kind: str
    betas: list[float]
    eps: float
    weight_decay: float
    momentum: float = 0.8  # Muon's

    def __post_init__(self) -> None:
        one_of("optimizer.kind", self.kind, ["muon", "adamw"])
        within(self, "optimizer.", "eps weight_decay", 0)
        within(self, "optimizer.", "momentum", 0, 1)
        if len(self.betas) != 2 or not all(0 <= beta < 1 for beta in self.betas):
            raise UserError(f"optimizer.betas={self.betas} must be two numbers from 0 to below 1")


@dataclass(frozen=True)
class Trainer:
    accelerator: str
    devices: str  # "auto" or a count
    num_nodes: str  # likewise
    strategy: str
    precision: str

    def __post_init__(self) -> None:
        one_of("trainer.accelerator", self.accelerator, ["auto", "cpu", "cuda", "gpu", "mps"])
        one_of("trainer.strategy", self.strategy, ["ddp", "fsdp"])
        for key, count in [("devices", self.devices), ("num_nodes", self.num_nodes)]:
            if count != "auto" and not (count.isdecimal() and int(count) > 0):
                raise UserError(f"trainer.{key}={count} must be auto, or a count of 1 or more")


@dataclass(frozen=True)
class Wandb:
    mode: str
    project: str | None
    entity: str | None
    group: str | None

    def __post_init__(self) -> None:
        one_of("wandb.mode", self.mode, ["auto", "online", "offline", "disabled"])
        if self.project and (set(self.project) & set("/\\#?%:") or len(self.project) > 128):
            raise UserError(
                f"wandb.project={self.project}: use up to 128 characters, none of /\\#?%:"
            )


@dataclass(frozen=True)
class Settings:
    attn: Attn
    heads: int
    kv_heads: int | None
    head_dim: int | None
    match: str
    model: Model
    data: DataConfig
    tokenizer: TokenizerConfig
    train: Train
    optimizer: Optimizer
    trainer: Trainer
    wandb: Wandb
    compile: bool
    seed: int
    out: str | None
    resume: str | None
    init: str | None
    study: str | None = None

    def __post_init__(self) -> None:
        one_of("match", self.match, ["none", "params"])
        if self.match == "params" and self.model.mlp_width:
            raise UserError(
                "match=params sizes the MLP: leave out model.mlp_width, or use match=none"
            )
        within(self, "", "heads kv_heads head_dim", 1)
        within(self, "", "seed", 0)


def flatten(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """{"train": {"lr": 1}} becomes {"train.lr": 1}."""
    flat = {}
    for key, value in nested.items():
        is_section = isinstance(value, Mapping)
        flat.update(flatten(value, f"{prefix}{key}.") if is_section else {prefix + key: value})
    return flat


def from_flat(flat: Mapping[str, Any]) -> Settings:
    values = {key: value for key, value in flat.items() if "." not in key}
    for name, section in Settings.__annotations__.items():
        keys = [key for key in flat if key.startswith(f"{name}.")]
        if keys:
            values[name] = section(**{key.partition(".")[2]: flat[key] for key in keys})
    return Settings(**values)
