"""One display for a whole study, with the time that is left if every gap stays open."""

import time

from tqdm import tqdm

from headlab.errors import UserError
from headlab.launch.sweep import Sweep
from headlab.training.job import Job
from headlab.wording import show


class Paused(Exception):
    """By train.stop_after."""


class Progress:
    """A bar on a terminal. In a log, or between runs that show their own, a line for each run."""

    done = reserve = 0  # steps; the reserve is for runs that are not chosen yet

    def __init__(self, sweep: Sweep) -> None:
        self.sweep, self.began = sweep, time.monotonic()
        style, hidden = "{percentage:3.0f}% {bar:10} {desc}", sweep.workers == 1 or None
        self.bar = tqdm(desc="Starting", total=1, bar_format=style, leave=False, disable=hidden)

    def train(self, stage: str, jobs: list[Job], later: list[Job]) -> None:
        waiting = [job for job in jobs if job.status != "finished"]
        left = self.reserve + sum(steps(j) for j in waiting + later if j.status != "finished")
        for number, job in enumerate(self.sweep.run(waiting), 1):
            self.done += steps(job)
            left -= steps(job)
            # When the first run ends, the other workers' are about to.
            pace = (time.monotonic() - self.began) / max(self.done, self.sweep.workers * steps(job))
            line = f"{stage}: {number} of {len(waiting)} done"
            line += f", at most about {tqdm.format_interval(left * pace)} left in all"
            if self.bar.disable:
                show(f"  {job.status or 'not started':>11}  {job.folder.path.name:<46} {line}")
            else:
                self.bar.n = self.done / (self.done + left)
                self.bar.set_description_str(line)
        statuses = {job.status for job in jobs}
        if "paused" in statuses and self.sweep.config.train.stop_after:
            raise Paused
        if statuses & {None, "paused"}:
            raise UserError("some runs did not start; see above")


def steps(job: Job) -> int:
    return job.settings.train.steps
