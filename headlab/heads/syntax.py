"""Heads that follow dependency arcs, against the best fixed offset (Voita et al. 2019).

A causal model only looks back, so each arc is asked of its later word: does the head's largest
weight, among the earlier words, lie on the other end?
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from headlab.data import DataError, Tokenizer
from headlab.errors import UserError
from headlab.model import GPT
from headlab.wording import note

from .conllu import Sentence
from .probes import Head, attention_patterns
from .windows import spread

BATCH_TOKENS = 512
MARGIN = 0.1  # of accuracy over the fixed offset, for a syntactic role
ENOUGH_ARCS = 50


@dataclass(frozen=True)
class Aligned:
    words: Sentence  # those that fit the context
    ids: list[int]  # after a start token, so that no word sits at position 0
    owners: list[int]  # the word of each token; -1 for the start token


@dataclass(frozen=True)
class Relation:
    relation: str
    looks_at: str  # the earlier word: "governor" or "dependent"
    arcs: int  # behind the figures below; as many others chose the head and the offset
    layer: int
    head: int
    accuracy: float
    baseline: float
    offset: int  # the baseline's, in words back
    chance: float
    clear: bool


def choose_sentences(
    treebank: list[Sentence], most: int, tokenizer: Tokenizer, context: int
) -> list[Aligned]:
    chosen = [align(treebank[index], tokenizer, context) for index in spread(len(treebank), most)]
    usable = [sentence for sentence in chosen if sentence and sentence.words]
    if chosen and not usable:
        raise UserError("this model's tokenizer can spell no sentence of --conllu. Give another")
    if lost := len(chosen) - len(usable):
        note(f"The tokenizer cannot spell {lost:,} of the {len(chosen):,} sentences chosen.")
    return usable


def align(words: Sentence, tokenizer: Tokenizer, context: int) -> Aligned | None:
    """Tokenize the sentence as it is written. None if the tokenizer cannot spell it."""
    try:
        ids = tokenizer.encode("".join(word.space_before + word.form for word in words))
    except DataError:
        return None
    pieces = [tokenizer.decode_bytes([token]) for token in ids]
    text, ends, end = b"".join(pieces), [], 0
    for word in words:
        form = word.form.encode()
        start = text.find(form, end)
        if start < 0:
            return None
        end = start + len(form)
        ends.append(end)
    owners, start = [], 0
    for piece in pieces:  # a token belongs to the word in which, or just before which, it starts
        owners.append(min(bisect_right(ends, start), len(words) - 1))
        start += len(piece)
    whole = owners[context - 1] if len(ids) >= context else len(words)
    kept = sum(owner < whole for owner in owners)
    return Aligned(words[:whole], [tokenizer.eot_id, *ids[:kept]], [-1, *owners[:kept]])


def observe(model: GPT, sentences: Iterable[Aligned]) -> Iterator[tuple[Aligned, Tensor]]:
    """Each sentence with its patterns. Those of one length run together, so none is padded."""
    ordered = sorted(sentences, key=lambda sentence: len(sentence.ids))
    progress = tqdm(ordered, "syntax", leave=False, disable=None)
    for length, run in groupby(progress, lambda sentence: len(sentence.ids)):
        while batch := list(islice(run, max(1, BATCH_TOKENS // length))):
            patterns = attention_patterns(model, torch.tensor([each.ids for each in batch]))
            yield from zip(batch, patterns, strict=True)


def arcs(sentence: Aligned) -> Iterator[tuple[tuple[str, str], int, int]]:
    """Each arc's kind, later word and earlier word."""
    present = set(sentence.owners)  # a word that shares its only token with the last has none
    for index, word in enumerate(sentence.words):
        if word.governor is not None and {index, word.governor} <= present:
            earlier, later = sorted([index, word.governor])
            if later > 1:  # the second word has only one to choose from
                looks_at = "dependent" if earlier == index else "governor"
                yield (word.relation, looks_at), later, earlier


def chosen_words(patterns: Tensor, sentence: Aligned) -> Tensor:
    """(N, words): the earlier word on which each word's last token puts most of its weight."""
    count, owners = len(sentence.words), torch.tensor(sentence.owners)
    last_tokens = torch.searchsorted(owners, torch.arange(count), right=True) - 1
    weights = patterns[:, last_tokens, 1:] @ F.one_hot(owners[1:], count).float()
    return weights.masked_fill(torch.ones(count, count, dtype=torch.bool).triu(), -1).argmax(-1)


def score_relations(
    observed: Iterable[tuple[Aligned, Tensor]], names: Sequence[Head]
) -> list[Relation]:
    """The best head for each relation, from sentences and their patterns (N, T, T)."""
    found: dict[tuple[str, str], list[tuple[Tensor, int, int]]] = defaultdict(list)
    for sentence, patterns in observed:
        chosen = chosen_words(patterns, sentence)
        for kind, later, earlier in arcs(sentence):
            found[kind].append((chosen[:, later] == earlier, later - earlier, later))
    relations = []
    for kind, cases in found.items():
        if len(cases) < 2:
            continue
        hit_rows, distance_list, choices = zip(*cases, strict=True)
        hits, distances = torch.stack(hit_rows).double(), torch.tensor(distance_list)
        # The best of many heads is flattered by the arcs that chose it. So every other arc
        # chooses the head and the offset, and the rest measure them.
        best, offset = int(hits[::2].mean(0).argmax()), int(distances[::2].mode().values)
        accuracy = hits[1::2, best].mean().item()
        baseline = (distances[1::2] == offset).double().mean().item()
        chance = (1 / torch.tensor(choices[1::2])).mean().item()
        count = len(cases) // 2
        clear = count >= ENOUGH_ARCS and accuracy >= baseline + MARGIN
        relations.append(
            Relation(*kind, count, *names[best], accuracy, baseline, offset, chance, clear)
        )
    return sorted(relations, key=lambda relation: -relation.arcs)
