"""The batches. Training's batch i depends on the seed and i alone, so any rank starts anywhere."""

from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader, IterableDataset

from headlab.data import Corpus

from .job import Job


class Stream(IterableDataset[Any]):
    def __init__(self, batches: Callable[[], Iterator[Any]]) -> None:
        self.batches = batches

    def __iter__(self) -> Iterator[Any]:
        return self.batches()


class Batches(LightningDataModule):
    def __init__(self, job: Job, corpus: Corpus) -> None:
        super().__init__()
        self.job, self.corpus = job, corpus
        self.size, self.context = job.settings.train.batch_size, job.settings.model.context
        self.pieces = job.hardware.ranks * job.hardware.accumulation  # micro-batches in a step

    def train_dataloader(self) -> DataLoader[Any]:
        return self.loader(self.training)

    def val_dataloader(self) -> DataLoader[Any]:
        return self.loader(self.validation)

    def loader(self, batches: Callable[[], Iterator[Any]]) -> DataLoader[Any]:
        # Reading a batch takes microseconds, so workers would only cost time.
        pinned = self.job.hardware.accelerator == "cuda"
        return DataLoader(Stream(batches), batch_size=None, pin_memory=pinned)

    def training(self) -> Iterator[Any]:
        """This rank's micro-batches, (inputs, targets). Their sizes may differ by one."""
        assert self.trainer
        seed, size = self.job.settings.seed, self.size
        for step in count(self.trainer.global_step):
            for piece in range(self.trainer.global_rank, self.pieces, self.trainer.world_size):
                rows = slice(piece * size // self.pieces, (piece + 1) * size // self.pieces)
                yield self.corpus.train_batch(seed, step, size, self.context, rows)

    def validation(self) -> Iterator[Any]:
        """(windows, 0) spread over train.eval_tokens. The last step adds (windows, 1) over all."""
        assert self.trainer
        tokens, ranks = self.corpus.val, self.trainer.world_size
        stride = -(-(len(tokens) - 1) // self.job.settings.train.eval_tokens)
        is_last = self.trainer.global_step == self.job.last_step
        for part, every in enumerate([stride, 1] if is_last and stride > 1 else [stride]):
            windows = len(range(0, len(tokens) - 1, self.context * every))
            # FSDP needs as many calls on each rank, so the last ones get a window past the end.
            mine = range(self.trainer.global_rank, windows + -windows % ranks, ranks)
            for first in range(0, len(mine), rows := self.size // self.pieces):
                chosen = [index * every for index in mine[first : first + rows]]
                yield self.corpus.val_batch(self.context, chosen), part
