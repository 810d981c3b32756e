"""The schema of conf/: Hydra checks every key against it, and a job carries it frozen."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

from headlab.data import DataConfig, TokenizerConfig
from headlab.errors import UserError
from headlab.tools.study_plan import MARGIN, TARGET_KEYS

Flat = dict[str, Any]  # settings with dotted keys, as they are typed


def one_of(key: str, value: object, choices: Iterable[object]) -> None:
    if value not in choices:
        raise UserError(f"{key}={value} must be one of {', '.join(map(str, choices))}")


def within(section: object, prefix: str, names: str, low: float, high: float = 2**62) -> None:
    """Each of the named fields is null, or from `low` to `high`."""
    for name in names.split():
        value = getattr(section, name)
        if value is not None and not low <= value <= high:
            limit = f"{high:g}" if isinstance(high, float) else f"{high:,}"
            bound = f"at most {limit}" if value > high else f"{low} or more"
            raise UserError(f"{prefix}{name}={value} must be {bound}")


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
        within(self, "model.", "layers context mlp_width", 1)
        within(self, "model.", "width", 1, 2**17)


@dataclass(frozen=True)
class Train:
    steps: int
    batch_size: int
    micro_batch_size: int | str | None  # or "auto"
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
        within(self, "train.", "steps stop_after log_every eval_every eval_tokens save_every", 1)
        within(self, "train.", "batch_size", 1, 2**20)
        within(self, "train.", "warmup_steps", 0)
        within(self, "train.", "lr clip", 0, 1e30)
        within(self, "train.", "label_smoothing", 0, 0.999999)
        if not isinstance(rows := self.micro_batch_size, str):
            within(self, "train.", "micro_batch_size", 1)
        elif rows != "auto":
            raise UserError(f"train.micro_batch_size={rows} must be auto or a count")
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
        within(self, "optimizer.", "eps weight_decay", 0, 1e6)
        within(self, "optimizer.", "momentum", 0, 0.999999)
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
            if count != "auto" and not (count.isdecimal() and 0 < int(count) <= 4096):
                raise UserError(f"trainer.{key}={count} must be auto, or a count from 1 to 4,096")


@dataclass(frozen=True)
class Wandb:
    mode: str
    project: str | None
    entity: str | None
    group: str | None
    name: str | None = None
    tags: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        one_of("wandb.mode", self.mode, ["auto", "online", "offline", "disabled"])
        if not all(0 < len(tag) <= 64 for tag in self.tags):
            raise UserError(f"wandb.tags={self.tags}: a tag has from 1 to 64 characters")
        if self.project and (set(self.project) & set("/\\#?%:") or len(self.project) > 128):
            raise UserError(
                f"wandb.project={self.project}: use up to 128 characters, none of /\\#?%:"
            )


@dataclass(frozen=True)
class Settings:
    attn: dict[str, Any]  # `kind`, MLA's two sizes, and the options that the kind declares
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
    layout: str | None = None
    on_existing: str = "refuse"
    study: str | None = None

    def __post_init__(self) -> None:
        one_of("on_existing", self.on_existing, ["refuse", "resume"])
        one_of("match", self.match, ["none", "params"])
        if self.match == "params" and self.model.mlp_width:
            raise UserError(
                "match=params sizes the MLP: leave out model.mlp_width, or use match=none"
            )
        within(self, "", "heads kv_heads", 1, 2**12)
        within(self, "", "head_dim", 1)
        within(self, "", "seed", 0, 2**63 - 1)


SECTIONS: dict[str, Any] = {f.name: f.type for f in fields(Settings) if is_dataclass(f.type)}
KEYS = [
    *(f.name for f in fields(Settings) if f.name not in (*SECTIONS, "attn")),
    *(f"{name}.{f.name}" for name, section in SECTIONS.items() for f in fields(section)),
    *("attn.kind", "attn.latent_dim", "attn.rope_dim"),
]
# These belong to a whole sweep, and no run carries them.
SWEEP_DEFAULTS: Flat = {"max_seeds": None, "margin": MARGIN, "workers": "auto"}
SWEEP_DEFAULTS |= {f"target.{key}": None for key in TARGET_KEYS}
ADDED_KEYS = ("layout", "on_existing", "wandb.name", "wandb.tags")  # older runs lack these


def missing_keys(flat: Flat) -> list[str]:
    return [k for k in KEYS if k not in flat and k not in ADDED_KEYS and not k.startswith("data.")]


def from_flat(flat: Mapping[str, Any]) -> Settings:
    values = {key: value for key, value in flat.items() if "." not in key}
    for name, section in (SECTIONS | {"attn": dict}).items():
        keys = [key for key in flat if key.startswith(f"{name}.")]
        values[name] = section(**{key.partition(".")[2]: flat[key] for key in keys})
    return Settings(**values)
