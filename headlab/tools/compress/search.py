"""Try each method at a given size, on windows that none was fitted to, and keep the best."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from headlab.errors import UserError
from headlab.model import GPT, ModelConfig, cache_bytes_per_token, layer_costs
from headlab.tools.evaluation import mean_loss
from headlab.tools.speed import time_generation

from .compressor import Compressor, smallest
from .statistics import NOT_FINITE

SPARE = 0.25  # windows to choose on, for each one to calibrate on
CURVE = (0.5, 0.75, 1.5)  # multiples of the ratio that was asked for
TIMED_STEPS = 24
ORIGINAL = "original"


@dataclass
class Trial:
    method: str
    format: str
    kv_bytes_per_token: int
    ratio: float
    loss: float
    decode_tokens_per_second: float | None = None
    decoder: str | None = None


def reachable(config: ModelConfig, ratio: float, using: Collection[str]) -> dict[str, int]:
    """The fewest bytes per token of each method that applies. It refuses what none can reach."""
    if not (before := cache_bytes_per_token(config)):
        raise UserError("this model caches nothing for each token, so there is nothing to shrink")
    limits = smallest(config, using)
    if not limits:
        raise UserError(
            f"--using {','.join(using)} does not apply to this model. Fewer heads need plain MHA "
            "or GQA with two KV heads or more, and a latent needs plain MHA, GQA or MQA. Allow bits"
        )
    if (least := min(limits.values())) > before / ratio:
        raise UserError(
            f"--ratio {ratio:g} is out of reach: by {', '.join(limits)}, this cache of {before:,} "
            f"bytes per token cannot go below {least:,}. "
            f"Give --ratio {math.floor(100 * before / least) / 100:g} or less"
        )
    return limits


def describe(config: ModelConfig) -> str:
    """As in "rank 192 to 256, 3 to 4 bits"."""

    def spread(values: Sequence[int]) -> str:
        return " to ".join(map(str, sorted({min(values), max(values)})))

    specs = [config.spec(layer) for layer in range(config.layers)]
    ranks = [spec.options["rank"] for spec in specs if "rank" in spec.options]
    heads = [len(config.group_sizes(n)) for n, spec in enumerate(specs) if spec.kind == "grouped"]
    chosen = [cost.bits or 16 for cost in layer_costs(config) if cost.per_token]
    bits = [each for both in chosen for each in (both if isinstance(both, tuple) else (both,))]
    parts = [f"{spread(heads)} KV head{'s' * (max(heads) > 1)}"] if heads else []
    if ranks:
        parts.append(
            f"rank {spread(ranks)}" + f" in {len(ranks)} of {len(specs)} layers" * bool(heads)
        )
    return ", ".join([*parts, f"{spread(bits)} bits"])


class Search:
    def __init__(
        self, model: GPT, windows: Tensor, limits: dict[str, int], note: Callable[[str], None]
    ) -> None:
        """`windows` are token ids (N, context + 1), and `limits` is what `reachable` gave."""
        if len(windows) < 2 or windows.size(1) < 3:
            raise UserError(
                "--ratio needs a window of text to calibrate on and another to choose on, each of "
                "2 tokens or more. Give more --text, or change --context"
            )
        count = math.ceil(len(windows) * SPARE / (1 + SPARE))
        spare = torch.zeros(len(windows), dtype=torch.bool)
        spare[(2 * torch.arange(count) + 1) * len(windows) // (2 * count)] = True
        self.fit, self.choice, self.context = windows[~spare], windows[spare], windows.size(1) - 1
        self.model, self.limits, self.note = model, limits, note
        self.before = cache_bytes_per_token(model.config)
        # A latent can hold whatever merged heads hold, so beside one they get less of the time.
        self.compressor = Compressor(model, self.fit, thorough="latent" not in limits)
        self.candidates: list[Trial] = []
        self.curve: list[Trial] = []

    def choose(self, ratio: float) -> tuple[Trial, GPT]:
        original = self.measure(ORIGINAL, self.model, timed=True)
        self.candidates.append(original)
        self.note(f"Calibrating on {len(self.fit) * self.context:,} tokens")
        methods = [method for method in self.limits if self.reaches(method, ratio)]
        best, seen = None, set()
        for index, method in enumerate(methods, 1):
            model = self.compressor.make(method, int(self.before / ratio))
            if model.config in seen:  # a mix that came out as one of its parts
                continue
            seen.add(model.config)
            self.candidates.append(trial := self.measure(method, model, timed=True))
            self.report(f"Method {index} of {len(methods)}", trial)
            if best is None or trial.loss < best[0].loss:
                best = trial, model
        assert best
        return best

    def trace(self, best: Trial, ratio: float, others: Sequence[float] | None) -> None:
        """More sizes for the curve: those given for each method, or a few for the best one."""
        methods = [m for m in self.limits if "heads" not in m or m == best.method]
        sizes = sorted(set(others or [ratio * factor for factor in CURVE]) - {ratio})
        points = [(m, size) for m in (methods if others else [best.method]) for size in sizes]
        points = [point for point in points if self.reaches(*point)]
        for index, (method, size) in enumerate(points, 1):
            model = self.compressor.make(method, int(self.before / size))
            self.curve.append(trial := self.measure(method, model, timed=False))
            self.report(f"Curve point {index} of {len(points)}", trial)

    def reaches(self, method: str, ratio: float) -> bool:
        return ratio > 1 and self.limits[method] <= self.before / ratio

    def measure(self, method: str, model: GPT, timed: bool) -> Trial:
        loss = fmean(mean_loss(model, window, self.context) for window in self.choice.numpy())
        if not math.isfinite(loss):
            raise UserError(NOT_FINITE)
        nbytes = cache_bytes_per_token(model.config)
        trial = Trial(method, describe(model.config), nbytes, self.before / nbytes, loss)
        if timed:  # one row, near the end of a window
            steps = min(TIMED_STEPS, self.context // 2)
            timing = time_generation(model, [[0] * (self.context - steps)], steps, prefill=False)
            trial.decode_tokens_per_second, trial.decoder = timing.decode_rate, timing.decoder
        return trial

    def report(self, step: str, trial: Trial) -> None:
        added = trial.loss - self.candidates[0].loss
        self.note(f"{step}: {trial.method}, {trial.ratio:.1f}× for {added:+.4f} nats")

    def summary(self, best: Trial) -> dict[str, Any]:
        return {
            "method": best.method,
            "calibration_tokens": len(self.fit) * self.context,
            "choice_tokens": len(self.choice) * self.context,
            "kv_bytes_per_token_before": self.before,
            "kv_bytes_per_token_after": best.kv_bytes_per_token,
            "candidates": [asdict(trial) for trial in self.candidates[1:]],
            "original": asdict(self.candidates[0]),
            "curve": [asdict(trial) for trial in self.curve],
        }
