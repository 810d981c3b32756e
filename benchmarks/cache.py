"""KL and retrieval against the size of the cache, for `convert` and for llama.cpp's cache types.

    python -m benchmarks.cache convert --ckpt openai-community/gpt2 --ratios 4.5,7,12 \\
        --text fit.txt --eval-text other.txt --out runs/cache
    python -m benchmarks.cache llama --ckpt openai-community/gpt2 \\
        --eval-text other.txt --out runs/cache
    python -m benchmarks.cache plot --out runs/cache

The ratios share one calibration, and each model is the one that `convert --ratio` would save.
llama-perplexity scores the second half of each window, so ours is scored there too. Each tool is
held against its own unquantised cache. `llama` needs llama-perplexity and llama-server on PATH.
"""

import argparse
import json
import re
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any
from urllib.error import URLError
from urllib.request import ProxyHandler, build_opener

from matplotlib.figure import Figure

from headlab import checkpoint
from headlab.commands import convert, inputs
from headlab.tools import retrieval
from headlab.tools.compress.search import Search
from headlab.tools.evaluation import Reference
from headlab.tools.export.gguf import export_gguf

BITS = {"f16": 16, "q4_0": 4.5, "q8_0": 8.5}  # for each element, with the blocks' 16-bit scales
Point = dict[str, Any]


def ours(args: argparse.Namespace) -> Iterator[Point]:
    _, model, tokenizer = inputs.load_model(args)
    args.context = args.context or min(model.config.context, convert.RATIO_CONTEXT)
    args.max_tokens = args.max_tokens or convert.RATIO_TOKENS
    windows, held_out, context = inputs.load_texts(args, tokenizer, model.config.context, 0.25)
    quizzes = retrieval.make_quizzes(tokenizer, held_out, context)
    reference = Reference(model, held_out, context)
    for _, targets in reference.batches:
        targets[:, : context // 2] = targets[:, -1] = -1
    search = Search(model, tokenizer, windows, args.ratios[0], convert.TOOLS)
    before = retrieval.ask(model, quizzes)
    yield {"ratio": 1, **retrieval.summary(before)}
    for search.ratio in args.ratios:
        made, result = search.choose()
        name = f"{Path(args.ckpt).name}-{search.ratio:g}x"
        checkpoint.save(Path(args.out, name, "last.ckpt"), made, tokenizer)
        trial = next(each for each in result["candidates"] if each["method"] == result["method"])
        after = retrieval.ask(made, quizzes)
        changes = [new.right - old.right for old, new in zip(before, after, strict=True)]
        yield {
            **{key: trial[key] for key in ("ratio", "method", "format")},
            **reference.score(made),
            **retrieval.summary(after),
            "lost": changes.count(-1),
            "gained": changes.count(1),
        }


@contextmanager
def server(flags: list[str]) -> Iterator[Any]:
    """A function that posts to a llama-server of our own, on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["llama-server", *flags, "--host", "127.0.0.1", "--port", str(port), "-np", "1"]
    opener = build_opener(ProxyHandler({}))

    def post(request: Point) -> Any:
        while process.poll() is None:
            try:
                url = f"http://127.0.0.1:{port}/completion"
                return json.load(opener.open(url, json.dumps(request).encode()))
            except URLError as error:
                if getattr(error, "code", 503) != 503:  # else it is still loading
                    raise
            time.sleep(0.2)
        raise SystemExit(f"This failed: {' '.join(command)}")

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            yield post
        finally:
            process.kill()


def llama(args: argparse.Namespace) -> Iterator[Point]:
    _, model, tokenizer = inputs.load_model(args)
    args.context = args.context or min(model.config.context, convert.RATIO_CONTEXT)
    _, held_out, context = inputs.load_texts(args, tokenizer, model.config.context)
    quizzes = retrieval.make_quizzes(tokenizer, held_out, context)
    with tempfile.TemporaryDirectory() as folder:
        gguf, text, logits = (Path(folder, name) for name in ("model.gguf", "text", "logits"))
        export_gguf(model, tokenizer, gguf)
        text.write_text(tokenizer.decode(held_out), "utf-8")
        for kind, bits in BITS.items():
            flags = ["-m", str(gguf), "-c", str(context), "-t", str(args.threads), "--no-warmup"]
            flags += ["-fa", "on", "-ctk", kind, "-ctv", kind]
            command = [
                "llama-perplexity",
                *flags,
                "-b",
                str(context),
                "-f",
                str(text),
                "--no-escape",
            ]
            command += ["--kl-divergence-base", str(logits), *["--kl-divergence"] * (bits < 16)]
            printed = subprocess.run(command, capture_output=True, text=True, check=True)
            if bits == 16:
                continue
            (kl,) = re.findall(r"Mean +KLD: +(\S+)", printed.stdout + printed.stderr)
            point = {"ratio": 16 / bits, "format": kind, "kl": float(kl)}
            if kind in args.retrieve:
                point["retrieval"] = llama_retrieval(flags, quizzes)
            yield point


def llama_retrieval(flags: list[str], quizzes: list[retrieval.Quiz]) -> float:
    right = []
    with server(flags) as post:
        for ids, answers in quizzes:
            for _, at in answers:
                request = {"prompt": ids[: at.start], "n_predict": len(at), "top_k": 1}
                said = post(request | {"return_tokens": True})["tokens"]
                right.append(said == ids[at.start : at.stop])
    return fmean(right)


def plot(out: Path) -> None:
    models = sorted(path.name.removesuffix(".convert.json") for path in out.glob("*.convert.json"))
    figure = Figure(figsize=(4.2 * len(models), 5.6), layout="constrained")
    grid = figure.subplots(2, len(models), sharex=True, sharey="row", squeeze=False)
    for name, (top, bottom) in zip(models, grid.T, strict=True):
        original, *points = json.loads((out / f"{name}.convert.json").read_text())
        points.sort(key=lambda p: p["ratio"])
        theirs = json.loads((out / f"{name}.llama.json").read_text())
        share = original["retrieval"]
        noise = 2 * (share * (1 - share) / original["facts"]) ** 0.5
        bottom.axhline(share, color="C7", lw=1)
        label = "the original, ± 2 standard errors"
        bottom.axhspan(share - noise, share + noise, color="C7", alpha=0.15, lw=0, label=label)
        for axes, key in (top, "kl"), (bottom, "retrieval"):
            measured = [p for p in theirs if key in p]
            for label, style, rows in ("convert", "C0o-", points), ("llama.cpp", "C1s", measured):
                axes.plot([p["ratio"] for p in rows], [p[key] for p in rows], style, label=label)
            for p in measured:
                place = p["ratio"], p[key]
                axes.annotate(p["format"], place, (7, -3), textcoords="offset points", color="C1")
            axes.spines[["top", "right"]].set_visible(False)
            axes.grid(alpha=0.25)
        top.set(title=name, yscale="log")
        top.yaxis.set_major_formatter("{x:g}")
        bottom.set(xlabel="times smaller than a 16-bit cache", ylim=(0, 1))
        bottom.xaxis.set_major_formatter("{x:g}×")
        bottom.yaxis.set_major_formatter("{x:.0%}")
    grid[0, 0].set_ylabel("KL (nats per token)")
    grid[1, 0].set_ylabel("facts found")
    labels = grid[1, 0].get_legend_handles_labels()
    figure.legend(*labels, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(out / "cache-ratio.png", dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("side", choices=["convert", "llama", "plot"])
    parser.add_argument("--ratios", type=convert.ratios, default=[4.5, 8])
    parser.add_argument("--threads", type=int, default=1, help="for llama.cpp")
    parser.add_argument(
        "--retrieve", nargs="*", default=BITS, help="llama.cpp's types to ask the facts: it is slow"
    )
    inputs.add_arguments(parser)
    args = parser.parse_args()
    out, points = Path(args.out), []
    out.mkdir(parents=True, exist_ok=True)
    if args.side == "plot":
        plot(out)
        return
    for point in (ours if args.side == "convert" else llama)(args):
        print(json.dumps(point), flush=True)
        points.append(point)
        (out / f"{Path(args.ckpt).name}.{args.side}.json").write_text(json.dumps(points, indent=1))


if __name__ == "__main__":
    main()
