"""Compares firesteel with eager on tiny forms of the models of transformers, timm and diffusers."""

import argparse
import json
import os
import sys
import zlib
from fnmatch import fnmatchcase
from pathlib import Path

from tests.zoo.judge import Verdict
from tests.zoo.report import commonest_fallbacks, exception, table
from tests.zoo.specimens import LIBRARIES, names
from tests.zoo.sweep import sweep

_AGAIN = {
    "failed": lambda verdict: verdict.failure,
    "unbuilt": lambda verdict: verdict.unbuilt,
    "unshared": lambda verdict: verdict.repeats and not verdict.shares,
    "all": lambda verdict: True,
}


def parse(argv):
    parser = argparse.ArgumentParser(prog="python -m tests.zoo", description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", default=["*"], help="patterns, such as 'transformers/qwen*'")
    add("--library", nargs="+", choices=LIBRARIES, default=LIBRARIES)
    add("--results", type=Path, default=Path(".zoo/results.jsonl"), help="appended to")
    add("--again", nargs="+", choices=tuple(_AGAIN), default=(), help="redo these verdicts too")
    add("--report", action="store_true", help="run nothing, and sum up the results")
    add("--timeout", type=int, default=120, help="seconds of CPU time for one model")
    add("--workers", type=int, default=len(os.sched_getaffinity(0)), help="by default, one a core")
    return parser.parse_args(argv)


def recorded(path):
    """The newest verdict on each model."""
    lines = path.read_text().splitlines() if path.exists() else []
    return {verdict.model: verdict for verdict in (Verdict(**json.loads(line)) for line in lines)}


def main(argv=None):
    args = parse(argv)
    models = [m for m in names(args.library) if any(fnmatchcase(m, p) for p in args.models)]
    if not models:
        return "No model matches."
    known = recorded(args.results)
    waiting = [m for m in models if m not in known or any(_AGAIN[x](known[m]) for x in args.again)]
    if waiting and not args.report:
        # In no order of names, so that a sweep that is cut short is a fair sample.
        sweep(sorted(waiting, key=lambda model: zlib.crc32(model.encode())), args)
    known = recorded(args.results)
    verdicts = [known[model] for model in models if model in known]
    exceptions = [f"{v.model} {text}" for v in verdicts if (text := exception(v))]
    fallbacks = ", ".join(f"{op} ({count})" for op, count in commonest_fallbacks(verdicts))
    print(*exceptions, table(verdicts), f"Fallbacks in most models: {fallbacks}", sep="\n")
    failed = sum(verdict.outcome == "failed" for verdict in verdicts)
    print(f"{len(verdicts)} of {len(models)} models have a verdict; {failed} failed.")
    return 1 if failed or len(verdicts) < len(models) else 0


if __name__ == "__main__":
    sys.exit(main())
