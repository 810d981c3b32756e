"""Train a model, a sweep or a study. conf/config.yaml lists the settings.

python train.py attn=gqa heads=8
python train.py -m attn=mha,gqa,mqa heads=8
python train.py study=kv
"""

from collections.abc import Sequence
from typing import Any

from headlab.launch.startup import answer_help, quick_imports

if __name__ == "__main__":
    answer_help()  # --help and --cfg do not wait for the imports below

with quick_imports():  # headlab.data and headlab.model are data/ and model/, beside this file
    from lightning.pytorch import Trainer

    from headlab.launch.main import launch
    from headlab.model import GPT, check_model
    from headlab.training.batches import TrainBatches, ValBatches, load_task
    from headlab.training.callbacks import Checkpoints, StopOnSignal, Throughput
    from headlab.training.job import Job
    from headlab.training.loggers import LogMetrics, ProgressLine
    from headlab.training.module import LanguageModel
    from headlab.training.record import RunRecord
    from headlab.training.start import find_start
    from headlab.training.tracking import SampleTable, WandbRun
    from headlab.training.trainer import resume_at, trainer_options


def train(job: Job, callbacks: Sequence[Any] = (), loggers: Sequence[Any] = ()) -> dict[str, Any]:
    """One run, from its checked settings to its summary. Every device's process runs this."""
    settings, hardware = job.settings, job.hardware
    # It refuses a model that sees the future or ignores its cache, and finds weights left unused.
    unused = check_model(job.config)

    start = find_start(job)  # the run's own last.ckpt, the model that init= names, or nothing
    task = start.task or load_task(settings)  # a text as tokens, or a synthetic task
    vocab_size = task.tokenizer.vocab_size
    model = start.model or GPT(settings.model_config(vocab_size, unused), settings.seed)

    # Read this class next: it has the training step, and the optimizer step.
    module = LanguageModel(job, model, task, start.saved)
    wandb_id = (start.saved or job.folder.read_summary()).get("wandb_id")  # of a resumed run
    wandb = WandbRun(settings.wandb, job.folder.path, wandb_id)
    stop = StopOnSignal()
    record = RunRecord(module, unused, wandb, stop)  # summary.json
    trainer = Trainer(
        accelerator=hardware.accelerator,
        devices=hardware.devices,
        num_nodes=hardware.nodes,
        precision=hardware.precision,  # type: ignore[arg-type]
        max_steps=job.last_step,
        accumulate_grad_batches=hardware.accumulation,
        callbacks=[  # in this order, so that a step is saved before it is logged
            stop,
            Throughput(),
            Checkpoints(wandb),
            LogMetrics(),
            SampleTable(task, wandb),
            ProgressLine(),
            *callbacks,
            record,
        ],
        logger=[*loggers, wandb],
        **trainer_options(module, unused, callbacks),  # DDP or FSDP, and when to validate
    )
    resume_at(trainer, module.progress.step)
    trainer.fit(module, TrainBatches(job, task, trainer), ValBatches(job, task, trainer))
    stop.exit_if_signalled()
    return record.summary


if __name__ == "__main__":
    launch(train)  # reads the command line, and calls `train` for each run that it stands for
