"""A run's settings as typed values. Hydra checks conf/ and the command line against them."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, is_dataclass
from typing import TYPE_CHECKING, Any

from headlab.data import DataConfig, TokenizerConfig
from headlab.errors import UserError
from headlab.run_folder import flatten

if TYPE_CHECKING:  # headlab.model loads torch, which --help does not wait for
    from headlab.model import Layout, ModelConfig

Flat = dict[str, Any]  # settings with dotted keys, as they are typed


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


@dataclass(frozen=True)
class Optimizer:
    kind: str
    betas: list[float]
    eps: float
    weight_decay: float
    momentum: float = 0.8  # Muon's


@dataclass(frozen=True)
class Trainer:
    accelerator: str
    devices: str  # "auto" or a count
    num_nodes: str  # likewise
    strategy: str
    precision: str


@dataclass(frozen=True)
class Wandb:
    mode: str
    project: str | None
    entity: str | None
    group: str | None
    name: str | None = None
    tags: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Settings:
    attn: dict[str, Any]  # `kind`, and the options that the kind declares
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

    @classmethod
    def from_flat(cls, flat: Flat) -> "Settings":
        check(flat)
        values = {key: value for key, value in flat.items() if "." not in key}
        for name, section in (SECTIONS | {"attn": dict}).items():
            keys = [key for key in flat if key.startswith(f"{name}.")]
            values[name] = section(**{key.partition(".")[2]: flat[key] for key in keys})
        return cls(**values)

    @property
    def flat(self) -> Flat:
        return flatten(asdict(self))

    def model_config(self, vocab_size: int, unused: Mapping[str, int] = {}) -> "ModelConfig":
        """`unused` is what `check_model` returns. match=params does not count those weights."""
        from headlab.model import Layout, ModelConfig

        shape = {key: value for key, value in asdict(self.model).items() if key != "name"}
        config = ModelConfig(vocab_size, heads=1, head_dim=2, **shape)
        config = config.with_layout(Layout.from_settings(self.flat))
        if self.match == "params":
            from headlab.model.matching import match_mha_parameters

            return match_mha_parameters(config, sum(unused.values()))
        return config


SECTIONS: dict[str, Any] = {f.name: f.type for f in fields(Settings) if is_dataclass(f.type)}
CHOICES = {
    "match": "none params",
    "on_existing": "refuse resume",
    "train.schedule": "linear cosine inverse_sqrt",
    "optimizer.kind": "muon adamw",
    "trainer.accelerator": "auto cpu cuda gpu mps",
    "trainer.strategy": "ddp fsdp",
    "trainer.precision": "auto 32-true bf16-mixed 16-mixed 32 fp32 bf16 16 fp16",
    "wandb.mode": "auto online offline disabled",
}
RANGES = {  # the model checks its own sizes
    "model.context train.steps train.stop_after train.eval_tokens": (1, 2**62),
    "train.log_every train.eval_every train.save_every": (1, 2**62),
    "train.batch_size": (1, 2**20),
    "train.warmup_steps seed": (0, 2**63 - 1),
    "train.lr train.clip": (0, 1e30),
    "optimizer.eps optimizer.weight_decay": (0, 1e6),
    "train.label_smoothing optimizer.momentum": (0, 0.999999),
}


def check(flat: Flat) -> None:
    """What a type cannot say."""

    def require(holds: object, key: str, rule: str) -> None:
        if not holds:
            raise UserError(f"{key}={flat[key]} must be {rule}")

    for key, choices in CHOICES.items():
        require(flat[key] in choices.split(), key, f"one of {choices.replace(' ', ', ')}")
    for keys, (low, high) in RANGES.items():
        for key in keys.split():
            if flat[key] is not None:
                require(flat[key] >= low, key, f"{low} or more")
                require(flat[key] <= high, key, f"at most {high:,}")
    for key in "trainer.devices", "trainer.num_nodes":
        is_count = flat[key].isdecimal() and 0 < int(flat[key]) <= 4096
        require(is_count or flat[key] == "auto", key, "auto or a count from 1 to 4,096")
    rows = flat["train.micro_batch_size"]
    is_count = isinstance(rows, int) and rows > 0
    require(is_count or rows in ("auto", None), "train.micro_batch_size", "auto or a count")
    betas, project = flat["optimizer.betas"], flat["wandb.project"] or ""
    in_range = len(betas) == 2 and all(0 <= beta < 1 for beta in betas)
    require(in_range, "optimizer.betas", "two numbers from 0 to below 1")
    tags_fit = all(0 < len(tag) <= 64 for tag in flat["wandb.tags"])
    require(tags_fit, "wandb.tags", "tags of 1 to 64 characters")
    is_name = len(project) <= 128 and not set(project) & set("/\\#?%:")
    require(is_name, "wandb.project", "up to 128 characters, none of /\\#?%:")
    own_tokens = flat["tokenizer.kind"] == "char" or not flat["data.task"]
    require(own_tokens, "tokenizer.kind", "left out, since a task has its own tokens")
    sized_twice = flat["match"] == "params" and flat["model.mlp_width"]
    require(not sized_twice, "model.mlp_width", "left out, since match sizes it. Or use match=none")


def is_layout_key(key: str) -> bool:
    return key.partition(".")[0] in ("layout", "attn", "heads", "kv_heads", "head_dim")


def with_layout(flat: Flat, layout: "Layout") -> Flat:
    """The layout's keys in their standard form, so that two spellings of it give equal settings."""
    others = {key: value for key, value in flat.items() if not is_layout_key(key)}
    unset = dict.fromkeys(["layout", "attn.kind", "attn.latent_dim", "attn.rope_dim"])
    return others | unset | layout.settings
