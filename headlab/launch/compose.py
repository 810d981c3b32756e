"""From a command line to its jobs. Hydra composes each job's settings, once."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice, product
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra import compose, initialize_config_dir, initialize_config_module
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from headlab.errors import UserError
from headlab.layouts import is_layout_key
from headlab.run_folder import flatten, read_mapping
from headlab.tools.study_plan import MOST_RUNS, StudyPlan
from headlab.training.settings import SWEEP_DEFAULTS, missing_keys

from .overrides import explain, literal, quote, register_schema, require_known

if TYPE_CHECKING:  # it loads torch, which --cfg does not need
    from headlab.training.job import Job


@dataclass(frozen=True)
class Command:
    typed: list[str]
    overrides: list[str]
    multirun: bool = False
    config_dir: str | None = None
    config_name: str | None = None

    @property
    def sweeping(self) -> bool:
        studies = [word for word in self.overrides if word.startswith("study=")]
        return self.multirun or studies[-1:] not in ([], ["study=null"])


@contextmanager
def hydra_session(command: Command) -> Iterator[Command]:
    """Start Hydra on conf/ and the user's own folder. Yields the command as Hydra must see it."""
    register_schema()
    overrides = [literal(word, command.sweeping) for word in command.overrides]
    name, own, extra = command.config_name, None, None
    if command.config_dir:
        folder = Path(command.config_dir).expanduser().absolute()
        if not folder.is_dir():
            raise UserError(f"--config-dir {command.config_dir} is not a folder")
        file, extra = folder / f"{name}".removesuffix(".yaml"), f"file://{folder}"
        if name and "defaults" in (values := read_mapping(Path(f"{file}.yaml"))):
            own, extra = str(folder), "pkg://headlab.conf"
        elif name:  # a plain file of settings: the same as typing them
            name, overrides = None, [*map(as_override, values.items()), *overrides]
        overrides = [f"hydra.searchpath=[{quote(extra)}]", *overrides]
    outer = GlobalHydra.instance().hydra  # that of a program which calls headlab.api
    GlobalHydra.instance().clear()
    try:
        with (
            initialize_config_dir(own, version_base="1.3")
            if own
            else initialize_config_module("headlab.conf", "train", version_base="1.3")
        ):
            yield replace(command, overrides=overrides, config_name=name or "config")
    finally:
        GlobalHydra.instance().hydra = outer


def as_override(setting: tuple[str, Any]) -> str:
    key, value = setting
    if isinstance(value, str):
        return f"{key}={value if value.isidentifier() else quote(value)}"
    return f"{key}={json.dumps(value, default=str)}"


@contextmanager
def hydra_errors() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(explain(error)) from error


def plan_jobs(command: Command, in_process: bool = False) -> tuple[list["Job"], DictConfig]:
    """Every job that the command stands for, and the config that they share."""
    from headlab.training.job import Request, check_together, climb, plan_job, sweep_folder

    with hydra_errors():
        parser = OverridesParser.create(GlobalHydra.instance().config_loader())
        parsed = parser.parse_overrides(command.overrides)
        for override in parsed:
            require_known(override.key_or_group)
        fixed = [o for o in parsed if not (command.sweeping and o.is_sweep_override())]
        shared = compose(command.config_name, [o.input_line or "" for o in fixed], True)
        with open_dict(shared):  # a config file of the user's own may lack these
            for key, default in (SWEEP_DEFAULTS | {"study": None}).items():
                OmegaConf.update(shared, key, OmegaConf.select(shared, key, default=default))
        if earlier := earlier_model(shared, command.overrides):
            return plan_jobs(replace(command, overrides=[earlier, *command.overrides]), in_process)
        sweeping = command.sweeping or shared.hydra.mode == RunMode.MULTIRUN
        if sweeping and in_process:
            raise UserError("this call trains one run. Loop over it, or use train.py for a study")
        preset = dict(shared.hydra.sweeper.get("params") or {}) if sweeping else {}
        if listed := [o for o in parsed if o.key_or_group in SWEEP_DEFAULTS and o not in fixed]:
            raise UserError(f"{listed[0].key_or_group} is for a whole sweep: give it one value")
        if shared.max_seeds is not None and not sweeping:
            raise UserError("max_seeds is for a study. Add study=kv, or -m and lists to sweep")
        if "seed" in preset or any(override.key_or_group == "seed" for override in parsed):
            typed = [o.key_or_group for o in parsed if o.key_or_group in ("seed", "max_seeds")]
            shared.max_seeds = shared.max_seeds if typed == ["max_seeds"] else None
        if most := study_plan(shared).max_seeds:
            preset["seed"] = f"range({most})"
        if any(override.key_or_group == "layout" for override in parsed):
            preset = {k: v for k, v in preset.items() if not is_layout_key(k)}
        if any(override.key_or_group in ("attn", "attn.kind") for override in parsed):
            preset.pop("layout", None)
        parsed = parser.parse_overrides([f"{k}={v}" for k, v in preset.items()]) + parsed
        last = {override.key_or_group: override for override in parsed}
        # A study goes seed by seed, so that one that is cut short has whole pairs.
        axes = sorted(last.values(), key=lambda o: bool(shared.study) and o.key_or_group != "seed")
        tasks = expand(axes)
        configs = [compose(command.config_name, task) for task in tasks] if sweeping else [shared]
        flats = [to_flat(config) for config in configs]
        # Only a run that starts from a model needs to know what was left at its default.
        loads = any(flat["resume"] or flat["init"] for flat in flats)
        defaults = to_flat(compose("config")) if loads else None

    out = output_folder(shared, "sweep" if sweeping else "run")
    sweep = sweep_folder(out, shared.study) if sweeping else None
    # A cluster's nodes may have devices and files that this machine lacks.
    local = not sweeping or "submitit" not in shared.hydra.launcher._target_
    swept = [key for key, override in last.items() if override.is_sweep_override()]
    requests = [
        Request(flat | {"out": out}, task, defaults, command.typed, sweep, swept, local, in_process)
        for flat, task in zip(flats, tasks, strict=True)
    ]
    requests = climb(requests) if shared.study == "ladder" else requests
    return check_together([plan_job(request) for request in requests]), shared


def earlier_model(config: DictConfig, overrides: list[str]) -> str | None:
    """A folder of study=kv that began on model=tiny stays on it, so that it resumes."""
    typed = any(word.startswith("model=") for word in overrides)
    if typed or config.study != "kv" or not config.out:
        return None
    file = min(Path(config.out).expanduser().glob("*/config.yaml"), default=None)
    return "model=tiny" if file and read_mapping(file).get("model.name") == "tiny" else None


def study_plan(config: DictConfig) -> StudyPlan:
    target = {str(key): value for key, value in config.target.items() if value is not None}
    return StudyPlan(config.max_seeds, config.margin, target or None)


def needs_hydra(config: DictConfig) -> bool:
    own = config.hydra
    extras = own.callbacks or own.job.env_set or own.verbose or own.output_subdir
    return bool(extras) or "BasicLauncher" not in own.launcher._target_


def expand(overrides: list[Override]) -> list[list[str]]:
    """Each run's own overrides."""
    axes = []
    for override in overrides:
        if not override.is_sweep_override():
            values = [override.get_value_element_as_str()]
        elif override.is_discrete_sweep():
            values = list(islice(override.sweep_string_iterator(), MOST_RUNS + 1))
        else:
            raise UserError(f"{override.input_line} is not a list of values. Write one: a,b,c")
        axes.append([f"{override.get_key_element()}={value}" for value in values])
    if not 0 < math.prod(map(len, axes)) <= MOST_RUNS:
        raise UserError(f"a sweep takes from 1 to {MOST_RUNS:,} runs. Split a larger one")
    return [list(task) for task in product(*axes)]


def to_flat(config: DictConfig) -> dict[str, Any]:
    settings = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
    nested: Any = OmegaConf.to_container(settings, resolve=True, throw_on_missing=True)
    if missing := missing_keys(flat := flatten(nested)):
        raise UserError(f"this config lacks {missing[0]}. Begin its defaults list with `- config`")
    return {key: value for key, value in flat.items() if key not in SWEEP_DEFAULTS}


def output_folder(config: DictConfig, mode: str) -> str | None:
    """`out`, which Hydra's own key for the folder may give instead."""
    with hydra_errors():
        out, hydras = config.out, config.hydra[mode].dir
    if hydras in (".", None, out):
        return out  # type: ignore[no-any-return]
    if out:
        raise UserError(f"out and hydra.{mode}.dir both name the folder. Keep out=")
    return str(hydras)
