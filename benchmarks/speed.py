"""headlab and its peers in turn on this machine, on the CPU. Run nothing else meanwhile.

make bench ARGS="--nanogpt ~/nanoGPT --shakespeare tinyshakespeare.txt"
"""

import argparse
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import count, product
from pathlib import Path
from statistics import median

from .turns import pass_by_pass, run, workload
from .workloads import DECODE_CASES, DECODE_STEPS, SMOLLM, Figures, sizes

NANOGPT_README_FLAGS = (
    "config/train_shakespeare_char.py --device=cpu --compile=False --eval_iters=20 "
    "--log_interval=1 --block_size=64 --batch_size=12 --n_layer=4 --n_head=4 --n_embd=128 "
    "--max_iters=2000 --lr_decay_iters=2000 --dropout=0.0"
)
DECODERS = {"headlab": 16, "our fp32": 32, "our 8 bits": 8, "transformers": "transformers"}
LLAMA_FILES = {"fp32": ["F32"], "16 bits": ["F16", "BF16"], "Q8_0": ["Q8_0"]}
LLAMA_FLAGS = "-fa on", "-fa off", "-fa off -ctk f32 -ctv f32"


def by_side(one_round: Callable[[], list[Figures]], rounds: int) -> list[list[Figures]]:
    """Each side's figures over the rounds."""
    results = [one_round() for _ in range(rounds)]
    return [list(side) for side in zip(*results, strict=True)]


def row(
    work: str, peer: str, ours: list[Figures], theirs: list[Figures], key: str, unit: str
) -> None:
    """Each round gives a ratio, which is above 1 where headlab is ahead."""
    a, b = ([figures[key] for figures in side] for side in (ours, theirs))
    ratios = [x / y if unit == "tokens/s" else y / x for x, y in zip(a, b, strict=True)]
    print(
        f"| {work} | {median(a):.4g} {unit} | {peer} {median(b):.4g} | "
        f"{median(ratios):.2f}× ({min(ratios):.2f}–{max(ratios):.2f}, n={len(ratios)}) |",
        flush=True,
    )


class Bench:
    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self.args, self.scratch = args, scratch
        self.notes: list[str] = []

    def in_turn(self, *sides: Callable[[], Figures], rounds: int = 0) -> list[list[Figures]]:
        return by_side(lambda: [side() for side in sides], rounds or self.args.rounds)

    def share(self, work: str, results: list[Figures], key: str) -> None:
        """Against the limit that the same process measured, since a machine's speed drifts."""
        reads = key.startswith("read")
        limit = "read_bytes_per_second" if reads else "matmul_flops_per_second"
        share = median(figures[key] / figures[limit] for figures in results)
        rate = median(figures[limit] for figures in results) / 1e9
        unit = "GB/s in reads" if reads else "GFLOP/s in matrix products"
        self.notes.append(f"{work}: {share:.0%} of this machine's {rate:.3g} {unit}.")

    def train(self, *overrides: object) -> Figures:
        out = Path(tempfile.mkdtemp(dir=self.scratch))
        _, seconds = run(sys.executable, "train.py", *overrides, f"out={out}")
        return dict(json.loads((out / "summary.json").read_text()), process=seconds)

    def time_to_loss(self) -> None:
        text, checkout = self.args.shakespeare, self.args.nanogpt
        if not (text and checkout):
            self.notes.append("Time to loss was left out: give --nanogpt and --shakespeare.")
            return
        copy = shutil.copytree(
            checkout, self.scratch / "nanogpt", ignore=shutil.ignore_patterns(".git")
        )
        shutil.copyfile(text, copy / "data/shakespeare_char/input.txt")
        run(sys.executable, "data/shakespeare_char/prepare.py", cwd=copy)
        seeds, recipe = count(), ["experiment=shakespeare_char", f"data.path={text.absolute()}"]
        nanogpt = [sys.executable, "train.py", *NANOGPT_README_FLAGS.split()]
        ours, theirs = self.in_turn(
            lambda: self.train(*recipe, f"seed={next(seeds)}"),
            lambda: {"process": run(*nanogpt, cwd=copy)[1]},
            rounds=self.args.long_rounds,
        )
        row("Time to loss, whole process", "nanoGPT", ours, theirs, "process", "s")
        results = (f"{r['val_loss']:.3f} after {r['train_seconds']:.1f} s of steps" for r in ours)
        self.notes.append(f"Time to loss, by seed: {', '.join(results)}.")

    def step(self) -> None:
        # The gap is smaller than a machine's drift, so the sides take turns pass by pass.
        one_round = partial(pass_by_pass, "headlab", "transformers")
        ours, theirs = by_side(one_round, 2 * self.args.rounds)
        row("Forward and backward", "transformers", ours, theirs, "ms", "ms")
        self.share("Forward and backward", ours, "flops")

    def gguf(self, kind: str) -> Path:
        path = self.scratch / f"{kind}.gguf"
        if not path.exists():
            if kind == "F32":
                flags = "--ckpt", SMOLLM, "--format", "gguf", "--out", path
                run(sys.executable, "-m", "headlab", "export", *flags)
            else:
                run("llama-quantize", self.gguf("F32"), path, kind)
        return path

    def llama_features(self) -> str:
        """A build for any x86-64 lacks AVX2, which makes it a weak peer."""
        log, flags = self.scratch / "llama.log", ("-p", "a", "-n", 1, "-c", 256, "-no-cnv")
        run("llama-completion", "-m", self.gguf("Q8_0"), *flags, "--log-file", log)
        return ", ".join(re.findall(r"(\w+) = 1 \|", log.read_text(errors="replace")))

    def llama_rate(self, kind: str, flags: str, case: str) -> float:
        length, batch, repeats = sizes(case)
        lengths = ",".join([str(length)] * repeats)
        work = "-c", 8192, "-npp", lengths, "-ntg", DECODE_STEPS, "-npl", batch
        setup = "-m", self.gguf(kind), "-t", self.args.threads, "--output-format", "jsonl"
        output, _ = run("llama-batched-bench", *work, *setup, *flags.split())
        results = (json.loads(line) for line in output.splitlines() if line.startswith("{"))
        return float(median(result["speed_tg"] for result in results))

    def llama_cpp(self, weights: str) -> Figures:
        """Each case with whichever file and flags are fastest for it."""
        figures = {}
        for case in self.args.cases:
            choices = product(LLAMA_FILES[weights], LLAMA_FLAGS)
            rate, *best = max((self.llama_rate(*choice, case), *choice) for choice in choices)
            figures[f"decode {case}"] = rate
            note = f"llama.cpp's best in {weights} for {case}: {', '.join(best)}."
            self.notes += [note] * (note not in self.notes)
        return figures

    def decode(self) -> None:
        sides: dict[str, Callable[[], Figures]] = {
            name: partial(workload, "decode", side, *self.args.cases)
            for name, side in DECODERS.items()
        }
        if all(
            shutil.which(f"llama-{name}") for name in ("batched-bench", "quantize", "completion")
        ):
            self.notes.append(f"llama.cpp was built for: {self.llama_features()}.")
            sides |= {f"llama.cpp {name}": partial(self.llama_cpp, name) for name in LLAMA_FILES}
        else:
            self.notes.append("llama.cpp was left out: its programs are not on PATH.")
        results = dict(zip(sides, self.in_turn(*sides.values()), strict=True))
        ours, rounded = results.pop("headlab"), results.pop("our 8 bits")
        if not ours[0]["in C"]:
            self.notes.append("headlab decoded without its C step: `headlab bench` tells why.")
        for case in self.args.cases:
            work, key = "{} tokens, batch {}".format(*sizes(case)), f"decode {case}"
            for name, theirs in results.items():
                row(f"Decoding after {work}", name, ours, theirs, key, "tokens/s")
            peer = "llama.cpp Q8_0" if "llama.cpp Q8_0" in results else "our fp32"
            row("The same with 8-bit weights", peer, rounded, results[peer], key, "tokens/s")
            theirs = results["transformers"]
            row(f"Prefill of {work}", "transformers", ours, theirs, f"prefill {case}", "tokens/s")
            self.share(f"Decoding after {work}", ours, f"read {case}")

    def kv_heads(self) -> None:
        shapes = {"MHA": [16], "MQA": [1], "4-bit MHA": [16, 4], "8-bit MHA": [16, 8]}
        mha, *others = self.in_turn(*(partial(workload, "long_cache", *s) for s in shapes.values()))
        self.share("MHA at context 4,096", mha, "read")
        for name, ours in zip(list(shapes)[1:], others, strict=True):
            row(f"{name} decoding at context 4,096", "our MHA", ours, mha, "tokens/s", "tokens/s")
            ratio = mha[0]["bytes"] / ours[0]["bytes"]
            self.notes.append(f"There MHA reads {ratio:.1f}× the bytes of {name}.")


def main() -> None:
    names = ["time_to_loss", "step", "decode", "kv_heads"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument(
        "--cases", nargs="+", choices=DECODE_CASES, default=DECODE_CASES, help="for `decode`"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--long-rounds", type=int, default=2, help="for whole training runs")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--nanogpt", type=Path, help="a checkout of karpathy/nanoGPT")
    parser.add_argument("--shakespeare", type=Path, help="the Tiny Shakespeare text")
    args = parser.parse_args()
    os.environ.update(
        OMP_NUM_THREADS=str(args.threads), CUDA_VISIBLE_DEVICES="", WANDB_MODE="offline"
    )
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(args, Path(scratch))
        print("| Work | headlab | Peer | Ratio (range over rounds) |\n|---|---|---|---|")
        for name in args.only:
            getattr(bench, name)()
        print("", *(f"- {note}" for note in bench.notes), sep="\n")


if __name__ == "__main__":
    main()
