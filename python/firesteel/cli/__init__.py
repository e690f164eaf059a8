"""The `firesteel` command. Each subcommand is imported when it runs, since most need no torch."""

import argparse
import io
import re
import sys
from collections.abc import Sequence
from pathlib import Path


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
        if arguments.command == "bench":
            from . import bench

            return bench.run(arguments)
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

    summary = "measure a model of your own, compiled and eager"
    _add_bench_arguments(commands.add_parser("bench", help=summary, description=summary))

    summary = "show or empty the disk cache"
    cache = commands.add_parser("cache", help=summary, description=summary)
    cache.add_argument("action", choices=["info", "clear"])

    summary = "describe a file that firesteel.save wrote, without running its code"
    commands.add_parser("inspect", help=summary, description=summary).add_argument("file")

    summary = "check the installation and say what is wrong"
    commands.add_parser("doctor", help=summary, description=summary)
    return parser


def _add_bench_arguments(bench: argparse.ArgumentParser) -> None:
    def model(text: str) -> str:
        if not re.fullmatch(r"(hf|timm):.+|\w+(\.\w+)*:\w+(\.\w+)*", text):
            raise argparse.ArgumentTypeError("write module:function, hf:NAME or timm:NAME")
        return text

    def new_file(text: str) -> Path:
        if Path(text).is_dir() or not Path(text).parent.is_dir():
            raise argparse.ArgumentTypeError(f"{text} is not a file in a folder that exists")
        return Path(text)

    def count(text: str) -> int:
        if int(text) < 1:
            raise argparse.ArgumentTypeError("must be at least 1")
        return int(text)

    add = bench.add_argument
    kinds = "module:function, which returns a module and its inputs, or hf:NAME, or timm:NAME"
    add("model", type=model, help=kinds)
    add("--train", action="store_true", help="measure forward and backward")
    add("--device", choices=["cpu", "cuda"], help="default: a GPU, if there is one")
    add("--against", choices=["inductor"], help="add a column for this compiler")
    add("--rounds", type=count, default=7, help="of timing, in turns (default: %(default)s)")
    add("--json", type=new_file, metavar="FILE", help="save every measurement")
    add("--html", type=new_file, metavar="FILE", help="save a page with plots")
