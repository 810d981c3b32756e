"""The settings of a run that resumes or has init=: what it takes over, and what may change."""

from collections.abc import Iterable
from dataclasses import asdict
from functools import cache
from pathlib import Path

from headlab import checkpoint
from headlab.data import Corpus, Tokenizer, prepare
from headlab.errors import UserError
from headlab.model import ModelConfig
from headlab.run_folder import INCIDENTAL, RunFolder, flatten

from .settings import Flat, Settings, from_flat, missing_keys
from .shape import settings_of

# What may change when a run resumes. Whether the data has changed is decided by its hash.
MAY_CHANGE = (*INCIDENTAL, "trainer.precision", "data.")


def refuse_changes(what: str, before: Flat, now: Flat, keys: Iterable[str], cure: str) -> None:
    # An option of the attention that is not written down is off.
    known = [key for key in keys if key in before or key.startswith("attn.")]
    values = {key: (before.get(key), now.get(key)) for key in known}
    if changed := [f"{key}={a}, not {b}" for key, (a, b) in values.items() if a != b and (a or b)]:
        raise UserError(f"{what} has {'; '.join(changed)}. {cure}")


def fixed_keys(*flats: Flat) -> list[str]:
    return sorted({key for flat in flats for key in flat if not key.startswith(MAY_CHANGE)})


def saved_settings(folder: RunFolder) -> Flat:
    file = folder.path / "config.yaml"
    if not file.is_file():
        raise UserError(
            f"{folder.path} holds no run to resume: it has no config.yaml. "
            "A sweep resumes by its own command and out=; init= starts from weights alone"
        )
    saved = folder.read_settings()
    if missing := missing_keys(saved):
        raise UserError(
            f"{file} is cut off, or is not a headlab run's: it lacks {missing[0]}. "
            "Restore it, or start a new run from the weights with init="
        )
    return saved


def resumed_settings(flat: Flat, chosen: set[str]) -> Flat:
    """The run's own settings, under those that the user set and that may change."""
    path = Path(flat["resume"])
    path = path.parent if path.name == "last.ckpt" else path
    if flat["out"] not in (None, str(path)):
        raise UserError("a resumed run stays in its folder. Leave out=, or start anew with init=")
    before = saved_settings(RunFolder(path))
    try:
        from_flat(flat | before)
    except (TypeError, AttributeError) as error:
        raise UserError(f"{path}/config.yaml has an unknown key or a wrong type: {error}") from None
    # Among the fixed keys, null only asks for the derived value, which the run has.
    given = {k: flat[k] for k in chosen if flat[k] is not None or k.startswith(MAY_CHANGE)}
    fixed = [key for key in fixed_keys(given) if key not in ("train.steps", "init")]
    cure = "Leave that out to resume, or start a new run from these weights with init="
    refuse_changes(f"the run in {path}", before, given, fixed, cure)
    now = {"out": str(path), "resume": str(path), "train.stop_after": flat["train.stop_after"]}
    return flat | before | {"layout": None} | given | now


@cache
def inspect_model(model: str) -> tuple[ModelConfig, Tokenizer]:
    loaded, tokenizer = checkpoint.load(model)
    return loaded.config, tokenizer


def init_settings(flat: Flat, chosen: set[str]) -> Flat:
    """The shape and tokenizer of `init`, and a gentler recipe unless the user chose one."""
    source = Path(flat["init"]).expanduser()
    init = str(source.absolute()) if source.exists() else flat["init"]
    config, tokenizer = inspect_model(init)
    fixed = settings_of(config)
    given = sorted(key for key in chosen if flat[key] is not None)
    cure = "Leave that out; `headlab convert` changes a model's KV heads"
    refuse_changes(f"init={init}", fixed, flat, given, cure)
    own = {"tokenizer.kind": tokenizer.kind, "tokenizer.vocab_size": tokenizer.vocab_size}
    cure = "A model keeps its tokenizer: leave that out"
    refuse_changes(f"init={init}", own, flat, sorted(chosen & own.keys()), cure)

    context = flat["model.context"] if "model.context" in chosen else min(config.context, 1024)
    if context > config.context and not config.rotary_dim:
        raise UserError(
            f"init={init} has learned positions: model.context is at most {config.context}"
        )
    gentle: Flat = {"train.micro_batch_size": "auto", "optimizer.kind": "adamw"}
    gentle["train.lr"] = float(f"{0.0003 * 128 / config.width:.2g}")
    gentle["train.warmup_steps"] = min(100, flat["train.steps"] // 4)  # its moments start at 0
    gentle = {key: value for key, value in gentle.items() if key not in chosen}
    return flat | fixed | gentle | {"init": init, "model.name": "init", "model.context": context}


def corpus_of(settings: Settings) -> Corpus:
    recipe = inspect_model(settings.init)[1] if settings.init else settings.tokenizer
    return prepare(settings.data, recipe)


def require_same_run(folder: RunFolder, settings: Settings, local: bool) -> None:
    """For a command that is repeated. A finished run is skipped, so its text is checked here."""
    before, now, cure = saved_settings(folder), flatten(asdict(settings)), "Give a new out="
    keys = [*fixed_keys(before, now), *(key for key in now if key.startswith("data."))]
    refuse_changes(f"the run in {folder.path}", before, now, keys, cure)
    trained_on, last = folder.read_summary().get("data_hash"), folder.path / "last.ckpt"
    if not (local and trained_on):
        return
    corpus = corpus_of(settings)
    if corpus.data_hash != trained_on and last.exists():  # a library may learn another tokenizer
        corpus = prepare(settings.data, inspect_model(str(last))[1])
    require_same_data(settings, corpus, trained_on, folder.path, "give a new out=")


def require_same_data(settings: Settings, corpus: Corpus, was: str, run: Path, other: str) -> None:
    data = settings.data
    if corpus.data_hash != was:
        cure = "Point data.path at the old text"
        if data.name == "python" and not (data.path or data.hub):
            cure = "data=python is the running Python's own library: use the Python that began it"
        raise UserError(
            f"the data has changed since {run} was trained: data_hash was {was} and is "
            f"{corpus.data_hash}. {cure}, or {other}"
        )
