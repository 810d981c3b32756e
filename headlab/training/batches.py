"""The training stream. Batch i depends on the seed and i alone, so any rank can start anywhere."""

from collections.abc import Iterator
from itertools import count

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from headlab.data import Corpus, train_batch

from .job import Job


class Batches(LightningDataModule, IterableDataset[Tensor]):
    def __init__(self, job: Job, corpus: Corpus, first_step: int) -> None:
        super().__init__()
        self.job, self.corpus, self.first_step = job, corpus, first_step

    def __iter__(self) -> Iterator[Tensor]:
        """This rank's micro-batches, (rows, context + 1). Their sizes may differ by one."""
        assert self.trainer
        settings, hardware = self.job.settings, self.job.hardware
        size, pieces = settings.train.batch_size, hardware.ranks * hardware.accumulation
        for step in count(self.first_step):
            for piece in range(self.trainer.global_rank, pieces, hardware.ranks):
                rows = slice(piece * size // pieces, (piece + 1) * size // pieces)
                tokens, context = self.corpus.train, settings.model.context
                yield torch.from_numpy(
                    train_batch(tokens, settings.seed, step, size, context, rows)
                )

    def train_dataloader(self) -> DataLoader[Tensor]:
        # Reading a batch takes microseconds, so workers would only cost time.
        return DataLoader(self, batch_size=None, pin_memory=self.job.hardware.accelerator == "cuda")
