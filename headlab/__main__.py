"""`headlab COMMAND`. A command is imported only when it runs, so `--help` is instant."""

import argparse
import runpy
import sys
from importlib import import_module

from headlab.errors import terminal

COMMANDS = {
    "train": "train a model, a sweep or a study (takes Hydra overrides)",
    "sample": "continue prompts with a model",
    "compare": "say whether runs really differ, and write a report",
    "plan": "parameters, FLOPs and KV cache size, without loading weights",
    "evaluate": "loss, KL from another model, and retrieval on a text",
    "convert": "shrink a trained model's KV cache",
    "export": "write a model for transformers or llama.cpp",
    "heads": "score and draw what each attention head does",
    "prune": "remove the heads that matter least",
    "bench": "time prefill and decoding",
}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="headlab",
        usage="headlab COMMAND [ARGUMENTS]",
        epilog="\n".join(f"  {name:10}{summary}" for name, summary in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="one of those below")
    command = parser.parse_args(sys.argv[1:2] or ["--help"]).command
    del sys.argv[1]
    if command in ("train", "sample"):
        runpy.run_module(f"headlab.{command}", run_name="__main__", alter_sys=True)
    else:
        with terminal():
            import_module(f"headlab.commands.{command}").main()


if __name__ == "__main__":
    main()
