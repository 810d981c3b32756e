"""A decoding step whose shapes do not change, so that it can be compiled or replayed."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..cache import KVCache, Span
from ..gpt import GPT

SMALLEST_BUCKET = 256  # slots


def static_logits(model: GPT, cache: KVCache, ids: Tensor, positions: Tensor, slots: int) -> Tensor:
    """Logits (B, V) for ids at positions (B, 1). It reads the first `slots` through a mask."""
    return model.logits(model.features(ids, cache, Span(positions, slots, None)))[:, 0]


class StaticStep:
    """Reads the cache up to the next power of two, so its work follows the filled length.

    On CUDA each of those buckets is a CUDA graph, which costs three steps to record and needs no
    compiler. `compiled` also fuses the operations, once for all buckets. The warm-up writes to the
    cache, so make the step before the prefill.
    """

    def __init__(self, model: GPT, cache: KVCache, compiled: bool) -> None:
        self.model, self.cache = model, cache  # a graph holds only their addresses
        device = model.head_weight.device
        self.ids = torch.zeros(len(cache.lengths), 1, dtype=torch.long, device=device)
        self.positions = torch.zeros_like(self.ids)

        # The bucket comes as a tensor's length, which is how a compiled graph takes a variable.
        def step(ids: Tensor, positions: Tensor, bucket: Tensor) -> Tensor:
            return static_logits(model, cache, ids, positions, bucket.size(0))

        if compiled:  # a code object of its own, or a ninth model would meet the recompile limit
            step.__code__ = step.__code__.replace()
            step = torch.compile(step, fullgraph=model.capturable, dynamic=False)
        sizes = [SMALLEST_BUCKET << n for n in range(cache.capacity.bit_length())]
        sizes = [*(size for size in sizes if size < cache.capacity), cache.capacity]
        self.pool = None
        if device.type == "cuda" and model.capturable:
            self.pool, self.stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)
        self.buckets: dict[int, Callable[[], Tensor]] = {}
        for size in sizes:
            bucket = torch.empty(size, device=device)
            if compiled and len(sizes) > 1:
                torch._dynamo.maybe_mark_dynamic(bucket, 0)
            self.buckets[size] = self.prepare(step, self.ids, self.positions, bucket)

    @torch.inference_mode()
    def prepare(self, step: Callable[..., Tensor], *inputs: Tensor) -> Callable[[], Tensor]:
        if self.pool is None:
            step(*inputs)  # compiles it, off the clock
            return lambda: step(*inputs)
        with torch.cuda.device(self.ids.device):
            graph, stream = torch.cuda.CUDAGraph(), self.stream
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):  # libraries set themselves up here, not in the graph
                step(*inputs)
                step(*inputs)
            torch.cuda.current_stream().wait_stream(stream)
            with torch.cuda.graph(graph, self.pool, stream):
                logits = step(*inputs)

        def replay(_alive: object = inputs) -> Tensor:
            graph.replay()
            return logits.clone()  # the next replay overwrites them

        return replay

    @torch.inference_mode()
    def __call__(self, ids: Tensor) -> Tensor:
        span = self.cache.advance(1, ids.device)
        self.ids.copy_(ids)
        self.positions.copy_(span.positions)
        return next(run for size, run in self.buckets.items() if size >= span.visible)()
