"""The harness's jobs on a device, whose work has to be waited for."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from firesteel.cli.timing import interleave

from ..harness.fused import KERNELS, LARGE, MATRIX, ROW
from ..harness.kernel_job import KernelJob
from ..harness.model_job import ModelJob

# Makes a matrix several times the size of an H100's cache, and a launch's overhead small beside it.
_MORE_ROWS = 32
_WARM_UPS = 3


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


class GpuModelJob(ModelJob):
    def __init__(self, device: str, model: str, mode: str, contender: str, setting: str) -> None:
        with torch.device(device):
            super().__init__(model, mode, contender)
        self._device, self._settings = device, {"mode": setting}

    def settle(self) -> dict[str, Any]:
        """The result that is judged comes from a replay, if there are CUDA graphs."""
        for _ in range(_WARM_UPS):
            self._step(self._compiled)
        return self._compare(self._step(self._compiled))

    def time(self, at_least: float) -> float:
        with torch.compiler.set_stance("fail_on_recompile"):
            return seconds_on(self._device, lambda: self._step(self._compiled), at_least)


class GpuKernelJob(KernelJob):
    def __init__(self, device: str, *settings: Any) -> None:
        super().__init__(*settings)
        self._device = device
        tall = (MATRIX[0] * (1 if device == "cpu" else _MORE_ROWS), MATRIX[1])
        self._kernels = {
            name: replace(kernel, shapes=tuple(tall if s == MATRIX else s for s in kernel.shapes))
            for name, kernel in KERNELS.items()
            if set(kernel.shapes) <= {MATRIX, ROW, LARGE}
        }

    def _time(
        self, steps: Mapping[str, Callable[[], object]], verdicts: Mapping[str, Any]
    ) -> dict[str, Any]:
        timers = {n: partial(seconds_on, self._device, s, self._at_least) for n, s in steps.items()}
        return {
            name: {"seconds": seconds, **verdicts.get(name, {"right": True})}
            for name, seconds in interleave(timers, self._rounds).items()
        }
