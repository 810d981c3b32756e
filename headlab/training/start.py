"""Where a run starts: fresh weights, given weights, or its own last checkpoint."""

from dataclasses import asdict, replace
from typing import Any

from headlab import checkpoint
from headlab.data import Corpus, prepare
from headlab.errors import UserError
from headlab.model import GPT

from .job import MAY_CHANGE, Job, refuse_changes
from .settings import flatten
from .shape import model_config


def starting_point(job: Job, going_on: bool) -> tuple[GPT, Corpus, dict[str, Any]]:
    """The model, the tokens, and what a resumed run had saved."""
    settings, last = job.settings, job.folder.path / "last.ckpt"
    saved: dict[str, Any] = {}
    if going_on and not last.exists():
        before = job.folder.read_summary()
        was_saved = before.get("steps", 0) > settings.train.save_every
        if was_saved or before.get("status") in ("finished", "paused"):
            raise UserError(
                f"{last} is gone. Restore it, or start a new run with init= on best.ckpt"
            )
        print("This run was stopped before its first save, so it starts again.")
    if going_on and last.exists():
        contents = checkpoint.read(last)
        model, tokenizer = checkpoint.unpack(contents, last)
        saved = contents.get("training") or {}
        if not saved:
            raise UserError(f"{last} holds weights alone. Start a new run from it with init=")
        now = flatten(asdict(settings))
        fixed = [key for key in now if not key.startswith((*MAY_CHANGE, "train.steps"))]
        refuse_changes(str(last), flatten(saved["settings"]), now, fixed, "Restore config.yaml")
        corpus = prepare(settings.data, tokenizer)
        if corpus.data_hash != saved["data_hash"]:
            raise UserError(
                f"the data has changed since {last} was saved: data_hash was {saved['data_hash']} "
                f"and is {corpus.data_hash}. Point data.path at the old text, or use init="
            )
    elif settings.init:
        model, tokenizer = checkpoint.load(settings.init)
        context = max(model.config.context, settings.model.context)
        config = replace(model.config, dropout=settings.model.dropout, context=context)
        model = GPT.from_weights(config, model.state_dict())
        corpus = prepare(settings.data, tokenizer)
    else:
        corpus = prepare(settings.data, settings.tokenizer)
        model = GPT(model_config(settings, corpus.tokenizer.vocab_size), settings.seed)
    corpus.require(settings.model.context)
    return model, corpus, saved
