"""Judges each model in a process of its own, and writes each verdict down as it comes."""

import dataclasses
import functools
import gc
import json
import logging
import os
import resource
import sys

import torch

from tests.conformance.workers import survive
from tests.zoo.judge import Verdict, judge

_MEMORY = 6 << 30
# The limit is on CPU time, which a busy machine does not stretch. This one is for a deadlock.
_WALL_TIME_PER_CPU_TIME = 10


def sweep(models, args):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Or autograd would start a thread for each GPU.
    torch.set_num_threads(1)  # A pool of threads does not survive a fork.
    logging.getLogger("firesteel").propagate = False
    judge("transformers/llama")  # Workers inherit all that the first compile imports and sets up.
    gc.freeze()
    args.results.parent.mkdir(parents=True, exist_ok=True)
    for done, verdict in enumerate(_verdicts(models, "firesteel", args), 1):
        if verdict.failure:
            (peer,) = _verdicts([verdict.model], "aot_eager", args)
            # An error in torch is no excuse for a wrong number.
            verdict.torch_failure = peer.failure if peer.differs or not verdict.differs else ""
        with args.results.open("a") as results:
            results.write(json.dumps(dataclasses.asdict(verdict)) + "\n")
        print(f"[{done}/{len(models)}] {verdict.model}: {verdict.outcome}", file=sys.stderr)
    gc.unfreeze()  # Or Triton reports the frozen objects as leaks at exit.


def _verdicts(models, backend, args):
    work = functools.partial(_work, backend, args.timeout)
    patience, workers = args.timeout * _WALL_TIME_PER_CPU_TIME, min(args.workers, len(models))
    for model, verdict, accident in survive(work, models, patience, workers, reuse=False):
        yield verdict or Verdict(model, failure=accident)


def _work(backend, seconds, model):
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds + 1))
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY, _MEMORY))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with open(os.devnull, "w") as nowhere:  # The libraries warn of much.
        os.dup2(nowhere.fileno(), sys.stderr.fileno())
    return judge(model, backend)
