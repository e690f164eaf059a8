"""The jobs that run on the device, each in a process of its own."""

import math
import os
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch._dynamo  # The clock starts after this import. Later ones count.

from firesteel._compat.dynamo.measuring import backend_clock
from firesteel.bench import probes
from firesteel.bench.contenders import prepare
from firesteel.bench.timing import interleave

from ..harness.kernel_job import KernelJob
from . import kernels, models

_WARM_UPS = 3
# How many times as far from a float32 run as eager's results a contender's may be.
_FARTHEST = 3


def seconds_on(device: str, step: Callable[[], object], at_least: float) -> float:
    """Calls are queued back to back, and the clock stops when the last has run.

    Their number is fixed first: queueing for `at_least` could leave the device far more to do.
    """
    wait = torch.get_device_module(device).synchronize

    def mean_over(calls: int) -> float:
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            step()
        wait()
        return (time.perf_counter() - start) / calls

    return mean_over(math.ceil(at_least / mean_over(1)))


def kernel_times(device: str, step: Callable[[], object]) -> list[tuple[str, int, float]]:
    """Of one step: each kernel's name, launches and microseconds, the costliest first."""
    activity = getattr(torch.profiler.ProfilerActivity, device.upper())
    with torch.profiler.profile(activities=[activity]) as profile:
        step()
        torch.get_device_module(device).synchronize()
    spans = defaultdict(list)
    for event in profile.profiler.kineto_results.events():
        if event.device_type().name == device.upper():
            spans[event.name()[:120]].append(event.duration_ns() / 1e3)
    rows = [(name, len(each), round(sum(each), 1)) for name, each in spans.items()]
    return sorted(rows, key=lambda row: -row[2])


class GpuModelJob:
    """One contender on one model under bfloat16 autocast, in each of its modes and in eager."""

    def __init__(self, device: str, model: str, task: str, contender: str) -> None:
        self._device, self._training, self._contender = device, task == "training", contender
        with torch.device(device):
            self._workload = models.build(model, self._training, shrunk=device == "cpu")
        self._dtype = next(self._workload.model.parameters()).dtype
        self._calls: dict[str, Callable[..., Any]] = {"eager": self._workload.model}
        self._step("eager")  # No contender is charged for starting CUDA's libraries.
        self.rest()

    def first_call(self, mode: str, dump_folder: str | None) -> dict[str, Any]:
        if dump_folder:
            os.environ["FIRESTEEL_DUMP_DIR"] = dump_folder
        with backend_clock() as in_backend:
            start = time.perf_counter()
            self._calls[mode] = prepare(self._contender, self._workload.model, mode=mode)
            self._step(mode)
            torch.get_device_module(self._device).synchronize()
            seconds = time.perf_counter() - start
        self.rest()
        counts = probes.compiler_counts()
        if not counts["graphs"]:
            raise RuntimeError("nothing was compiled")
        return {"first_call": seconds, "backend": sum(in_backend), "counts": counts}

    def settle(self, mode: str) -> dict[str, Any]:
        """Warms up, then judges a step, which is a replay if there are CUDA graphs."""
        held = self._bytes("memory_reserved")
        for _ in range(_WARM_UPS):
            self._step(mode)
        self.rest()
        pools, before = self._bytes("memory_reserved") - held, self._bytes("memory_allocated")
        self._bytes("reset_peak_memory_stats")
        results = self._step(mode)
        peak = self._bytes("max_memory_allocated") - before
        exact = self._step("eager", autocast=False)
        ours = _errors(results, exact)
        del results
        verdict = _verdict(ours, _errors(self._step("eager"), exact), self._dtype)
        del exact
        self.rest()
        return {**verdict, "peak_bytes": peak, "pool_bytes": pools}

    def time(self, mode: str, at_least: float) -> float:
        with torch.compiler.set_stance("fail_on_recompile"):
            return seconds_on(self._device, partial(self._step, mode), at_least)

    def profile(self, mode: str) -> list[tuple[str, int, float]]:
        return kernel_times(self._device, partial(self._step, mode))

    def rest(self) -> None:
        """Leaves the memory that it does not need to the other processes."""
        self._bytes("empty_cache")

    def _bytes(self, query: str) -> int:
        return (self._device == "cuda" and getattr(torch.cuda, query)()) or 0

    def _step(self, mode: str, autocast: bool = True) -> probes.Results:
        enabled = autocast and self._dtype is torch.float32
        with (
            torch.autocast(self._device, torch.bfloat16, enabled),
            torch.set_grad_enabled(self._training),
        ):
            outputs = self._workload.run(self._calls[mode])
        return self._workload.finished(outputs, self._training)


def _errors(results: probes.Results, exact: probes.Results) -> list[tuple[float, float]]:
    """For each tensor, its distance from the exact one, and that one's norm."""
    found = []
    for got, want in zip([*results[0], *results[1]], [*exact[0], *exact[1]], strict=True):
        if got is None or want is None:
            found.append((0.0 if got is want else math.inf, 0.0))
        else:
            want = want.detach().float()
            found.append(((got.detach() - want).norm().item(), want.norm().item()))
    return found


def _verdict(
    ours: list[tuple[float, float]], eager: list[tuple[float, float]], dtype: torch.dtype
) -> dict[str, Any]:
    """With bfloat16 weights, the exact results are eager's own, and a few roundings are allowed."""
    share = torch.finfo(torch.bfloat16).eps * (0.25 if dtype is torch.float32 else 2)
    # Some gradients are zero but for rounding, such as that of attention's key bias.
    floor = 1e-6 * max(norm for _, norm in eager)
    ratios = [a / max(b, share * norm, floor) for (a, _), (b, norm) in zip(ours, eager)]
    return {"error_over_eagers": max(ratios), "right": all(r <= _FARTHEST for r in ratios)}


class GpuKernelJob(KernelJob):
    def __init__(self, device: str, *settings: Any) -> None:
        super().__init__(*settings)
        self._device, self._kernels = device, kernels.sized_for(device)
        self._prepared: dict[str, Any] = {}

    def prepare(self, name: str) -> None:
        """Compiling is apart from timing, so that several processes can do it at once."""
        self._prepared[name] = self._steps(name)
        if self._device == "cuda":
            torch.cuda.empty_cache()

    def measure(self, name: str, profiles: bool) -> dict[str, Any]:
        steps, verdicts, facts = self._prepared.pop(name)
        runs = self._time(steps, verdicts)
        for contender in self._contenders if profiles else ():
            runs[contender]["kernels"] = kernel_times(self._device, steps[contender])
        return {**facts, "runs": runs}

    def _time(
        self, steps: Mapping[str, Callable[[], object]], verdicts: Mapping[str, Any]
    ) -> dict[str, Any]:
        timers = {n: partial(seconds_on, self._device, s, self._at_least) for n, s in steps.items()}
        return {
            name: {"seconds": seconds, **verdicts.get(name, {"right": True})}
            for name, seconds in interleave(timers, self._rounds).items()
        }
