"""Compares firesteel with eager on torch's own operator and module tests."""

import argparse
import dataclasses
import gc
import json
import logging
import os
import sys
from fnmatch import fnmatchcase
from pathlib import Path

import torch

from firesteel import pipeline
from tests.conformance.cases import DTYPES, ENTRIES, SHAPES, Case, all_cases
from tests.conformance.judge import Verdict, judge
from tests.conformance.report import commonest_fallbacks, complaint, table
from tests.conformance.workers import survive
from tests.support import schedule_and_verify


def parse(argv):
    parser = argparse.ArgumentParser(prog="python -m tests.conformance", description=__doc__)
    add = parser.add_argument
    add("entries", nargs="*", default=["*"], help="patterns of entry names, such as 'nn.*'")
    add("--source", nargs="+", choices=tuple(ENTRIES), default=tuple(ENTRIES))
    add("--dtype", nargs="+", choices=DTYPES, help="by default all, and float32 for Triton")
    add("--shapes", nargs="+", choices=SHAPES, default=SHAPES)
    add("--front-end", choices=("dynamo", "lazy"), default="dynamo", help="lazy runs only ops")
    add("--target", choices=("llvm", "triton"), default="llvm")
    add("--samples", type=int, default=4, help="of each entry; 0 for all (default: 4)")
    add("--seed", type=int, default=0, help="picks the samples and their values")
    add("--shard", type=_shard, default=(1, 1), metavar="K/N", help="run every Nth case")
    add("--results", type=Path, default=Path(".conformance/results.jsonl"), help="appended to")
    add("--resume", action="store_true", help="run only what has not passed in the results")
    add("--report", action="store_true", help="run nothing, and sum up the results")
    add("--timeout", type=int, default=300, help="seconds for one case")
    args = parser.parse_args(argv)
    if args.front_end == "lazy":
        args.source, args.shapes, args.target = ["op"], ["lazy"], "llvm"
    return args


def _shard(text):
    which, count = map(int, text.split("/"))
    if not 1 <= which <= count:
        raise ValueError(text)
    return which, count


def selected(args):
    dtypes = args.dtype or (DTYPES if args.target == "llvm" else ["float32"])
    cases = all_cases(args.source, dtypes, args.shapes, args.target)
    cases = [case for case in cases if any(fnmatchcase(case.entry, p) for p in args.entries)]
    which, count = args.shard
    return cases[which - 1 :: count]


def recorded(path):
    """The newest verdict on each case."""
    lines = path.read_text().splitlines() if path.exists() else []
    return {verdict.case: verdict for verdict in (Verdict(**json.loads(line)) for line in lines)}


def sweep(cases, args):
    if args.target == "triton":
        os.environ["TRITON_INTERPRET"] = "1"
    torch.set_num_threads(1)  # A pool of threads does not survive a fork.
    logging.disable(logging.CRITICAL)
    pipeline.schedule = schedule_and_verify
    # Workers inherit all that the first compile imports and sets up.
    judge(Case("op", "softmax", "float32", args.shapes[-1], args.target), 1)
    gc.freeze()
    args.results.parent.mkdir(parents=True, exist_ok=True)

    def work(case):
        return judge(case, args.samples or None, args.seed)

    for done, (case, verdict, accident) in enumerate(survive(work, cases, args.timeout), 1):
        verdict = verdict or Verdict(str(case), failures={"any": accident})
        with args.results.open("a") as results:
            results.write(json.dumps(dataclasses.asdict(verdict)) + "\n")
        print(f"[{done}/{len(cases)}] {case}: {verdict.outcome}", file=sys.stderr, flush=True)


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
    return 1 if complaints or len(verdicts) < len(cases) else 0


if __name__ == "__main__":
    sys.exit(main())
