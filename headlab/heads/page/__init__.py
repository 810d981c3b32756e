"""One HTML file that holds its own data, style and script, and asks the network for nothing."""

import html
import json
from pathlib import Path
from string import Template
from typing import Any

import torch

from headlab.data import Tokenizer
from headlab.data.incremental import Stream
from headlab.errors import UserError
from headlab.heads import leaders, probes, survey
from headlab.model import GPT

FILES = Path(__file__).parent
PROMPT = "The cat sat on the mat because it was tired."
LONGEST_PROMPT = 256  # tokens; the page grows with the square
MARKS = str.maketrans(" \n\r\t", "·↵␍⇥")


def encode_prompt(prompt: str | None, tokenizer: Tokenizer, context: int) -> list[int]:
    limit = min(context, LONGEST_PROMPT)
    if prompt is None:
        return survey.encode_built_in(PROMPT, tokenizer)[:limit] or [tokenizer.eot_id]
    ids = tokenizer.encode(prompt)
    if not 1 <= len(ids) <= limit:
        raise UserError(f"--prompt has {len(ids):,} tokens. Give this model's page 1 to {limit}")
    return ids


def render(model: GPT, tokenizer: Tokenizer, prompt: list[int], result: dict[str, Any]) -> str:
    ids, heads = torch.tensor([prompt]), result["heads"]
    weights = (probes.attention_patterns(model, ids)[0] * 10_000).round().int()  # (N, T, T)
    groups = [attention.groups for attention in model.attentions]
    decoder = Stream(tokenizer)  # a character that spans tokens is shown at its last, after dots
    data = {
        "heads": [head | {"name": leaders.name(head)} for head in heads],
        "chance": result["chance"],
        "syntax": list(zip(*leaders.syntax_table(result["syntax"]).values(), strict=True)),
        "meanings": survey.SCORES,
        "groups": groups,
        "tokens": [visible(decoder.push(token) or "…") for token in prompt],
        "weights": [weights[:, query, : query + 1].tolist() for query in range(len(prompt))],
        "stream": stream(model, tokenizer, ids),
    }
    shared = "shared" if sum(map(len, groups)) < len(heads) else ""
    return Template((FILES / "page.html").read_text("utf-8")).substitute(
        model=html.escape(result["model"]),
        text=html.escape(result["text"] or "a built-in sample"),
        layout=html.escape(model.config.layout.short_name),
        layers=len(groups),
        heads=len(heads),
        unclear=sum(not head["roles"] for head in heads),
        tokens=f"{result['tokens']:,}",
        widest=max(map(sum, groups)),
        classes=f"{shared} alike" if len(set(groups)) == 1 else shared,
        style=(FILES / "page.css").read_text("utf-8"),
        script=(FILES / "page.js").read_text("utf-8"),
        # Without a "<", no text can close the element that holds it.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    )


def visible(text: str) -> str:
    return "".join(c if c.isprintable() else "▯" for c in text.translate(MARKS))


@torch.no_grad()
def stream(model: GPT, tokenizer: Tokenizer, ids: torch.Tensor) -> list[Any]:
    """For each layer's attention and MLP: what it adds to each token, and the next token so far."""
    terms, steps = probes.residual_stream(model, ids)[:, 0], []
    for term, total in zip(terms[1:], terms.cumsum(0)[1:], strict=True):
        p, best = model.logits(total)[:, : tokenizer.vocab_size].softmax(-1).max(-1)
        share = term.norm(dim=-1) / total.norm(dim=-1).clamp(min=1e-30)
        guesses = [visible(tokenizer.decode([token])) or "(end of text)" for token in best.tolist()]
        steps.append({"share": share.tolist(), "p": p.tolist(), "next": guesses})
    return list(zip(steps[::2], steps[1::2], strict=True))
