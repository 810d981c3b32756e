"""train.py's command line, and Hydra started on it."""

import re
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from hydra import initialize_config_dir, initialize_config_module
from hydra._internal.utils import get_args_parser
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf.errors import OmegaConfBaseException

from headlab.errors import UserError

from .overrides import by_key, literal, register_schema


class Command(NamedTuple):
    typed: list[str]
    overrides: list[str]  # as Hydra must see them
    config_name: str
    sweeping: bool


def parse_flags(typed: list[str]) -> Namespace:
    # `wandb agent` passes --key=value, and None for null.
    words = [re.sub(r"^--(?!cfg=|package=|info=)(?=[\w./]+=)", "", word) for word in typed]
    words = [re.sub(r"^([^=]+)=None$", r"\1=null", word) for word in words]
    return get_args_parser().parse_intermixed_args(words)


def running_hydra() -> Any:
    return GlobalHydra.instance().hydra


@contextmanager
def hydra_session(typed: list[str]) -> Iterator[Command]:
    """Hydra on conf/ and the user's own folder.

    @hydra.main would start each run of a sweep before the later ones have been checked.
    """
    flags, outer = parse_flags(typed), running_hydra()  # that of a program which calls headlab.api
    GlobalHydra.instance().clear()
    try:
        register_schema()
        name, folder, overrides = flags.config_name, None, flags.overrides
        if (own := flags.config_dir or flags.config_path) or "={" in "".join(overrides):
            from .config_file import own_config

            name, folder, overrides = own_config(own, name, overrides)
        sweeping = flags.multirun or by_key(overrides).get("study", "null") != "null"
        overrides = [literal(word, sweeping) for word in overrides]
        with (
            initialize_config_dir(folder, version_base="1.3")
            if folder
            else initialize_config_module("headlab.conf", "train", version_base="1.3")
        ):
            yield Command(typed, overrides, name or "config", sweeping)
    except (HydraException, OmegaConfBaseException) as error:
        from .advice import hydra_error

        raise UserError(hydra_error(error)) from error
    finally:
        GlobalHydra.instance().hydra = outer
