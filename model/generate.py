"""Choosing tokens, and the decoding loop."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from .cache import KVCache
from .errors import ModelError
from .fast import kernels
from .gpt import GPT

Step = Callable[[Tensor], Tensor]  # ids (B, 1) to logits (B, V); it advances the cache
GRAPH_TOKENS = 32  # on CUDA, a generation this long repays the recording of a graph


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise ModelError(f"temperature must be 0 (greedy) or more, not {self.temperature}")
        if self.top_k < 0:
            raise ModelError(f"top-k must be 0 (off) or more, not {self.top_k}")
        if not 0 < self.top_p <= 1:
            raise ModelError(f"top-p must be above 0 and at most 1 (off), not {self.top_p}")
        if not 0 <= self.seed < 2**63:
            raise ModelError(f"seed must be from 0 to 2**63 - 1, not {self.seed}")

    def probabilities(self, logits: Tensor) -> Tensor:
        """The distribution (B, V) that is drawn from, at a temperature above 0."""
        logits = logits.float()
        # With the top logit at 0, a tiny temperature cannot overflow.
        logits = (logits - logits.amax(-1, keepdim=True)) / max(self.temperature, 1e-30)
        if 0 < self.top_k < logits.size(-1):
            top, kept = logits.topk(self.top_k)
            logits = torch.full_like(logits, -math.inf).scatter(-1, kept, top)
        p = logits.softmax(-1)
        if self.top_p < 1:
            ranked, order = p.sort(descending=True)
            ranked[:, 1:] *= ranked.cumsum(-1)[:, :-1] < self.top_p
            p = p.scatter(-1, order, ranked / ranked.sum(-1, keepdim=True))
        return p

    def choose(self, logits: Tensor, generators: Sequence[torch.Generator]) -> Tensor:
        """A token (B,) for each row of logits (B, V)."""
        if self.temperature == 0:
            return logits.argmax(-1)
        # One draw from the row's own generator, so that its neighbours cannot change its text.
        draws = torch.cat([1 - torch.rand(1, 1, generator=generator) for generator in generators])
        total = self.probabilities(logits).cumsum(-1)
        # The first token whose cumulative probability reaches the draw.
        return (total < kernels.upload(draws, total.device) * total[:, -1:]).sum(-1)


class Generation:
    """Iterate to get each step's new tokens as {row: token}. Call `stop(row)` to end a row.

    When a row's context is full, it keeps its last half and is prefilled again from position 0.
    """

    def __init__(
        self,
        model: GPT,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int,
        sampling: Sampling,
        *,
        vocab_size: int | None = None,  # the tokenizer's, where the model's is padded
        use_cache: bool = True,
        compiled: bool = False,  # decode with a step that torch.compile has fused
        make_step: Callable[[GPT, KVCache], Step | None] | None = None,  # a faster decoder, if any
    ) -> None:
        if max_new_tokens < 0:
            raise ModelError(f"max-new-tokens must be 0 or more, not {max_new_tokens}")
        if not prompts or not all(prompts):
            raise ModelError("every prompt needs at least one token")
        self.model, self.sampling, self.vocab_size = model, sampling, vocab_size
        self.max_new_tokens = max_new_tokens
        self.device = model.head_weight.device
        self.windows = [list(prompt[-model.config.context :]) for prompt in prompts]
        self.active = set(range(len(prompts)))
        capacity = max(map(len, self.windows)) + max_new_tokens
        on_cuda = self.device.type == "cuda"
        capacity += -capacity % kernels.ALIGNMENT if on_cuda else 0
        self.cache = cache = model.new_cache(len(prompts), capacity) if use_cache else None
        replayed = on_cuda and max_new_tokens >= GRAPH_TOKENS and model.capturable
        self.step = make_step(model, cache) if make_step and cache and not compiled else None
        if cache and not self.step and (compiled or replayed):
            from .fast.step import StaticStep

            with kernels.no_cudnn_attention():
                self.step = StaticStep(model, cache, compiled)
        self.prefill_tokens, self.prefill_seconds = 0, 0.0
        self.decode_tokens, self.decode_seconds = 0, 0.0

    def stop(self, row: int) -> None:
        self.active.discard(row)

    def __iter__(self) -> Iterator[dict[int, int]]:
        generators = [torch.Generator().manual_seed(self.sampling.seed) for _ in self.windows]
        for step in range(self.max_new_tokens):
            if not self.active:
                return
            began = time.perf_counter()
            logits = self.next_logits()[:, : self.vocab_size]
            chosen = self.sampling.choose(logits, generators)
            # The one wait for the device. It brings -1 for a row that has overflowed.
            tokens = chosen.where(logits.sum(-1).isfinite(), -1).tolist()
            if any(tokens[row] < 0 for row in self.active):
                raise overflow_error(self.model)
            if step == 0:
                self.prefill_tokens = sum(map(len, self.windows))
                self.prefill_seconds = time.perf_counter() - began
            else:
                self.decode_tokens += len(self.active)
                self.decode_seconds += time.perf_counter() - began
            for row in self.active:
                self.append(row, tokens[row])
            yield {row: tokens[row] for row in sorted(self.active)}

    def append(self, row: int, token: int) -> None:
        window, context = self.windows[row], self.model.config.context
        if len(window) == context:
            del window[: context - context // 2]
        window.append(token)

    @torch.inference_mode()
    @kernels.no_cudnn_attention()
    def next_logits(self) -> Tensor:
        """(B, V). A row whose cache holds all but its newest token decodes; the others prefill."""
        cache, rows = self.cache, range(len(self.windows))
        decoding = {r for r in self.active if cache and 0 < cache.lengths[r] == self.length(r) - 1}
        if cache and decoding:
            cache.keep(decoding)
            ids = self.upload([window[-1:] for window in self.windows])
            logits = self.step(ids) if self.step else self.model(ids, cache)[:, 0]
        else:
            logits = torch.zeros(len(rows), self.model.config.vocab_size, device=self.device)
        # Neighbouring rows of one length are prefilled together.
        waiting = self.active.difference(decoding)
        for length, run in groupby(rows, lambda row: self.length(row) if row in waiting else 0):
            if length:
                first, *others = run
                last = first + 1 + len(others)
                logits[first:last] = self.prefill(self.upload(self.windows[first:last]), first)
        return logits

    def prefill(self, ids: Tensor, first: int) -> Tensor:
        """The last logits of the rows from `first` on. A step may take prompts that suit it."""
        faster = getattr(self.step, "prefill", None)
        logits: Tensor | None = faster(ids, first) if faster else None
        if logits is None:
            part = self.cache.restart(first, first + len(ids)) if self.cache else None
            logits = self.model(ids, part, last_only=True)[:, 0]
            if self.cache and part:
                self.cache.rejoin(first, part)
        return logits

    def length(self, row: int) -> int:
        return len(self.windows[row])

    def upload(self, ids: list[list[int]]) -> Tensor:
        return kernels.upload(torch.tensor(ids), self.device)


def overflow_error(model: GPT) -> ModelError:
    if model.head_weight.dtype == torch.float16:
        return ModelError("this model overflows in fp16. Use --dtype bf16 or fp32")
    return ModelError("the logits are not finite: this model overflows, or is damaged")
