"""Judges many cases in worker processes, and writes each verdict down as it comes."""

import dataclasses
import functools
import gc
import json
import logging
import math
import os
import sys
import time

import torch

from firesteel import pipeline
from tests.conformance.cases import Case
from tests.conformance.judge import Verdict, judge
from tests.conformance.order import most_telling_first
from tests.conformance.workers import survive
from tests.support import schedule_and_verify


def sweep(cases, args):
    deadline = time.monotonic() + (args.seconds or math.inf)
    if args.target == "triton":
        os.environ["TRITON_INTERPRET"] = "1"
    _prepare()
    # Importing torch's tests may initialise CUDA, which a forked process then cannot use.
    method = "spawn" if torch.cuda.is_available() else "fork"
    if method == "fork":
        # Workers inherit all that the first compile imports and sets up.
        judge(Case("op", "softmax", "float32", args.shapes[-1], args.target), 1)
        gc.freeze()
    args.results.parent.mkdir(parents=True, exist_ok=True)
    work = functools.partial(_work, args.samples or None, args.seed)
    jobs = most_telling_first(cases) if args.seconds else cases
    answers = survive(work, jobs, args.timeout, min(args.workers, len(cases)), method, deadline)
    for done, (case, verdict, accident) in enumerate(answers, 1):
        verdict = verdict or Verdict(str(case), failures={"any": accident})
        with args.results.open("a") as results:
            results.write(json.dumps(dataclasses.asdict(verdict)) + "\n")
        print(f"[{done}/{len(cases)}] {case}: {verdict.outcome}", file=sys.stderr, flush=True)


def _prepare():
    torch.set_num_threads(1)  # A pool of threads does not survive a fork.
    logging.disable(logging.CRITICAL)
    pipeline.schedule = schedule_and_verify


def _work(limit, seed, case):
    _prepare()
    return judge(case, limit, seed)
