"""Group runs by their settings, say whether the groups really differ, and write a report."""

import argparse
import math
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path

from headlab.errors import terminal
from headlab.tools.study_plan import MARGIN
from headlab.wording import short_path

from .common import make_parser, print_json


def nats(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be 0 or more, not {text!r}")
    return float(text)


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = make_parser("compare", __doc__)
    add = parser.add_argument
    add("folders", nargs="+", metavar="DIR", help="a run's folder, or a folder with runs under it")
    add(
        "--baseline",
        metavar="GROUP",
        help="a group's name, or words that fit one, such as gqa or heads=8 "
        "(default: MHA, else the first group)",
    )
    add(
        "--margin",
        type=nats,
        help=f"a gap in nats per token that is too small to matter "
        f"(default: the study's, or {MARGIN})",
    )
    add("--out", help="the report's folder (default: DIR/report; for several, runs/<time>-compare)")
    add("--wandb", action="store_true", help="log the table and charts into the runs' W&B group")
    add(
        "--no-measure",
        action="store_true",
        help="skip recall and decoding speed, which load the checkpoints",
    )
    return parser.parse_args(argv)


def open_runs(folder: Path, seeds: int) -> set[Path]:
    """For a study that has trained so many seeds: the runs of the groups that need more."""
    from headlab.tools.studies import comparison, runs

    seen = [run for run in runs.find_runs([folder]) if run.config and run.seed < seeds]
    result = comparison.compare(seen, None, None)
    rows = {row for pair in result.open_pairs for row in pair}
    for row in result.rows:
        if row.gap and row.against:
            print(f"  {row.name} against {row.against.name}: {row.verdict}", flush=True)
    by_lr = (by_seed for row in rows for by_seed in row.group.by_lr.values())
    return {run.folder for by_seed in by_lr for run in by_seed.values()}


def main(argv: list[str] | None = None) -> None:
    args = parse(argv)

    from headlab.tools.studies import charts, comparison, report, reruns, runs, tables

    folders = [Path(folder).expanduser() for folder in args.folders]
    result = comparison.compare(runs.find_runs(folders), args.baseline, args.margin)
    if args.out:
        out = Path(args.out).expanduser()
    elif len(folders) == 1:
        out = folders[0] / "report"
    else:
        out = Path("runs", time.strftime("%Y%m%d-%H%M%S-compare"))
    report.claim(out)

    if not args.no_measure:
        from headlab.tools.studies.measure import measure

        measure(result)
    flags = ["--baseline", args.baseline] if args.baseline else []
    flags += ["--margin", str(args.margin)] if args.margin is not None else []
    commands = reruns.commands(result, folders, flags)
    pictures = charts.draw_charts(result)
    title = ", ".join(folder.resolve().name for folder in folders[:3]) + ", …" * (len(folders) > 3)
    page = report.write_report(result, pictures, commands, title, out).absolute()

    if args.json:
        print_json(tables.as_json(result) | {"commands": commands, "report": str(page)})
    else:
        print(f"{tables.as_text(result, commands)}\n\nReport: {short_path(page)}", flush=True)
    if args.wandb:
        from headlab.tools.studies.publish import log_to_wandb

        with redirect_stdout(sys.stderr):  # stdout may be JSON
            print(log_to_wandb(result, pictures, page, title))


if __name__ == "__main__":
    with terminal():
        main()
