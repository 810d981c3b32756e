"""The batches. A step's batch depends on the seed and the step alone, so a run resumes anywhere.

Reading one takes microseconds, so a DataLoader's workers would only cost time.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from math import ceil

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from headlab.data import Task, Tokenizer, prepare

from .job import Job
from .settings import Settings


def load_task(settings: Settings, tokenizer: Tokenizer | None = None) -> Task:
    """A synthetic task, or a text in the tokens of `tokenizer`, by default a new one."""
    data, train = settings.data, settings.train
    if data.task:
        from headlab.data.tasks import SyntheticTask

        return SyntheticTask(data, settings.model.context, train.steps, train.batch_size)
    corpus = prepare(data, tokenizer or settings.tokenizer)
    corpus.require(settings.model.context)
    return corpus


@dataclass
class Batches:
    job: Job
    task: Task
    trainer: Trainer


class TrainBatches(Batches):
    def __iter__(self) -> Iterator[tuple[Tensor, Tensor, int]]:
        """This rank's micro-batches: inputs, targets, and how many targets count in the step."""
        settings, hardware = self.job.settings, self.job.hardware
        size, context = settings.train.batch_size, settings.model.context
        pieces = hardware.pieces
        for step in count(self.trainer.global_step):
            batch = self.task.train_batch(settings.seed, step, size, context)
            inputs, targets = map(torch.from_numpy, batch)
            counted = max(1, int((batch[1] >= 0).sum()))
            if hardware.accelerator == "cuda":  # so that the copy to the card does not wait
                inputs, targets = inputs.pin_memory(), targets.pin_memory()
            for piece in range(self.trainer.global_rank, pieces, hardware.ranks):
                rows = slice(piece * len(inputs) // pieces, (piece + 1) * len(inputs) // pieces)
                yield inputs[rows], targets[rows], counted


class ValBatches(Batches):
    def __iter__(self) -> Iterator[tuple[Tensor, Tensor, int]]:
        """Part 0 is rows spread over train.eval_tokens. The last step adds all rows as part 1."""
        train, context = self.job.settings.train, self.job.settings.model.context
        all_rows, ranks = self.task.val_rows(context), self.job.hardware.ranks
        strides = [ceil(all_rows * context / train.eval_tokens)]
        if self.trainer.sanity_checking:  # before the first step, to compare with the last
            strides = [1]
        elif self.trainer.global_step == self.job.last_step and strides != [1]:
            strides.append(1)
        at_once = self.job.rows_at_once
        for part, stride in enumerate(strides):
            # FSDP needs as many calls on each rank, so the last ones get a row past the end.
            each = ceil(all_rows / (stride * ranks))
            rows = [(n * ranks + self.trainer.global_rank) * stride for n in range(each)]
            for first in range(0, each, at_once):
                inputs, targets = self.task.val_batch(context, rows[first : first + at_once])
                yield torch.from_numpy(inputs), torch.from_numpy(targets), part
