"""A run's last words: its result, a sample, and what to type next."""

import textwrap

import wandb

from headlab import checkpoint
from headlab.model import Generation, Sampling
from headlab.wording import command_line, offline_hint, short_path, size

from .job import Job


def resume_command(job: Job) -> str:
    if job.sweep:
        kept = [word for word in job.command if not word.startswith(("out=", "train.stop_after="))]
        return command_line("train", *kept, f"out={short_path(job.sweep)}")
    return command_line("train", f"resume={short_path(job.folder.path)}")


def out_of_memory(job: Job) -> str:
    rows = -(-job.settings.train.batch_size // (job.hardware.ranks * job.hardware.accumulation))
    smaller = f"train.micro_batch_size={rows // 2}, which gives the same result"
    return (
        f"out of memory with {rows} sequence(s) on a device at once. "
        f"Try {smaller if rows > 1 else 'a shorter model.context (train.micro_batch_size is 1)'}; "
        "or train.activation_checkpointing=true; or trainer.strategy=fsdp on several devices"
    )


def report(job: Job, run: wandb.Run, stopped: bool) -> None:
    summary, folder = job.folder.read_summary(), short_path(job.folder.path)
    if stopped:
        print(f"Saved at step {summary['steps']:,}. To go on:\n  {resume_command(job)}", flush=True)
        return
    elements, context = summary["kv_elements_per_token"], job.settings.model.context
    print(
        f"Validation loss {summary['val_loss']:.4f} ({summary['val_bpb']:.4f} bits per byte)\n"
        f"KV cache: {elements:,} elements a token, "
        f"{size(2 * elements * context)} for {context:,} tokens in 16-bit\n",
        flush=True,
    )
    if job.sweep:
        return
    print(textwrap.indent(short_sample(job), "  | ", lambda line: True), end="\n\n")
    if run.offline:
        print(offline_hint(job.folder.path, "wandb"))
    print(f"Next: {command_line('sample', '--ckpt', folder)}", flush=True)


def short_sample(job: Job) -> str:
    model, tokenizer = checkpoint.load(job.folder.path)
    sampling = Sampling(temperature=0.8, top_k=40, seed=job.settings.seed)
    steps = Generation(model, [[tokenizer.eot_id]], 64, sampling, vocab_size=tokenizer.vocab_size)
    return tokenizer.decode(step[0] for step in steps).strip("\n")
