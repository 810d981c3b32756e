"""Ways to run the sides of a comparison, each in a process of its own."""

import json
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from subprocess import PIPE, Popen

from .workloads import Figures

ROOT = Path(__file__).parent.parent


def run(*command: object, cwd: Path = ROOT) -> tuple[str, float]:
    """(standard output, seconds for the whole process)"""
    began = time.perf_counter()
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{command} failed:\n{result.stderr}")
    return result.stdout, time.perf_counter() - began


def workload(name: str, *arguments: object) -> Figures:
    output, seconds = run(sys.executable, "-m", "benchmarks.workloads", name, *arguments)
    return dict(json.loads(output.splitlines()[-1]), process=seconds)


def pass_by_pass(*sides: str, passes: int = 20) -> list[Figures]:
    """Each side's medians for the `step` workload."""
    command = [sys.executable, "-m", "benchmarks.workloads", "step"]
    processes = [Popen([*command, side], cwd=ROOT, stdin=PIPE, stdout=PIPE) for side in sides]

    def one_pass(process: Popen[bytes]) -> Figures:
        assert process.stdin and process.stdout
        process.stdin.write(b"\n")
        process.stdin.flush()
        return dict(json.loads(process.stdout.readline() or sys.exit(f"{process.args!r} failed")))

    turns = [[one_pass(process) for process in processes] for _ in range(passes + 1)]
    timed = zip(*turns[1:], strict=True)  # the first turn overlaps the other side's warm-up
    return [
        {key: median(figures[key] for figures in side) for key in side[0]}
        | json.loads(process.communicate()[0])
        for process, side in zip(processes, timed, strict=True)
    ]


def in_slices(*commands: list[object], seconds: float = 0.5) -> list[str]:
    """Each command's output, when they take equal turns at having the machine.

    A command that has ended keeps its turn, so with two, all that they time takes twice as long.
    """
    with ExitStack() as stack:
        outputs = [stack.enter_context(tempfile.TemporaryFile("w+")) for _ in commands]
        processes = []
        for command, output in zip(commands, outputs, strict=True):
            process = Popen(list(map(str, command)), cwd=ROOT, stdout=output, stderr=output)
            stack.callback(process.kill)  # a stopped process would not notice Ctrl-C
            process.send_signal(signal.SIGSTOP)
            processes.append(process)
        while any(process.poll() is None for process in processes):
            for process in processes:
                process.send_signal(signal.SIGCONT)
                time.sleep(seconds)
                process.send_signal(signal.SIGSTOP)
        texts = []
        for process, output in zip(processes, outputs, strict=True):
            output.seek(0)
            texts.append(output.read())
            if process.returncode:
                sys.exit(f"{process.args!r} failed:\n{texts[-1]}")
        return texts
