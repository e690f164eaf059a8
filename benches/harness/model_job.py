"""One contender on one model. It runs in a process of its own."""

import time
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo  # The clock starts after this import. Later ones count.

from firesteel.bench import probes
from firesteel.bench.contenders import prepare
from firesteel.bench.timing import seconds_per_call

from . import models


class ModelJob:
    def __init__(self, model: str, mode: str, contender: str) -> None:
        self._training = mode == "training"
        self._workload = models.build(model, self._training)
        self._contender = contender

    def first_call(self) -> dict[str, Any]:
        with probes.backend_clock() as in_backend:
            start = time.perf_counter()
            self._compiled = prepare(self._contender, self._workload.model)
            results = self._step(self._compiled)
            seconds = time.perf_counter() - start
        counts = probes.compiler_counts()
        if self._contender != "eager" and not counts["graphs"]:
            raise RuntimeError("nothing was compiled")
        return {
            "first_call": seconds,
            "backend": sum(in_backend),
            "counts": counts,
            **self._compare(results),
        }

    def time(self, at_least: float) -> float:
        # Dynamo must not compile in a timed run.
        with torch.compiler.set_stance("fail_on_recompile"):
            return seconds_per_call(lambda: self._step(self._compiled), at_least)

    def settle(self) -> dict[str, Any]:
        """Make a later call, which may differ from the first, and measure its memory."""
        verdict = self._compare(self._step(self._compiled))
        return {**verdict, "peak_bytes": probes.peak_bytes(lambda: self._step(self._compiled))}

    def _compare(self, results: probes.Results) -> dict[str, Any]:
        with torch.compiler.set_stance("force_eager"):  # Layers may be compiled in place.
            return probes.compare(results, self._step(self._workload.model))

    def _step(self, call: Callable[..., Any]) -> probes.Results:
        with torch.set_grad_enabled(self._training):
            outputs = self._workload.run(call)
        return self._workload.finished(outputs, self._training)


def prime_inductor() -> object:
    """Have Inductor check the CPU and precompile its header, on a graph that no model has."""
    return torch.compile(lambda x: x.cosh() * 3)(torch.ones(77))
