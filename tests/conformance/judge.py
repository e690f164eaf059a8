"""Decides one case: whether firesteel gives what eager gives, and if not, whose failure that is."""

import functools
import time
import warnings
from dataclasses import dataclass, field

import torch

import firesteel
from firesteel.backend import backend as firesteel_backend
from tests.conformance.cases import calls_of, traceable_random_ops
from tests.conformance.compare import call_each, differences, observe, without_gradients
from tests.lazy.support import through_lazy

# Calls compiled as one function. That spreads Dynamo's and AOTAutograd's fixed costs.
_BATCH = 6


@dataclass
class Verdict:
    case: str
    passed: int = 0
    # By the sample's position. The second are those that raise, and do so under `aot_eager` too.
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
    verdict, start = Verdict(str(case)), time.process_time()
    with warnings.catch_warnings(action="ignore"), traceable_random_ops():
        calls = _those_eager_runs(calls_of(case, limit, seed))
        _check_device(case, "an eager sample")
        positions = list(calls)
        for first in range(0, len(positions), _BATCH):
            _decide(verdict, case, {at: calls[at] for at in positions[first : first + _BATCH]})
    verdict.seconds = round(time.process_time() - start, 2)
    return verdict


def _decide(verdict, case, batch):
    """Whether it passes. A batch that fails is tried call by call."""
    calls = list(batch.values())
    ours = _problems(case, calls, "firesteel")
    if not ours:
        verdict.passed += len(batch)
        verdict.fallbacks = sorted({*verdict.fallbacks, *firesteel.stats().fallback_ops})
        if case.shapes == "lazy":
            verdict.fallbacks = sorted({*verdict.fallbacks, *firesteel.lazy.metrics().fallbacks})
        return True
    alone = [_decide(verdict, case, {at: call}) for at, call in batch.items() if len(batch) > 1]
    if all(alone):
        # A result that differs from eager's is never excused.
        is_torchs = "error" in ours and "error" in _problems(case, calls, "aot_eager")
        failures = verdict.torch_failures if is_torchs else verdict.failures
        failures[" with ".join(map(str, batch))] = _text(ours)
    return False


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
    options = {"target": "auto" if case.device == "cuda" else case.target, "eager_random": True}
    compiled = torch.compile(
        call_each,
        # The object, since a checkout that is not installed has no entry point.
        backend=firesteel_backend if backend == "firesteel" else backend,
        fullgraph=True,
        dynamic=case.shapes == "dynamic",
        options=options if backend == "firesteel" else None,
    )
    if (case.shapes, backend) == ("lazy", "firesteel"):
        firesteel.lazy.metrics(reset=True)
        compiled = functools.partial(through_lazy, call_each)
    try:
        with torch.compiler.config.patch(force_disable_caches=True):
            got = observe(compiled, calls)
    except Exception as error:
        return {"error": f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"}
    finally:
        _check_device(case, backend)

    @functools.cache
    def exact(position):
        try:
            return observe(call_each, calls, wide=True)[position]
        except Exception:
            return {}

    # torch 2.11 does not mark all of the ops that leave memory as they find it.
    has_values = not (
        getattr(case.info, "has_nondeterministic_output", False) or "empty" in case.entry.split("_")
    )
    found = {}
    for at, (ours, theirs) in enumerate(zip(got, observe(call_each, calls), strict=True)):
        found |= differences(ours, theirs, functools.partial(exact, at) if has_values else None)
    return found


def _check_device(case, culprit):
    """After a device-side assert everything fails, which must not pass for torch's failure."""
    if case.device == "cuda":
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:
            raise RuntimeError(f"{culprit} spoilt the CUDA context: {error}") from None


def _text(problems):
    return "; ".join(f"{kind}: {message}" for kind, message in problems.items())
