"""From a command to a Job. Hydra composes the settings, and all is checked before any long work."""

from datetime import datetime
from pathlib import Path
from typing import Any

from hydra import compose
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from headlab.errors import UserError
from headlab.files import user_path
from headlab.model import Layout, ModelConfig
from headlab.run_folder import RunFolder, flatten
from headlab.training.hardware import find_hardware
from headlab.training.job import VOCAB_SIZES, Job
from headlab.training.settings import Flat, Settings, with_layout
from headlab.training.tracking import require_login

from .command import Command
from .overrides import KEYS, SWEEP_DEFAULTS, by_key

BASE_LR = {"muon": 0.01, "adamw": 0.003}  # at width 128
PATHS = ("out", "resume", "data.path", "data.val_path")


def parse(overrides: list[str]) -> list[Override]:
    return OverridesParser.create().parse_overrides(overrides)


def shared_config(command: Command) -> DictConfig:
    """With Hydra's own part, and without the lists of a sweep."""
    parsed = parse(command.overrides)
    for key in (override.key_or_group for override in parsed):
        if key not in KEYS and not key.startswith(("attn.", "hydra")):
            from .advice import unknown_key

            raise UserError(unknown_key(key))
    fixed = [str(o.input_line) for o in parsed if not (command.sweeping and o.is_sweep_override())]
    config = compose(command.config_name, fixed, return_hydra_config=True)
    if OmegaConf.get_type(config) is not Settings:
        raise UserError("this config is not complete. Begin its defaults list with `- config`")
    return config


def is_sweep(command: Command, config: DictConfig) -> bool:
    return command.sweeping or config.hydra.mode == RunMode.MULTIRUN


def needs_hydra(config: DictConfig) -> bool:
    """Whether it uses a launcher, a callback or another feature of Hydra's own runner."""
    own = config.hydra
    extras = own.callbacks or own.job.env_set or own.verbose or own.output_subdir
    return bool(extras) or "BasicLauncher" not in own.launcher._target_


def plan_run(command: Command, config: DictConfig, in_process: bool = False) -> Job:
    if config.max_seeds is not None:
        raise UserError("max_seeds is for a study. Add study=kv, or -m and lists to sweep")
    flat = to_flat(config) | {"out": output_folder(config, "run")}
    if flat["on_existing"] == "resume" and not (flat["out"] or flat["resume"]):
        raise UserError("on_existing=resume needs out=, so that a repeat finds the same folder")
    flat, model, chosen = plan_model(flat, command.overrides)
    flat["out"] = flat["out"] or str(new_folder(model.name))
    if Path(flat["out"], "multirun.yaml").exists() and not flat["resume"]:
        raise UserError(f"{flat['out']} holds a sweep. Add -m to go on with it, or give a new out=")
    settings = plan_recipe(flat, chosen, command, may_repeat=flat["on_existing"] == "resume")
    hardware = find_hardware(settings, model, in_process)
    return Job(settings, model, command.typed, command.overrides, hardware)


def plan_model(
    flat: Flat, overrides: list[str], local: bool = True
) -> tuple[Flat, ModelConfig, set[str]]:
    """The settings with the model's filled in, its shape, and the keys that the user chose."""
    chosen, model = set(by_key(overrides)), None
    flat = flat | {key: absolute_path(key, flat[key], local) for key in PATHS if flat[key]}
    if flat["resume"] or flat["init"]:
        from headlab.training.finetune import with_earlier_model

        where = [word for word in overrides if word.startswith("hydra.searchpath=")]
        flat, model, chosen = with_earlier_model(flat, chosen, to_flat(compose("usual", where)))
    if not model:
        flat = with_layout(flat, Layout.from_settings(flat))
        vocab_size = VOCAB_SIZES.get(flat["tokenizer.kind"]) or flat["tokenizer.vocab_size"]
        model = Settings.from_flat(flat).model_config(vocab_size)
    return flat, model, chosen


def plan_recipe(flat: Flat, chosen: set[str], command: Command, may_repeat: bool) -> Settings:
    """Fill in the steps and rates that were left open."""
    folder = RunFolder(Path(flat["out"]))
    if is_repeat := may_repeat and not flat["resume"] and folder.holds_run():
        from headlab.training.resume import kept_defaults, require_same_settings

        kept = kept_defaults(folder, chosen)
        flat, chosen = flat | kept, chosen | kept.keys()
    if flat["init"] and not flat["resume"]:
        from headlab.training.finetune import with_recipe

        flat = with_recipe(flat, chosen)
    lr = BASE_LR[flat["optimizer.kind"]] * (128 / flat["model.width"]) ** 0.5
    usual = {"train.lr": float(f"{lr:.2g}"), "train.warmup_steps": flat["train.steps"] // 20}
    settings = Settings.from_flat(flat | {k: v for k, v in usual.items() if flat[k] is None})
    if is_repeat:
        require_same_settings(folder, settings)
    if "optimizer.momentum" in by_key(command.typed) and settings.optimizer.kind != "muon":
        raise UserError("optimizer.momentum is Muon's. Add optimizer=muon, or set optimizer.betas")
    if settings.wandb.mode == "online":
        require_login()
    return settings


def to_flat(config: DictConfig) -> Flat:
    settings = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
    nested: Any = OmegaConf.to_container(settings, resolve=True, throw_on_missing=True)
    return {key: value for key, value in flatten(nested).items() if key not in SWEEP_DEFAULTS}


def absolute_path(key: str, typed: str, local: bool) -> str:
    path = user_path(typed).absolute()
    if local and key.startswith("data.") and not set(typed) & set("*?["):
        try:
            path.stat()
        except OSError as error:
            raise UserError(
                f"{key}={path} cannot be read ({error.strerror}). Give a file, a folder or a glob"
            ) from None
    return str(path)


def output_folder(config: DictConfig, mode: str) -> Any:
    """`out`, which Hydra's own key for the folder may give instead."""
    hydras = config.hydra[mode].dir
    if hydras in (".", None, config.out):
        return config.out
    if config.out:
        raise UserError(f"out and hydra.{mode}.dir both name the folder. Keep out=")
    return str(hydras)


def new_folder(name: str) -> Path:
    # To the millisecond, so that runs started together get folders of their own.
    return Path("runs", f"{datetime.now().strftime('%Y%m%d-%H%M%S.%f')[:-3]}-{name}").absolute()
