"""Plant facts in real text, ask for them at the end of the window, and count the right answers."""

import random
from collections.abc import Callable, Sequence
from itertools import cycle, islice
from statistics import fmean
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from tqdm import tqdm

from headlab.data import Tokenizer
from headlab.errors import UserError
from headlab.model import GPT

from .evaluation import cached_features

FACTS = 200
DEPTHS = ("0-25%", "25-50%", "50-75%", "75-100%")  # of the text before the questions
PLANTED_SHARE = 0.4  # of a window, for the facts and their questions
NAMES = (
    "apple river castle tiger doctor garden window mountain pencil farmer ocean rabbit candle "
    "bridge soldier lemon engine forest mirror eagle island hammer teacher cloud wagon spider "
    "harbor violin desert monkey kitchen planet basket sailor thunder carpet dragon valley bottle "
    "painter rocket orange tower whale jacket village camera wolf"
)
Facts = list[tuple[str, str]]  # questions and answers, for one window


def codes(draw: random.Random) -> Facts:
    names = draw.sample(NAMES.split(), len(NAMES.split()))
    return [(f"\nCode for {name}:", f" {draw.randrange(1000, 10_000)}") for name in names]


class Quiz(NamedTuple):
    """One window of token ids. Its last token is predicted, and never read."""

    ids: list[int]
    answers: list[tuple[str, range]]  # each fact's depth, and where its answer stands in `ids`


def make_quizzes(
    tokenizer: Tokenizer,
    text: Sequence[int],
    context: int,
    facts: int = FACTS,
    invent: Callable[[random.Random], Facts] = codes,
) -> list[Quiz]:
    """Windows with this many facts or a few more. A short `text` is used over again."""
    draw, filler = random.Random(str(text[:64])), cycle(text)
    quizzes: list[Quiz] = []
    while sum(len(quiz.answers) for quiz in quizzes) < facts:
        planted: list[tuple[list[int], range]] = []
        room = context + 1
        for pair in invent(draw):
            question, answer, stop = map(tokenizer.encode, (*pair, "."))
            fact = question + answer + stop
            # A short window holds a single fact, however little text that leaves.
            if room - 2 * len(fact) >= ((1 - PLANTED_SHARE) * context if planted else 0):
                planted.append((fact, range(len(question), len(question + answer))))
                room -= 2 * len(fact)
        if not planted:
            raise UserError(f"a fact and its question do not fit in {context} tokens")
        ids, depths = list[int](), []
        for index, (fact, _) in enumerate(planted):
            # Each fact lies somewhere in a stretch of the text of its own.
            stretch = list(islice(filler, (room + index) // len(planted)))
            share = draw.random()
            cut = int(share * len(stretch))
            ids += stretch[:cut] + fact + stretch[cut:]
            depths.append(DEPTHS[int((index + share) / len(planted) * len(DEPTHS))])
        answers = []
        for index in draw.sample(range(len(planted)), len(planted)):
            fact, at = planted[index]
            answers.append((depths[index], range(len(ids) + at.start, len(ids) + at.stop)))
            ids += fact
        quizzes.append(Quiz(ids, answers))
    return quizzes


class Answer(NamedTuple):
    depth: str
    right: bool  # greedy decoding would give every one of its tokens
    loss: float  # nats for all of its tokens


@torch.no_grad()
def ask(model: GPT, quizzes: list[Quiz]) -> list[Answer]:
    answers = []
    for quiz in tqdm(quizzes, "retrieving", delay=2, leave=False, disable=None):
        ids = torch.tensor(quiz.ids, device=model.head_weight.device)
        (features,) = cached_features(model, ids[None, :-1])
        for depth, at in quiz.answers:
            logits, wanted = model.logits(features[at.start - 1 : at.stop - 1]), ids[at]
            loss = F.cross_entropy(logits, wanted, reduction="sum").item()
            answers.append(Answer(depth, torch.equal(logits.argmax(1), wanted), loss))
    return answers


def summary(answers: list[Answer]) -> dict[str, Any]:
    by_depth = {depth: [a.right for a in answers if a.depth == depth] for depth in DEPTHS}
    return {
        "retrieval": fmean(answer.right for answer in answers),
        "retrieval_by_depth": {depth: fmean(right) for depth, right in by_depth.items() if right},
        "retrieval_loss": fmean(answer.loss for answer in answers),
        "facts": len(answers),
    }
