"""A run that goes on: which of its settings may change, and what its last checkpoint gives."""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from headlab import checkpoint, migrate
from headlab.data import DataError, Task, Tokenizer
from headlab.errors import UserError
from headlab.files import write_text
from headlab.model import GPT, Layout, ModelConfig, ModelError
from headlab.run_folder import COLUMNS, INCIDENTAL, RunFolder, flatten

from .batches import load_task
from .hardware import is_first_rank
from .job import Job
from .settings import Flat, Settings, is_layout_key, with_layout

# Whether the data has changed is decided by its hash.
MAY_CHANGE = (*(key for key in INCIDENTAL if key != "layout"), "trainer.precision", "data.")
# Defaults that follow the text, the Hub or the release. A repeated command keeps its run's.
DATA_DEFAULTS = ("data.revision", "data.find_splits", "data.allow_overlap")
SOURCE_KEYS = ("data.name", "data.path", "data.hub", "data.task")
INIT_DEFAULTS = ("train.steps", "train.batch_size")


def chosen_keys(flat: Flat, typed: set[str], defaults: Flat) -> set[str]:
    """The keys that the user set. Naming a default counts: `model=tiny` sets all its sizes."""
    return {
        key
        for key in flat
        if flat[key] != defaults.get(key)
        or key in typed
        or key.removesuffix(".kind") in typed
        or ("model" in typed and key.startswith("model."))
        or ("data" in typed and key in SOURCE_KEYS)
    }


def refuse_changes(what: str, before: Flat, now: Flat, keys: Iterable[str], cure: str) -> None:
    # An option of the attention that is not written down is off.
    known = [key for key in sorted(keys) if key in before or key.startswith("attn.")]
    values = {key: (before.get(key), now.get(key)) for key in known}
    if changed := [f"{key}={a}, not {b}" for key, (a, b) in values.items() if a != b and (a or b)]:
        raise UserError(f"{what} has {'; '.join(changed)}. {cure}")


def fixed_keys(flat: Flat) -> set[str]:
    """With init=, that model decides the layout, however it was spelled."""
    keys = {key for key in flat if not key.startswith(MAY_CHANGE)}
    return {key for key in keys if not (flat.get("init") and is_layout_key(key))}


def less_respellings(chosen: set[str], flat: Flat, before: Flat) -> set[str]:
    """`attn=gqa kv_heads=1` changes nothing of a run that has attn=mqa."""
    given = {key: flat[key] for key in chosen if is_layout_key(key)}
    with suppress(ModelError):
        same = Layout.from_settings(before | given) == Layout.from_settings(before)
        if same and not (before["layout"] and "attn.kind" in given):  # a pattern would hide it
            return chosen - given.keys()
    return chosen


def standard(stored: Flat) -> Flat:
    flat = migrate.run_settings(stored)
    return flat if flat["init"] else with_layout(flat, Layout.from_settings(flat))


def stored_settings(folder: RunFolder) -> Flat:
    file = folder.path / "config.yaml"
    if not file.is_file():
        raise UserError(
            f"{folder.path} holds no run to resume: it has no config.yaml. "
            "A sweep resumes by its own command and out=; init= starts from weights alone"
        )
    stored = folder.read_settings()
    try:
        if "study" not in stored:  # the last key of a whole file
            raise KeyError("study")
        flat = Settings.from_flat(standard(stored)).flat
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f"{file} is cut off, or is not a headlab run's ({error!r}). "
            "Restore it, or start a new run from the weights with init="
        ) from None
    # The Hub's data set may have moved on since.
    revision = flat["data.revision"] or folder.read_summary().get("data_revision")
    return flat | {"data.revision": revision}


def with_stored_run(flat: Flat, chosen: set[str]) -> tuple[Flat, ModelConfig | None]:
    """For resume=: the run's own settings, under those that the user chose and that may change."""
    path = Path(flat["resume"])
    path = path.parent if path.name == "last.ckpt" else path
    if flat["out"] not in (None, str(path)):
        raise UserError("a resumed run stays in its folder. Leave out=, or start anew with init=")
    before = stored_settings(RunFolder(path))
    chosen = less_respellings(chosen, flat, before)
    # Among the fixed keys, null only asks for the derived value, which the run has.
    given = {k: flat[k] for k in chosen if flat[k] is not None or k.startswith(MAY_CHANGE)}
    fixed = {key for key in given if not key.startswith(MAY_CHANGE)} - {"train.steps"}
    cure = "Leave that out to resume, or start a new run from these weights with init="
    refuse_changes(f"the run in {path}", before, given, fixed, cure)
    now = {"out": str(path), "resume": str(path), "train.stop_after": flat["train.stop_after"]}
    last = path / "last.ckpt"
    return before | given | now, checkpoint.describe(last)[0] if last.exists() else None


def kept_defaults(folder: RunFolder, chosen: set[str]) -> Flat:
    """For a command that is repeated on its own run."""
    before = stored_settings(folder)
    keys = DATA_DEFAULTS + INIT_DEFAULTS if before["init"] else DATA_DEFAULTS
    return {key: before[key] for key in keys if key not in chosen}


def require_same_settings(folder: RunFolder, settings: Settings) -> None:
    before, now = stored_settings(folder), settings.flat
    keys = fixed_keys(before | now) | {key for key in now if key.startswith("data.")}
    refuse_changes(f"the run in {folder.path}", before, now, keys, "Give a new out=")


def same_corpus(job: Job, tokenizer: Tokenizer, data_hash: str) -> Task:
    """The corpus that the run began with, or an error."""
    data = job.settings.data
    # An earlier release's run, which has no find_splits, may have read its text otherwise.
    readers = [partial(load_task, job.settings)]
    if not (data.find_splits or data.task):
        readers.append(partial(migrate.corpus_as_before, data))
    for read in readers:
        try:
            corpus = read(tokenizer)
            if (now := corpus.summary["data_hash"]) == data_hash:
                return corpus
            cause = f"data_hash was {data_hash} and is {now}"
        except DataError as error:  # such as a character that the run's tokenizer has never seen
            cause = str(error).rstrip(".")
    cure = "Restore its data.* settings" if data.task else "Point data.path at the old text"
    if data.name == "python" and not (data.path or data.hub):
        cure = "data=python is the running Python's own library: use the Python that began it"
    raise UserError(
        f"the data has changed since {job.folder.path} was trained ({cause}). "
        f"{cure}, or start anew with another out="
    )


def last_checkpoint(job: Job) -> tuple[GPT, Task, dict[str, Any]] | None:
    """The model, its corpus and the training state. None if it was stopped before any save."""
    last = job.folder.path / "last.ckpt"
    if not last.exists():
        steps = job.folder.read_summary().get("steps", 0)
        if steps > job.settings.train.save_every or job.status in ("finished", "paused"):
            raise UserError(f"{last} is gone. Restore it, or start anew with init= on best.ckpt")
        rewind_metrics(job.folder, 0, None)
        return None
    contents = checkpoint.read(last)
    model, tokenizer = checkpoint.unpack(contents, last)
    if not (saved := contents.get("training")):
        raise UserError(f"{last} holds weights alone. Start a new run from it with init=")
    before, now = standard(flatten(saved["settings"])), job.settings.flat
    keys = fixed_keys(before | now) - {"train.steps"}
    refuse_changes(str(last), before, now, keys, "Restore config.yaml")
    step, validated = saved["progress"]["step"], saved["progress"].get("val_is_final")
    if job.last_step < step or (job.last_step == step and not validated):
        raise UserError(
            f"{job.folder.path} is already at step {step}: "
            "train.steps and train.stop_after must be above that"
        )
    corpus = same_corpus(job, tokenizer, saved["data_hash"])
    rewind_metrics(job.folder, step, saved.get("metrics"))
    return model, corpus, saved


def rewind_metrics(folder: RunFolder, step: int, last: dict[str, float] | None) -> None:
    """Drop the rows that will be trained again. `last` was saved, and maybe not yet logged."""
    if is_first_rank():
        rows: list[Any] = [r for r in folder.read_metrics() if int(r["step"]) <= step - bool(last)]
        rows += [last] if last else []
        lines = [COLUMNS, *([str(row.get(name, "")) for name in COLUMNS] for row in rows)]
        write_text(folder.path / "metrics.csv", "".join(",".join(line) + "\n" for line in lines))
