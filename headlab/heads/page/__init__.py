"""One HTML file that holds its own data, style and script, and asks the network for nothing."""

import base64
import json
from collections.abc import Sequence
from importlib.resources import files
from string import Template
from typing import Any

import torch

from headlab.data import Tokenizer
from headlab.heads.leaders import worth_showing
from headlab.heads.probes import attention_patterns, residual_stream
from headlab.heads.survey import SCORES
from headlab.model import GPT

LONGEST_PROMPT = 256  # tokens; the page grows with the square


def render(model: GPT, tokenizer: Tokenizer, prompt: Sequence[int], result: dict[str, Any]) -> str:
    config, ids = model.config, torch.tensor([prompt])
    queries, keys = torch.tril_indices(len(prompt), len(prompt))
    weights = attention_patterns(model, ids)[0, :, queries, keys]  # (N, T (T + 1) / 2)
    packed = (weights * 65535).round().numpy().astype("<u2").tobytes()
    data = result | {
        "syntax": worth_showing(result["syntax"]),
        "scores": SCORES,
        "attn": config.kind,
        "groups": [config.group_sizes(layer) for layer in range(config.layers)],
        "prompt": labels(tokenizer, prompt),
        "weights": base64.b64encode(packed).decode(),
        "stream": stream(model, tokenizer, ids),
    }
    assets = files(__name__)
    return Template((assets / "page.html").read_text("utf-8")).substitute(
        style=(assets / "page.css").read_text("utf-8"),
        script=(assets / "page.js").read_text("utf-8"),
        # Without a "<", no text can close the element that holds it.
        data=json.dumps(data, allow_nan=False).replace("<", "\\u003c"),
    )


def labels(tokenizer: Tokenizer, ids: Sequence[int]) -> list[str]:
    """Each token's text. A character that spans tokens is shown at its last, after dots."""
    decoder = tokenizer.stream()
    return [decoder.push(token) or "…" for token in ids]


@torch.no_grad()
def stream(model: GPT, tokenizer: Tokenizer, ids: torch.Tensor) -> list[dict[str, Any]]:
    """For each term and token: its length, the stream's after it, and the next token so far."""
    terms, steps = residual_stream(model, ids)[:, 0], []
    for term, total in zip(terms, terms.cumsum(0), strict=True):
        p, best = model.logits(total)[:, : tokenizer.vocab_size].softmax(-1).max(-1)
        numbers = {"added": term.norm(dim=-1), "length": total.norm(dim=-1), "p": p}
        step = {key: [float(f"{x:.4g}") for x in row.tolist()] for key, row in numbers.items()}
        guesses = [tokenizer.decode([token]) or "(end of text)" for token in best.tolist()]
        steps.append({**step, "next": guesses})
    return steps
