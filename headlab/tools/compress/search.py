"""Try each method at a given size, on windows that none was fitted to, and keep the lowest KL."""

import math
import random
from contextlib import suppress
from statistics import fmean
from string import ascii_lowercase

import torch
from torch import Tensor

from headlab.data import DataError, Tokenizer
from headlab.errors import UserError
from headlab.heads.display import Result
from headlab.model import GPT, UNQUANTISED, cache_bytes_per_token
from headlab.tools.evaluation import Reference
from headlab.tools.retrieval import Facts, make_quizzes
from headlab.tools.speed import time_generation
from headlab.wording import note, size

from .bits import codecs, with_cache_bits
from .compressor import LONG_WINDOW, METHODS, Compressor
from .formats import model_bytes

CURVE = (0.5, 0.75, 1.5)  # multiples of the ratio that was asked for
TIMED_STEPS = 24
GOOD_KL = 0.02  # nats per token
NEEDS = (
    "fewer heads need plain, unpruned MHA or GQA with two KV heads or more, "
    "and a latent needs plain MHA, GQA or MQA"
)


def glossary(draw: random.Random) -> Facts:
    """Made-up words and numbers, in other wording than the facts that the result is judged by."""
    words = ["".join(draw.choices(ascii_lowercase, k=4)) for _ in range(64)]
    meanings = [draw.choice([word, str(draw.randrange(10**5))]) for word in words[32:]]
    return [(f" ({word}) =", f" {meaning}") for word, meaning in zip(words, meanings, strict=False)]


class Search:
    def __init__(
        self, model: GPT, tokenizer: Tokenizer, windows: Tensor, ratio: float, using: list[str]
    ) -> None:
        """`windows` are token ids (N, context + 1). What cannot work is refused here, at once."""
        self.model, self.ratio = with_cache_bits(model, UNQUANTISED), ratio
        self.before = cache_bytes_per_token(self.model.config)
        if not self.before:
            raise UserError("this model caches nothing for each token: there is nothing to shrink")
        if model.config.cache_bits:
            note(f"The cache's format is replaced: --ratio counts from {size(self.before)}.")
        self.context, self.best = windows.size(1) - 1, ""
        spare = torch.arange(len(windows)) % 5 == 1  # one to choose on, for four to calibrate on
        self.choice, self.fit = windows[spare], windows[~spare]
        # Ordinary text seldom copies from far back, so it would not show what the heads need to.
        for window in self.fit[1:] if self.context >= LONG_WINDOW else ():
            with suppress(DataError):  # the tokenizer lacks some character
                (quiz,) = make_quizzes(tokenizer, window.tolist(), self.context, 1, glossary)
                window[:] = torch.tensor(quiz.ids)
        # A latent can hold whatever merged heads hold, so beside one they get less of the time.
        self.compressor = Compressor(self.model, self.fit, thorough="latent" not in using)
        self.methods = [method for method in METHODS if set(method.split("+")) <= set(using)]
        # The fewest bytes per token of each method that applies
        self.limits = {m: n for m, n in self.compressor.smallest().items() if m in self.methods}
        if not self.limits:
            raise UserError(f"--using does not apply to this model: {NEEDS}. Allow bits")
        if (least := min(self.limits.values())) > self.budget(ratio):
            raise UserError(
                f"--ratio {ratio:g} is out of reach by {', '.join(self.limits)}. "
                f"Give --ratio {100 * self.before // least / 100:g} or less"
            )
        if len(windows) < 2 or self.context < 2:
            raise UserError(
                "--ratio needs a window of text to calibrate on and another to choose on, each of "
                "2 tokens or more. Give more --text, or change --context"
            )

    def budget(self, ratio: float) -> int:
        """Bytes per token. In floating point, 33 / 1.1 falls just short of 30."""
        return int(self.before / ratio + 1e-9)

    def choose(self) -> tuple[GPT, Result]:
        """The model with the lowest KL, and the trials. Only the best so far stays in memory."""
        self.references = [Reference(self.model, ids, self.context) for ids in self.choice.tolist()]
        original = self.measure("original", self.model, timed=True)
        note(f"Calibrating on {len(self.fit) * self.context:,} tokens")
        budget, lowest, candidates = self.budget(self.ratio), math.inf, []
        for index, method in enumerate(self.methods, 1):
            if method not in self.limits:
                outcome = f"skipped, since {NEEDS}"
            elif (least := self.limits[method]) > budget:
                outcome = f"skipped, since it reaches {self.before / least:.1f}× at most"
            elif self.model.config.rotary_dim and self.compressor.recent and lowest <= GOOD_KL:
                # With RoPE, merging heads does far more harm, and a latent decodes more slowly.
                outcome = f"skipped, since {self.best} already has a KL under {GOOD_KL}"
            else:
                model = self.compressor.make(method, budget)
                trial = self.measure(method, model, timed=True)
                candidates.append(trial)
                if trial["kl"] < lowest:
                    lowest, self.best, best_model = trial["kl"], method, model
                outcome = f"{trial['ratio']:.1f}× for a KL of {trial['kl']:z.4f} nats"
            note(f"Method {index} of {len(self.methods)}, {method}: {outcome}")
        return best_model, {
            "ratio": self.ratio,
            "method": self.best,
            "calibration_tokens": len(self.fit) * self.context,
            "choice_tokens": len(self.choice) * self.context,
            "original": original,
            "candidates": candidates,
        }

    def curve(self, ratios: list[float]) -> list[Result]:
        """More trials to draw: each method at these ratios, or the best at a few."""
        methods = [m for m in self.limits if m == self.best or (ratios and "heads" not in m)]
        others = set(ratios or [self.ratio * factor for factor in CURVE]) - {self.ratio}
        budgets = [self.budget(ratio) for ratio in sorted(others) if ratio > 1]
        points = [(m, budget) for m in methods for budget in budgets if budget >= self.limits[m]]
        note(f"Measuring {len(points)} more points for the curve")
        return [self.measure(m, self.compressor.make(m, budget)) for m, budget in points]

    def measure(self, method: str, model: GPT, timed: bool = False) -> Result:
        """The speed is that of one row, near the end of a window."""
        scores = [reference.score(model) for reference in self.references]
        nbytes = model_bytes(model.config, self.context)
        steps = min(TIMED_STEPS, self.context // 2)
        prompt = [0] * (self.context - steps)
        timing = time_generation(model, [prompt], steps, prefill=False) if timed else None
        return {
            "method": method,
            "format": describe(model),
            "kv_bytes_per_token": nbytes,
            "ratio": self.before / nbytes,
            **{name: fmean(each[name] for each in scores) for name in scores[0]},
            "decode_tokens_per_second": timing and timing.decode_rate,
            "decoder": timing and timing.decoder,
        }


def describe(model: GPT) -> str:
    """The least and the most over the layers, as in "rank 192 to 256, 3 to 4 bits"."""
    layers = [layer for layer in model.attentions if layer.cost().per_token]
    found = {
        "KV heads {}": [len(layer.groups) for layer in layers if layer.kind == "grouped"],
        "rank {}": [layer.cost().per_token for layer in layers if layer.kind == "lowrank"],
        "{} bits": [codec.bits for codec in codecs(model).values()]
        + [UNQUANTISED for layer in layers if not layer.quantiser],
        "newest {} exact": [layer.recent for layer in layers if layer.recent],
    }
    return ", ".join(
        form.format(" to ".join(map(str, sorted({min(values), max(values)}))))
        for form, values in found.items()
        if values
    )
