"""One HTML file that holds its own data, style and script, and asks the network for nothing."""

from pathlib import Path
from typing import Any

import jinja2
import torch

from headlab.completion import Row
from headlab.data import Tokenizer
from headlab.errors import UserError
from headlab.heads import leaders, probes, survey
from headlab.model import GPT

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
    ids, heads, chance = torch.tensor([prompt]), result["heads"], result["chance"]
    weights = (probes.attention_patterns(model, ids)[0] * 10_000).round().int()  # (N, T, T)
    groups = [attention.groups for attention in model.attentions]
    text = Row(tokenizer, "", ())  # a character that spans tokens is shown at its last, after dots
    maps = [
        {
            "label": score.replace("_", " "),
            "values": [head[score] for head in heads],
            "full": chance[score] if score == "entropy" else 1,  # is drawn darkest
            "chance": chance[score],
            "meaning": meaning,
        }
        for score, meaning in survey.SCORES.items()
    ]
    data = {  # for the script
        "heads": [head | {"name": leaders.name(head)} for head in heads],
        "maps": maps,
        "tokens": [visible(text.push(token) or "…") for token in prompt],
        "weights": [weights[:, query, : query + 1].tolist() for query in range(len(prompt))],
    }
    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True
    )
    pages.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return pages.get_template("page.html.jinja").render(
        result,
        data=data,
        layout=model.config.layout.short_name,
        groups=groups,
        widest=max(map(sum, groups)),
        shared=sum(map(len, groups)) < len(heads),
        alike=len(set(groups)) == 1,
        syntax=leaders.syntax_table(result["syntax"]),
        stream=stream(model, tokenizer, ids),
    )


def visible(text: str) -> str:
    return "".join(c if c.isprintable() else "▯" for c in text.translate(MARKS))


@torch.no_grad()
def stream(model: GPT, tokenizer: Tokenizer, ids: torch.Tensor) -> list[Any]:
    """For each token, and each attention and MLP: what it adds, and the next token so far."""
    terms, steps = probes.residual_stream(model, ids)[:, 0], []
    for term, total in zip(terms[1:], terms.cumsum(0)[1:], strict=True):
        p, best = model.logits(total)[:, : tokenizer.vocab_size].softmax(-1).max(-1)
        share = term.norm(dim=-1) / total.norm(dim=-1).clamp(min=1e-30)
        guesses = [visible(tokenizer.decode([token])) or "(end of text)" for token in best.tolist()]
        steps.append(zip(share.tolist(), p.tolist(), guesses, strict=True))
    return list(zip(*steps, strict=True))
