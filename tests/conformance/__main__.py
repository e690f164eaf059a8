"""Compares firesteel with eager on torch's own operator and module tests."""

import argparse
import json
import os
import sys
from fnmatch import fnmatchcase
from pathlib import Path

from tests.conformance.cases import DTYPES, ENTRIES, SHAPES, all_cases
from tests.conformance.judge import Verdict
from tests.conformance.report import commonest_fallbacks, complaint, table
from tests.conformance.sweep import sweep

_DEFAULT_DTYPES = {"llvm": DTYPES, "triton": DTYPES[:1], "cuda": DTYPES[:2]}


def parse(argv):
    parser = argparse.ArgumentParser(prog="python -m tests.conformance", description=__doc__)
    add = parser.add_argument
    add("entries", nargs="*", default=["*"], help="patterns of entry names, such as 'nn.*'")
    add("--source", nargs="+", choices=tuple(ENTRIES), default=tuple(ENTRIES))
    add("--dtype", nargs="+", choices=DTYPES, help="by default all; floats on CUDA")
    add("--shapes", nargs="+", choices=SHAPES, default=SHAPES)
    add("--front-end", choices=("dynamo", "lazy"), default="dynamo", help="lazy runs only ops")
    add("--target", choices=("llvm", "triton"), default="llvm", help="for tensors on the CPU")
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--samples", type=int, default=4, help="of each entry; 0 for all (default: 4)")
    add("--seed", type=int, default=0, help="picks the samples and their values")
    add("--shard", type=_shard, default=(1, 1), metavar="K/N", help="run every Nth case")
    add("--results", type=Path, default=Path(".conformance/results.jsonl"), help="appended to")
    add("--resume", action="store_true", help="run only what has not passed in the results")
    add("--report", action="store_true", help="run nothing, and sum up the results")
    add("--timeout", type=int, default=300, help="seconds for one case")
    add("--seconds", type=int, help="stop after this long, having tried the lowerings first")
    add("--workers", type=int, default=len(os.sched_getaffinity(0)), help="by default, one a core")
    args = parser.parse_args(argv)
    if args.device == "cuda":
        args.target = "cuda"
    if args.front_end == "lazy":
        args.source, args.shapes, args.target = ["op"], ["lazy"], "llvm"
    return args


def _shard(text):
    which, count = map(int, text.split("/"))
    if not 1 <= which <= count:
        raise ValueError(text)
    return which, count


def selected(args):
    dtypes = args.dtype or _DEFAULT_DTYPES[args.target]
    cases = all_cases(args.source, dtypes, args.shapes, args.target)
    cases = [case for case in cases if any(fnmatchcase(case.entry, p) for p in args.entries)]
    which, count = args.shard
    return cases[which - 1 :: count]


def recorded(path):
    """The newest verdict on each case."""
    lines = path.read_text().splitlines() if path.exists() else []
    return {verdict.case: verdict for verdict in (Verdict(**json.loads(line)) for line in lines)}


def main(argv=None):
    args = parse(argv)
    cases = selected(args)
    if not cases:
        return "No case matches."
    known = recorded(args.results) if args.resume else {}
    waiting = [case for case in cases if str(case) not in known or complaint(known[str(case)])]
    if waiting and not args.report:
        sweep(waiting, args)
    known = recorded(args.results)
    verdicts = [known[str(case)] for case in cases if str(case) in known]
    complaints = [f"{v.case}\n{text}" for v in verdicts if (text := complaint(v))]
    fallbacks = ", ".join(f"{op} ({count})" for op, count in commonest_fallbacks(verdicts))
    print(*complaints, table(verdicts), f"Fallbacks in most entries: {fallbacks}", sep="\n")
    print(f"{len(verdicts)} of {len(cases)} cases have a verdict; {len(complaints)} unexpected.")
    return 1 if complaints or len(verdicts) < (1 if args.seconds else len(cases)) else 0


if __name__ == "__main__":
    sys.exit(main())
