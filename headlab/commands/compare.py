"""Group runs by their settings, say whether the groups really differ, and write a report."""

from pathlib import Path

from .common import make_parser


def main(argv: list[str] | None = None) -> None:
    parser = make_parser("compare", __doc__)
    add = parser.add_argument
    add(
        "folders", nargs="+", type=Path, metavar="DIR", help="a run, or a folder with runs under it"
    )
    add(
        "--baseline",
        metavar="GROUP",
        help="a group's name, or words that fit one, such as gqa or heads=8 "
        "(default: MHA, else the first group)",
    )
    add(
        "--margin",
        type=float,
        help="a gap in nats per token that is too small to matter (default: the study's, or 0.02)",
    )
    add("--out", help="the report's folder (default: DIR/report; for several, runs/<time>-compare)")
    add("--wandb", action="store_true", help="log the table and charts into the runs' W&B group")
    add(
        "--no-measure",
        action="store_true",
        help="skip copying and decoding speed, which load the checkpoints",
    )
    args = parser.parse_args(argv)

    from headlab.tools.studies.report import compare_folders  # slow, which --help must not be

    compare_folders(**vars(args))
