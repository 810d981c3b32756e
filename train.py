"""Train a model, a sweep or a study. conf/config.yaml lists the settings.

python train.py attn=gqa heads=8
python train.py -m attn=mha,gqa,mqa heads=8
python train.py study=kv
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from headlab.launch.main import launch, quick_imports

if TYPE_CHECKING:
    from headlab.training.job import Job


def train(job: "Job", callbacks: Sequence[Any] = (), loggers: Sequence[Any] = ()) -> dict[str, Any]:
    """One run, from Hydra's checked settings to its summary. Every rank goes through this."""
    from headlab.data import prepare
    from headlab.model import GPT
    from headlab.training.shape import model_config
    from headlab.training.start import find_start

    settings, hardware = job.settings, job.hardware
    start = find_start(job)  # the run's own last.ckpt, the model that init= names, or nothing
    corpus = prepare(settings.data, start.tokenizer or settings.tokenizer)
    start.check(corpus)
    model = start.model or GPT(model_config(settings, corpus.tokenizer.vocab_size), settings.seed)

    with quick_imports():  # Lightning takes seconds, so a mistake in the data is told first
        from lightning.pytorch import Trainer

        from headlab.training.batches import Batches
        from headlab.training.callbacks import Checkpoints, StopOnSignal, Throughput
        from headlab.training.loggers import LogMetrics, ProgressLine
        from headlab.training.module import LanguageModel
        from headlab.training.record import RunRecord
        from headlab.training.tracking import SampleTable
        from headlab.training.trainer import resume_at, trainer_options

    module = LanguageModel(job, model, corpus, start.saved)  # the training and validation steps
    stop, throughput = StopOnSignal(), Throughput(start.saved)
    checkpoints = Checkpoints(job, corpus, throughput, start.saved)
    record = RunRecord(job, start, module, stop, checkpoints, loggers)
    trainer = Trainer(
        accelerator=hardware.accelerator,
        devices=hardware.devices,
        num_nodes=hardware.nodes,
        precision=hardware.precision,  # type: ignore[arg-type]
        max_steps=job.last_step,
        accumulate_grad_batches=hardware.accumulation,
        # In this order after each step, so that saving comes before logging and printing.
        callbacks=[
            *(stop, throughput, checkpoints),
            *(LogMetrics(), SampleTable(corpus, record.wandb), ProgressLine()),
            *callbacks,
        ],
        logger=record.loggers,  # those given, metrics.csv and W&B
        **trainer_options(job, model, callbacks),  # DDP or FSDP, and what Lightning leaves to us
    )
    resume_at(trainer, start.step)
    with record:  # holds the run's folder, and writes summary.json however the run ends
        trainer.fit(module, datamodule=Batches(job, corpus))
    record.report()
    return record.summary


if __name__ == "__main__":
    from headlab.commands import compare

    launch(train, compare.open_runs, after_study=compare.main)
