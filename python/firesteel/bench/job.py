"""One contender on one model. It runs in a process of its own."""

import importlib.metadata
import platform
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from .._compat.dynamo.measuring import backend_clock
from . import probes, workloads
from .contenders import prepare
from .records import FirstCall, Run, Verdict
from .timing import seconds_per_call
from .workloads import Call, Workload


class ModelJob:
    """Dynamo is imported before any clock starts, since every backend needs it."""

    def __init__(self, workload: Workload, training: bool, contender: str, device: str) -> None:
        self._workload, self._training = workload, training
        self._contender, self._device = contender, device
        self._compiled: Call = workload.model

    def machine(self) -> dict[str, str]:
        cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        processor = f"{cpu[1] if cpu else platform.machine()}, {torch.get_num_threads()} thread(s)"
        return {
            "device": torch.cuda.get_device_name() if self._device == "cuda" else processor,
            "Python": platform.python_version(),
            "torch": str(torch.__version__),
            "firesteel": importlib.metadata.version("firesteel"),
        }

    def first_call(self) -> FirstCall:
        with backend_clock() as in_backend:
            start = time.perf_counter()
            self._compiled = prepare(self._contender, self._workload.model)
            results = self._step(self._compiled)
            seconds = time.perf_counter() - start
        counts = probes.compiler_counts()
        if self._contender not in ("eager", "inductor-precompile") and not counts["graphs"]:
            raise RuntimeError("nothing was compiled")
        verdict = self._judge(results)
        return {"first_call": seconds, "backend": sum(in_backend), "counts": counts, **verdict}

    def settle(self) -> Run:
        """Make a later call, which may differ from the first, and measure its memory."""
        verdict = self._judge(self._step(self._compiled))
        peak = probes.peak_bytes(lambda: self._step(self._compiled), self._device)
        return {**verdict, "peak_bytes": peak, "seconds": []}

    def time(self, at_least: float) -> float:
        # Dynamo must not compile in a timed run.
        with torch.compiler.set_stance("fail_on_recompile"):
            return seconds_per_call(lambda: self._step(self._compiled), at_least)

    def _judge(self, results: probes.Results) -> Verdict:
        """Compare with eager. Compilers draw other random numbers, so dropout is turned off."""
        if (expected := self._eager_results()) is not None:
            return probes.compare(results, expected)
        with _in_eval_mode(self._workload.model):
            if (expected := self._eager_results()) is not None:
                return probes.compare(self._step(self._compiled), expected)
        return {"difference": None, "right": True}

    def _eager_results(self) -> probes.Results | None:
        """Run eagerly. None if that draws random numbers."""
        before = self._random_state()
        with torch.compiler.set_stance("force_eager"):  # Layers may be compiled in place.
            results = self._step(self._workload.model)
        return results if before.equal(self._random_state()) else None

    def _random_state(self) -> torch.Tensor:
        on_gpu = [torch.cuda.get_rng_state()] if self._device == "cuda" else []
        return torch.cat([torch.get_rng_state(), *on_gpu])

    def _step(self, call: Call) -> probes.Results:
        with torch.set_grad_enabled(self._training):
            outputs = self._workload.run(call)
        results = self._workload.finished(outputs, self._training)
        if self._device == "cuda":
            torch.cuda.synchronize()
        return results


def job_for(source: str, training: bool, contender: str, device: str | None) -> ModelJob:
    """Make the job for a model that is named as on the command line."""
    device = chosen_device(device)
    return ModelJob(workloads.load(source, training, device), training, contender, device)


def chosen_device(asked: str | None) -> str:
    if asked == "cuda" and not torch.cuda.is_available():
        raise RuntimeError("torch finds no GPU that it can use.")
    return asked or ("cuda" if torch.cuda.is_available() else "cpu")


@contextmanager
def _in_eval_mode(model: torch.nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
