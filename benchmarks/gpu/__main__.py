"""Check and time headlab on one GPU, with no network. Writes gpu-check.json and gpu-check.md."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from headlab.commands.common import positive_int
from headlab.errors import UserError, terminal
from headlab.files import write_text
from headlab.tools.tables import format_table

ROOT = Path(__file__).parents[2]
TITLES = {
    "machine": "The machine",
    "tests": "The GPU tests",
    "kinds": "Each layout, trained on the built-in corpus",
    "study": "A study with several runs at a time on one card",
    "kernels": "The attention kernel that each layout got",
    "training": "Training GPT-2's shape",
    "decoding": "Decoding one row",
    "kv_heads": "MQA against MHA, decoding at a long context",
}
# Sections that run together, and their share of the time. What a stage leaves over is passed on.
# A section that is timed has the card to itself.
STAGES = [(["machine"], 8), (["tests", "kinds", "study", "kernels"], 31), (["training"], 31)]
STAGES += [(["decoding"], 20), (["kv_heads"], 10)]
# These compile, and their sizes and time limits are for a card with bf16 and flash attention.
TIMED = ["training", "decoding", "kv_heads"]
OFFLINE = {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
REHEARSAL = (
    "This is a rehearsal on a CPU, at a tiny size and with the sections running at once. "
    "Its figures are no GPU's, and say nothing about speed."
)
Result = dict[str, Any]


class Section:
    """A process, and those that it starts. It writes each figure to a file as soon as it has it."""

    def __init__(self, name: str, device: str, scratch: Path, warm_up: bool = False) -> None:
        self.name, self.began = name, time.monotonic()
        self.folder = Path(tempfile.mkdtemp(dir=scratch))
        (self.folder / "figures.jsonl").touch()
        with (self.folder / "log").open("wb") as log:
            self.process = subprocess.Popen(
                [*self.program(), name, device, self.folder, *["warm-up"] * warm_up],
                cwd=ROOT,
                env=os.environ | OFFLINE,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    @staticmethod
    def program() -> list[str]:
        return [sys.executable, "-u", "-m", "benchmarks.gpu.section"]

    def __enter__(self) -> "Section":
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(ProcessLookupError, PermissionError):  # all of them have ended
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def result(self) -> Result:
        code = self.process.poll()
        lines = (self.folder / "figures.jsonl").read_text().split("\n")[:-1]
        figures = [json.loads(line) for line in lines]
        status = "out of time" if code is None else "failed" if code else "passed"
        if status == "passed" and all(figure["source"] == "not measured" for figure in figures):
            status = "skipped"
        log = (self.folder / "log").read_text(errors="replace").splitlines()[-60:]
        seconds = round(time.monotonic() - self.began)
        return {"status": status, "seconds": seconds, "figures": figures, "log": log * (code != 0)}


def probe() -> str:
    """What the card lacks, in words. Another process asks, so this one leaves no context there."""
    asked = subprocess.run([*Section.program(), "probe"], cwd=ROOT, stdout=subprocess.PIPE)
    if asked.returncode:
        raise UserError("there is no CUDA GPU here that PyTorch can use. --device cpu rehearses")
    return asked.stdout.decode().strip()


def run_stage(
    names: list[str], warm_ups: list[str], device: str, deadline: float
) -> Iterator[tuple[str, Result]]:
    """Each section's result, as it ends. Warm-ups only fill the compiler's cache for later."""
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gpu-check-")))
        sections = [stack.enter_context(Section(name, device, scratch)) for name in names]
        running = sections + [
            stack.enter_context(Section(name, device, scratch, warm_up=True)) for name in warm_ups
        ]
        while running:
            time.sleep(0.1)
            for section in list(running):
                if section.process.poll() is not None or time.monotonic() > deadline:
                    running.remove(section)
                    if section in sections:
                        yield section.name, section.result()


def markdown(report: Result) -> str:
    parts = ["# GPU check", *([REHEARSAL] if report["rehearsal"] else [])]
    return "\n\n".join(parts + [section_text(*item) for item in report["sections"].items()]) + "\n"


def section_text(name: str, result: Result) -> str:
    parts = [f"## {TITLES[name]}", f"{result['status'].capitalize()}, {result['seconds']} s."]
    if figures := result["figures"]:
        table = {key: [cell(figure[key]) for figure in figures] for key in figures[0]}
        parts.append(format_table(table, words=["unit", "source"]))
    if result["log"]:
        parts.append("\n".join(f"    {line}" for line in result["log"]))
    return "\n\n".join(parts)


def cell(value: object) -> str:
    if isinstance(value, float | int):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return "" if value is None else str(value)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses at a tiny size")
    add("--out", default="runs/gpu-check", metavar="DIR", help="default: %(default)s")
    add("--only", nargs="+", choices=TITLES, default=list(TITLES), help="default: all sections")
    add("--seconds", type=positive_int, default=465, help="for all of them (default: %(default)s)")
    args = parser.parse_args()
    began, rehearsal, out = time.monotonic(), args.device == "cpu", Path(args.out).expanduser()
    if rehearsal:
        print(REHEARSAL, end="\n\n", flush=True)
        os.environ["OMP_NUM_THREADS"] = "1"
    lacking = "" if rehearsal else probe()

    waiting = {"status": "not run", "seconds": 0, "figures": [], "log": []}
    sections = {name: waiting for name in TITLES if name in args.only}
    if lacking:
        why = {"name": "Needs", "value": lacking, "unit": "", "source": "not measured"}
        for name in filter(sections.get, TIMED):
            sections[name] = waiting | {"status": "skipped", "figures": [why]}
            print(section_text(name, sections[name]), end="\n\n", flush=True)
    to_run = [name for name, result in sections.items() if result is waiting]
    report = {"device": args.device, "rehearsal": rehearsal and REHEARSAL, "sections": sections}

    def save() -> None:
        write_text(out / "gpu-check.json", json.dumps(report, indent=2) + "\n")
        write_text(out / "gpu-check.md", markdown(report))

    out.mkdir(parents=True, exist_ok=True)
    save()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the sections end too
    stages = [([name for name in names if name in to_run], share) for names, share in STAGES]
    stages = [(to_run, 1)] if rehearsal else [stage for stage in stages if stage[0]]
    deadline = began
    for names, share in stages:
        deadline += args.seconds * share / sum(share for _, share in stages)
        warm_ups = [n for n in TIMED if n in to_run and n not in names and "tests" in names]
        for name, sections[name] in run_stage(names, warm_ups, args.device, deadline):
            save()
            print(section_text(name, sections[name]), end="\n\n", flush=True)
    print(f"Wrote {out / 'gpu-check.md'} and gpu-check.json in {time.monotonic() - began:.0f} s.")
    if failed := [n for n in to_run if sections[n]["status"] not in ("passed", "skipped")]:
        sys.exit(f"Not passed: {', '.join(failed)}. --only and --seconds give a section more time.")


if __name__ == "__main__":
    with terminal():
        main()
