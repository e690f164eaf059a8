"""Decides one case: whether firesteel gives what eager gives, and if not, whose failure that is."""

import functools
import time
import warnings
from collections import Counter
from dataclasses import dataclass, field

import torch

import firesteel
from tests.conformance.cases import calls_of, traceable_random_ops
from tests.conformance.compare import call_each, differences, observe, without_gradients

# Calls compiled as one function. That spreads Dynamo's and AOTAutograd's fixed costs.
_BATCH = 6


@dataclass
class Verdict:
    case: str
    passed: int = 0
    # By the sample's position. The second are those that fail in the same way under `aot_eager`.
    failures: dict[str, str] = field(default_factory=dict)
    torch_failures: dict[str, str] = field(default_factory=dict)
    fallbacks: list[str] = field(default_factory=list)
    seconds: float = 0

    @property
    def outcome(self):
        if self.failures:
            return "failed"
        if self.passed:
            return "passed"
        return "torch fails" if self.torch_failures else "no samples"


def judge(case, limit, seed=0):
    verdict, start, fallbacks = Verdict(str(case)), time.process_time(), Counter()
    with warnings.catch_warnings(action="ignore"), traceable_random_ops():
        calls = _those_eager_runs(calls_of(case, limit, seed))
        positions = list(calls)
        waiting = [positions[at : at + _BATCH] for at in range(0, len(positions), _BATCH)]
        while waiting:
            batch = waiting.pop(0)
            ours = _problems(case, [calls[at] for at in batch], "firesteel")
            if not ours:
                verdict.passed += len(batch)
                fallbacks.update(firesteel.stats().fallback_ops)
            elif len(batch) > 1:
                waiting += [[position] for position in batch]
                verdict.failures[str(batch)] = f"only when compiled together: {_text(ours)}"
            else:
                _blame(verdict, case, batch[0], calls[batch[0]], ours)
    verdict.fallbacks, verdict.seconds = sorted(fallbacks), round(time.process_time() - start, 2)
    return verdict


def _blame(verdict, case, position, call, ours):
    theirs = _problems(case, [call], "aot_eager")
    shared = "error" in theirs or ours.keys() <= theirs.keys()
    # Its batch's failure is now explained.
    for batch in [key for key in verdict.failures if str(position) in key[1:-1].split(", ")]:
        if batch.startswith("["):
            del verdict.failures[batch]
    (verdict.torch_failures if shared else verdict.failures)[str(position)] = _text(ours)


def _those_eager_runs(calls):
    """With gradients, or else without. Some of torch's samples are meant to raise."""
    runnable = {}
    for position, call in calls.items():
        for attempt in (call, without_gradients(call)):
            try:
                observe(call_each, [attempt])
            except Exception:
                continue
            runnable[position] = attempt
            break
    return runnable


def _problems(case, calls, backend):
    torch.compiler.reset()
    firesteel.reset()
    options = {"target": case.target, "eager_random": True} if backend == "firesteel" else None
    compiled = torch.compile(
        call_each,
        backend=backend,
        fullgraph=True,
        dynamic=case.shapes == "dynamic",
        options=options,
    )
    try:
        with torch.compiler.config.patch(force_disable_caches=True):
            got = observe(compiled, calls)
    except Exception as error:
        return {"error": f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"}

    @functools.cache
    def exact(position):
        try:
            return observe(call_each, calls, wide=True)[position]
        except Exception:
            return {}

    has_values = not getattr(case.info, "has_nondeterministic_output", False)
    found = {}
    for at, (ours, theirs) in enumerate(zip(got, observe(call_each, calls), strict=True)):
        found |= differences(ours, theirs, functools.partial(exact, at) if has_values else None)
    return found


def _text(problems):
    return "; ".join(f"{kind}: {message}" for kind, message in problems.items())
