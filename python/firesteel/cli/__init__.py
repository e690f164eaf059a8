"""The `firesteel` command. Each subcommand is imported when it runs, since most need no torch."""

import argparse
import io
import sys
from collections.abc import Sequence


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status."""
    arguments = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        # A path may hold what the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if arguments.command == "demo":
            from . import demo

            return demo.run(arguments.model, arguments.against, arguments.device)
        if arguments.command == "cache":
            from . import cache

            return cache.run(arguments.action)
        if arguments.command == "inspect":
            from . import inspect

            return inspect.run(arguments.file)
        from . import doctor

        return doctor.run()
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="firesteel",
        description='A torch.compile backend. Use it with torch.compile(f, backend="firesteel").',
    )
    commands = parser.add_subparsers(dest="command", required=True)

    summary = "run and fine-tune a pretrained language model, compiled and eager"
    demo = commands.add_parser("demo", help=summary, description=summary)
    demo.add_argument("--against", choices=["inductor"], help="add a column for this compiler")
    demo.add_argument("--device", choices=["cpu", "cuda"], help="default: a GPU, if there is one")
    demo.add_argument(
        "--model",
        default="distilbert/distilgpt2",
        help="a causal language model's Hugging Face name, or its folder (default: %(default)s)",
    )

    summary = "show or empty the disk cache"
    cache = commands.add_parser("cache", help=summary, description=summary)
    cache.add_argument("action", choices=["info", "clear"])

    summary = "describe a file that firesteel.save wrote, without running its code"
    commands.add_parser("inspect", help=summary, description=summary).add_argument("file")

    summary = "check the installation and say what is wrong"
    commands.add_parser("doctor", help=summary, description=summary)
    return parser
