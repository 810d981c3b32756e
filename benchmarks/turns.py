"""Ways to run the sides of a comparison, each in a process of its own."""

import json
import subprocess
import sys
import time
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
