"""A study: its plan, which runs each look needs, and how far it has come."""

import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from tqdm import tqdm

from headlab.errors import UserError
from headlab.tools.study_plan import StudyPlan
from headlab.training.job import Job
from headlab.training.resume import corpus_of
from headlab.wording import short_path

# From the study's folder and a count of seeds: the runs of the groups that are open after it.
OpenRuns = Callable[[Path, int], Collection[Path]]
POLL_SECONDS, QUIET_SECONDS = 1, 60  # with no run finished in that long, the time left is shown


def run_study(
    jobs: Sequence[Job], plan: StudyPlan, run: Callable[[list[Job]], bool], open_runs: OpenRuns
) -> bool:
    """Whether all runs succeeded. A repeat takes the same looks, and skips what is finished."""
    folder = jobs[0].folder.path.parent
    print(opening(jobs, plan), flush=True)
    groups, progress = set(map(group_of, jobs)), Progress()
    for number, seeds in enumerate(plan.looks or [None], 1):
        waiting = [job for job in jobs if group_of(job) in groups and not is_finished(job)]
        now = [job for job in waiting if seeds is None or job.settings.seed < seeds]
        if seeds:
            look = f"Look {number} of {len(plan.looks)}, at {seeds} seeds"
            print(f"\n{look}: {len(now)} runs for {len(groups)} groups", flush=True)
        with progress.shown(now, waiting):
            if now and not run(now):
                return False
        if seeds is None or not all(map(is_finished, now)):  # or train.stop_after paused them
            break
        still_open = open_runs(folder, seeds)
        groups = {group_of(job) for job in jobs if job.folder.path in still_open}
        if not groups:
            break
    print()
    return True


def group_of(job: Job) -> str:
    return repr(replace(job.settings, seed=0, out=None))


def is_finished(job: Job) -> bool:
    return job.folder.read_summary().get("status") == "finished"


def check_text(jobs: Sequence[Job]) -> None:
    """Prepare it once, for all workers. A ladder that read it twice would overfit, and bend."""
    by_length = sorted(jobs, key=tokens_of)
    texts = {repr((j.settings.data, j.settings.tokenizer, j.settings.init)): j for j in by_length}
    for longest in texts.values():
        have, needed = len(corpus_of(longest.settings).train), tokens_of(longest)
        if longest.settings.study == "ladder" and needed > have:
            steps = max(1, min(job.settings.train.steps for job in jobs) * have // needed)
            raise UserError(
                f"the ladder's largest model would train on {needed:,} tokens, and the text has "
                f"{have:,}. Give more text, or smaller sizes, or train.steps={steps} or fewer"
            )


def tokens_of(job: Job) -> int:
    train = job.settings.train
    return train.steps * train.batch_size * job.settings.model.context


def opening(jobs: Sequence[Job], plan: StudyPlan) -> str:
    first, groups = jobs[0], len(set(map(group_of, jobs)))
    assert first.sweep
    runs = f"{len(jobs)} runs, in one look at the seeds given"
    if looks := plan.looks:
        runs = f"{groups * looks[0]} to {len(jobs)} runs. "
        runs += f"It looks after {', '.join(map(str, looks))} seeds, and drops what is settled"
    return (
        f"Study in {short_path(first.sweep)}: {groups} groups, {first.workers} at a time\n"
        f"Plan: {runs}"
    )


class Progress:
    """A line for each finished run. It reads the runs' folders, so it suits any launcher."""

    def __init__(self) -> None:
        self.seconds = self.work = 0.0  # of the earlier looks

    @contextmanager
    def shown(self, now: Sequence[Job], at_most: Sequence[Job]) -> Iterator[None]:
        ended = threading.Event()
        thread = threading.Thread(target=self.watch, args=(now, at_most, ended), daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()

    def watch(self, now: Sequence[Job], at_most: Sequence[Job], ended: threading.Event) -> None:
        began = printed = time.monotonic()
        before, later = sum(map(work_left, now)), sum(map(work_left, at_most))
        running, last = list(now), not now
        while not last:
            last = ended.wait(POLL_SECONDS)
            done = [job for job in running if is_finished(job)]
            running = [job for job in running if job not in done]
            if not (done or last or time.monotonic() > printed + QUIET_SECONDS):
                continue
            printed, left = time.monotonic(), sum(map(work_left, running))
            seconds, work = self.seconds + printed - began, self.work + before - left
            status = f"{len(now) - len(running)} of {len(now)} done"
            if work and left:
                status += f", {tqdm.format_interval(left * seconds / work)} left"
            if work and left and later > before:
                most = (left + later - before) * seconds / work
                status += f" (at most {tqdm.format_interval(most)} in the study)"
            results = [
                f"{j.folder.read_summary()['val_loss']:.4f}  {j.folder.path.name}" for j in done
            ]
            for line in results or [""] * (not last):
                tqdm.write(f"  {line:<48} {status}" if line else f"  {status}")
            sys.stdout.flush()
            if last:
                self.seconds, self.work = seconds, work


def work_left(job: Job) -> float:
    """In a unit that roughly follows time."""
    model, step = job.settings.model, 0
    with suppress(UserError, IndexError):
        step = int(job.folder.read_metrics()[-1]["step"])
    return tokens_of(job) * (1 - step / job.settings.train.steps) * model.layers * model.width
