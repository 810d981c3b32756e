"""Heads that follow dependency arcs, against the best fixed offset (Voita et al. 2019).

A causal model only looks back, so each arc is asked of its later word: does the head's largest
weight, among the earlier words, lie on the other end?
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import accumulate, groupby, islice
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from headlab.data import DataError, Tokenizer
from headlab.errors import UserError
from headlab.model import GPT
from headlab.wording import note

from .conllu import Sentence
from .display import Result
from .probes import Head, attention_patterns
from .windows import spread

BATCH_TOKENS = 512
MARGIN = 0.1  # of accuracy over the fixed offset, for a syntactic role
ENOUGH_ARCS = 50


class Aligned(NamedTuple):
    words: Sentence  # those that fit the context
    ids: list[int]  # after a start token, so that no word sits at position 0
    owners: list[int]  # the word of each token; -1 for the start token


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
        if form not in text[end:]:
            return None
        end = text.index(form, end) + len(form)
        ends.append(end)
    # A token belongs to the word in which, or just before which, it starts.
    starts = accumulate(map(len, pieces[:-1]), initial=0)
    owners = [bisect_right(ends[:-1], start) for start in starts]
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


def score_relations(observed: Iterable[tuple[Aligned, Tensor]], names: list[Head]) -> list[Result]:
    """The best head for each relation, from sentences and their patterns (N, T, T)."""
    found = defaultdict(list)
    for sentence, patterns in observed:
        chosen = chosen_words(patterns, sentence)
        for kind, word, other in arcs(sentence):
            found[kind].append([word, other, *chosen[:, word].tolist()])
    relations: list[Result] = []
    for (relation, looks_at), cases in found.items():
        if len(cases) < 2:
            continue
        later, earlier, chosen = torch.tensor(cases).tensor_split([1, 2], 1)
        hits, distances = (chosen == earlier).double(), later - earlier
        # The best of many heads is flattered by the arcs that chose it. So every other arc
        # chooses the head and the offset, and the rest measure them.
        best, offset = hits[::2].mean(0).argmax(), distances[::2].mode(0).values.item()
        accuracy = hits[1::2, best].mean().item()
        baseline = (distances[1::2] == offset).double().mean().item()
        layer, head = names[best]
        relations.append(
            {
                "relation": relation,
                "looks_at": looks_at,  # the earlier word: "governor" or "dependent"
                "arcs": len(cases) // 2,
                "layer": layer,
                "head": head,
                "accuracy": accuracy,
                "baseline": baseline,
                "offset": offset,  # the baseline's, in words back
                "chance": (1 / later[1::2]).mean().item(),
                "clear": len(cases) // 2 >= ENOUGH_ARCS and accuracy >= baseline + MARGIN,
            }
        )
    return sorted(relations, key=lambda row: -row["arcs"])
