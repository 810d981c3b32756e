"""The one place that reads and writes a model. docs/checkpoints.md describes the format."""

import os
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from headlab.data import Tokenizer
from headlab.errors import UserError
from headlab.files import atomic_write, user_path
from headlab.model import GPT, ModelConfig
from headlab.stored import config_of, pack_config

__all__ = ["load", "save"]

StrPath = str | os.PathLike[str]


def load(model: StrPath) -> tuple[GPT, Tokenizer]:
    """A run's folder, a .ckpt file, or a Hugging Face folder or id: in eval mode, fp32, CPU."""
    path = find(model)
    if path is None:
        from headlab.pretrained.importing import load_pretrained

        loaded, tokenizer = load_pretrained(os.fspath(model))
        return require_finite(loaded, model), tokenizer
    return unpack(read(path), path)


def unpack(saved: Mapping[str, Any], path: Path) -> tuple[GPT, Tokenizer]:
    config = config_of(saved, path)
    try:
        model = GPT.from_weights(config, saved["weights"])
        return require_finite(model, path), Tokenizer.from_dict(saved["tokenizer"])
    except (KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise UserError(
            f"{path} is damaged, or the code of attn={config.layout.kind} has changed since it "
            f"was saved: its parts do not fit together ({error})"
        ) from error


def describe(model: StrPath) -> tuple[ModelConfig, Tokenizer]:
    """What `load` would give, without reading the weights."""
    path = find(model)
    if path is None:
        from headlab.pretrained.importing import describe_pretrained

        return describe_pretrained(os.fspath(model))
    saved = read(path, "meta")
    try:
        return config_of(saved, path), Tokenizer.from_dict(saved["tokenizer"])
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is damaged: its tokenizer cannot be read ({error})") from error


def require_finite(model: GPT, source: StrPath) -> GPT:
    for name, weight in model.named_parameters():
        if not weight.detach().sum().isfinite():
            raise UserError(
                f"{source} has weights that are NaN or infinite ({name}): it is damaged, or its "
                "training diverged. Use another copy or an earlier checkpoint"
            )
    return model


def save(path: StrPath, model: GPT, tokenizer: Tokenizer) -> None:
    """Write a model to a .ckpt file. Saved as DIR/last.ckpt, it makes DIR a MODEL."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    write(Path(path), model.config, model.state_dict(), tokenizer)


def find(model: StrPath) -> Path | None:
    """The checkpoint file that MODEL names. None when it can only be a Hugging Face model."""
    path = user_path(model)
    if path.is_file():
        return path
    if (path / "last.ckpt").is_file():
        return path / "last.ckpt"
    if path.is_dir() and not any(path.glob("*config.json")):  # a model's, or an adapter's
        runs = sorted(str(found.parent) for found in path.glob("*/last.ckpt"))
        hint = f" Choose one of its runs: {', '.join(runs)}" if runs else ""
        raise UserError(f"{path} holds no last.ckpt and no Hugging Face config.json.{hint}")
    local = path.suffix == ".ckpt" or len(path.parts) > 2 or path.is_absolute()
    if not path.exists() and (local or (len(path.parts) == 2 and path.parent.is_dir())):
        raise UserError(
            f"{path} does not exist. Give a run's folder, a .ckpt file, "
            "or a Hugging Face folder or id"
        )
    return None


def compact(tensor: Tensor) -> Tensor:
    """Saving a view would save all of the tensor behind it."""
    return tensor.clone() if tensor.untyped_storage().nbytes() > tensor.nbytes else tensor


def write(
    path: Path,
    config: ModelConfig,
    weights: Mapping[str, Tensor],
    tokenizer: Tokenizer,
    **extras: Any,
) -> None:
    contents = pack_config(config) | {
        "tokenizer": tokenizer.to_dict(),
        "weights": {name: compact(tensor.cpu()) for name, tensor in weights.items()},
        **extras,
    }
    with atomic_write(path) as file:
        try:
            torch.save(contents, file)
        except RuntimeError as error:  # torch reports a full disk as an error in its zip writer
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def is_intact(file: BinaryIO, with_weights: bool) -> bool:
    """A checkpoint is a zip file, whose checksums `torch.load` does not look at."""
    try:
        with zipfile.ZipFile(file) as archive:
            for member in archive.infolist():
                # torch skips what is marked as a folder, and would leave that tensor unfilled.
                if member.external_attr & 0x10:
                    return False
                if with_weights or "/data/" not in member.filename:
                    archive.read(member)  # it checks the sum
    except Exception:  # a damaged header can raise nearly anything
        return False
    return True


def read(path: Path, device: str = "cpu") -> dict[str, Any]:
    """On the device "meta", only the tensors' descriptions are read."""
    damaged = UserError(f"{path} is truncated or damaged. Use another copy of it")
    with path.open("rb") as file:
        if file.read(4) != b"PK\x03\x04":
            raise UserError(
                f"{path} is not a headlab checkpoint, or is damaged. Give a .ckpt file or a folder"
            )
        if not is_intact(file, with_weights=device != "meta"):
            raise damaged
        file.seek(0)
        try:
            saved = torch.load(file, device, weights_only=True)
        except pickle.UnpicklingError as error:
            raise UserError(
                f"{path} holds Python objects, and unpickling those can run any code. "
                "headlab loads only tensors and plain values"
            ) from error
        except (RuntimeError, EOFError, OSError, ValueError) as error:
            raise damaged from error
    if not isinstance(saved, dict) or not isinstance(saved.get("format_version"), int):
        raise UserError(f"{path} is not a headlab checkpoint: it has no format version")
    return saved
