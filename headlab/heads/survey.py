"""Run a model on the inputs that the scores need, and name each head's roles."""

from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from headlab.data import Tokenizer
from headlab.errors import UserError
from headlab.model import GPT

from . import roles, syntax
from .display import Result
from .probes import attention_patterns, head_importance, head_names, heads_per_layer
from .roles import Tally
from .surgery import kv_head_of
from .windows import spread_windows

SAMPLE = Path(__file__).with_name("sample.txt")
SHORTEST = 8  # tokens in a window
WINDOW = 128
REPEATED, REPEAT_ROWS = 50, 8
BATCH_TOKENS = 512
ENOUGH_CASES = 10
POSITIONAL = 0.9
# These are roles once a head's score is at least halfway from chance to 1.
HALFWAY = ("previous_token", "duplicate_token", "induction", "rare_token", "brackets")
NO_ROLE = "no clear role"

SCORES = {
    "previous_token": "Weight on the token just before, in random text.",
    "duplicate_token": "Weight on the earlier copy of the same token, in repeated random text.",
    "induction": "Weight on the token that followed the earlier copy, in repeated random text.",
    "positional": "How often the largest weight lies at the head's favourite offset.",
    "rare_token": "How often the largest weight on an earlier token lies on the rarest.",
    "brackets": "Weight from a closing bracket on the one that opened it.",
    "first_token": "Weight on position 0, where heads rest when they have nothing to do.",
    "entropy": "How widely the weight is spread, in nats. Uniform attention has the most.",
    "importance": "How much the loss depends on the head, relative to the others in its layer.",
}


def survey(
    model: GPT,
    tokenizer: Tokenizer,
    text: list[int],
    sentences: list[syntax.Aligned],
    max_tokens: int,
    seed: int,
) -> Result:
    """Every score of every head, as plain values. docs/heads.md lists the keys."""
    names, context = head_names(model), model.config.context
    length = min(WINDOW, context, len(text) - 1, max_tokens)
    if length < SHORTEST:
        raise UserError(
            f"scoring needs windows of {SHORTEST} tokens or more. Give a longer --text, "
            "a higher --max-tokens, or a model with a longer context"
        )
    windows = spread_windows(text, length, max_tokens // length)

    repeats = attention_patterns(model, repeated_tokens(tokenizer, context, seed))
    tallies = roles.copying(repeats) | score_text(model, tokenizer, windows[:, :-1], text)
    scores = {name: tally.score for name, tally in tallies.items() if tally.cases}
    scores["positional"], offsets = scores["positional"].max(1)
    scores["importance"] = head_importance(model, windows)
    relations = syntax.score_relations(syntax.observe(model, sentences), names)

    heads = []
    for index, (layer, head) in enumerate(names):
        row: Result = {"layer": layer, "head": head}
        row["kv_head"] = kv_head_of(model.config, layer)[head]
        row |= {name: scores[name][index].item() if name in scores else None for name in SCORES}
        row["offset"] = int(offsets[index])
        best_at = [r for r in relations if r["clear"] and (r["layer"], r["head"]) == (layer, head)]
        found = roles_of(row, tallies) + sorted({f"syntax ({r['relation']})" for r in best_at})
        heads.append(row | {"roles": found, "role": ", ".join(found) or NO_ROLE})
    chance = {name: tally.chance if tally.cases else None for name, tally in tallies.items()}
    # Were a layer's H heads equally important, each would have 1 / √H.
    chance["importance"] = sum(size**0.5 for size in heads_per_layer(model)) / len(names)
    cases = {name: tally.cases for name, tally in tallies.items()}
    return {
        "heads": heads,
        "chance": chance,
        "cases": cases | {"importance": len(windows)},
        "tokens": len(windows) * length,
        "sentences": len(sentences),
        "syntax": relations,
    }


def encode_built_in(text: str, tokenizer: Tokenizer) -> list[int]:
    """Without the characters that a character tokenizer never met."""
    if tokenizer.kind == "char":
        alphabet = set(tokenizer.decode(range(tokenizer.vocab_size)))
        text = "".join(character for character in text if character in alphabet)
    return tokenizer.encode(text)


def repeated_tokens(tokenizer: Tokenizer, context: int, seed: int) -> Tensor:
    """Rows of a start token, then n different random tokens twice."""
    # A model has hardly met control characters and stray bytes, most of a byte vocabulary.
    texts = (tokenizer.decode([token]) for token in range(tokenizer.vocab_size))
    pool = [
        i for i, text in enumerate(texts) if text and text.isprintable() and "\ufffd" not in text
    ]
    tokens = torch.tensor(pool or range(tokenizer.vocab_size))
    n = min(REPEATED, (context - 1) // 2, len(tokens))
    generator = torch.Generator().manual_seed(seed % 2**63)
    draws = [torch.randperm(len(tokens), generator=generator)[:n] for _ in range(REPEAT_ROWS)]
    once = tokens[torch.stack(draws)]
    return torch.cat([torch.full((REPEAT_ROWS, 1), tokenizer.eot_id), once, once], 1)


def score_text(
    model: GPT, tokenizer: Tokenizer, windows: Tensor, text: list[int]
) -> dict[str, Tally]:
    counts = torch.tensor(text).bincount()
    totals: dict[str, Tally] = {}
    batches = windows.split(BATCH_TOKENS // windows.size(1))
    for batch in tqdm(batches, "text", leave=False, disable=None):
        patterns = attention_patterns(model, batch)
        pieces = [[tokenizer.decode([token]) for token in row] for row in batch.tolist()]
        tallies = {
            "positional": roles.positional(patterns),
            "rare_token": roles.rare_token(patterns, counts[batch]),
            "brackets": roles.brackets(patterns, pieces),
            "first_token": roles.first_token(patterns),
            "entropy": roles.entropy(patterns),
        }
        totals = {name: totals[name] + new if totals else new for name, new in tallies.items()}
    return totals


def roles_of(head: Result, tallies: dict[str, Tally]) -> list[str]:
    found = [
        name.replace("_", "-")
        for name in HALFWAY
        if tallies[name].cases >= ENOUGH_CASES and head[name] >= (1 + tallies[name].chance) / 2
    ]
    if tallies["positional"].cases >= ENOUGH_CASES and head["positional"] >= POSITIONAL:
        found.append(
            f"positional ({head['offset']} back)" if head["offset"] else "positional (self)"
        )
    return found
