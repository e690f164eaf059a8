"""Fused kernels and tiny graphs. All contenders share this process, and its input tensors."""

import resource
import statistics
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from firesteel.bench import probes
from firesteel.bench.contenders import prepare
from firesteel.bench.timing import interleave, seconds_per_call

from .fused import KERNELS, Fused

LAUNCHES = 16
_MOST_FAULTS = 256  # In a usual turn. A fresh output of 1 MiB takes as many.


class KernelJob:
    def __init__(self, contenders: list[str], rounds: int, at_least: float) -> None:
        self._contenders = contenders
        self._rounds = rounds
        self._at_least = at_least
        self._kernels, self._device = KERNELS, "cpu"

    def names(self) -> list[str]:
        return list(self._kernels)

    def kernel(self, name: str) -> dict[str, Any]:
        torch.compiler.reset()
        steps, verdicts, facts = self._steps(name)
        return {**facts, "runs": self._time(steps, verdicts)}

    def _steps(self, name: str) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        """What to time for each contender and for a copy, whether each is right, and the sizes."""
        kernel = self._kernels[name]
        torch.manual_seed(0)
        make = partial(torch.randn, dtype=kernel.dtype, requires_grad=kernel.backward)
        inputs = [make(shape, device=self._device) for shape in kernel.shapes]
        tangent = torch.randn_like(kernel.function(*inputs))
        steps = {}
        for contender in self._contenders:
            call = prepare(contender, kernel.function, fullgraph=True, dynamic=False)
            steps[contender] = partial(_step, kernel, call, inputs, tangent)
        seen = _spread if kernel.random else lambda results: results
        expected = seen(_step(kernel, kernel.function, inputs, tangent))
        verdicts = {name: probes.compare(seen(step()), expected) for name, step in steps.items()}
        # The least that has to move: each input and each output once, and so for their gradients.
        traffic = sum(tensor.nbytes for tensor in (*inputs, tangent)) * (1 + kernel.backward)
        source = torch.ones(traffic // 8, device=self._device)
        copy = partial(torch.empty_like(source).copy_, source)
        return {**steps, "copy": copy}, verdicts, {"core": kernel.core, "bytes": traffic}

    def overhead(self) -> dict[str, Any]:
        """A graph of one kernel and a graph of many, each beside Dynamo with nothing to run."""
        torch.compiler.reset()
        steps: dict[str, Callable[[], object]] = {}
        verdicts = {}
        for graph, (function, inputs) in _tiny_graphs().items():
            expected = function(*inputs)
            idle = torch.compile(function, backend=partial(_idle_backend, expected), dynamic=False)
            steps[f"{graph}/dynamo"] = partial(idle, *inputs)
            for contender in self._contenders:
                name = f"{graph}/{contender}"
                # A copy of the code, so that no contender's guards are tried for another's call.
                own = type(function)(function.__code__.replace(), function.__globals__)
                steps[name] = partial(prepare(contender, own, dynamic=False), *inputs)
                verdicts[name] = probes.compare((steps[name](), []), (expected, []))
        return {"launches": LAUNCHES, "runs": self._time(steps, verdicts)}

    def _time(
        self, steps: Mapping[str, Callable[[], object]], verdicts: Mapping[str, Any]
    ) -> dict[str, Any]:
        faults: dict[str, list[int]] = {name: [] for name in steps}

        def turn(name: str) -> float:
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            seconds = seconds_per_call(steps[name], self._at_least)
            faults[name].append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
            return seconds

        readings = interleave({name: partial(turn, name) for name in steps}, self._rounds)
        for name, counts in faults.items():
            if statistics.median(counts) > _MOST_FAULTS:
                raise RuntimeError(f"{name} was timed on page faults, so the times do not compare")
        return {
            name: {"seconds": seconds, **verdicts.get(name, {"right": True})}
            for name, seconds in readings.items()
        }


def _step(
    kernel: Fused, call: Callable[..., Any], inputs: list[torch.Tensor], tangent: torch.Tensor
) -> probes.Results:
    output = call(*inputs)
    return [output], torch.autograd.grad(output, inputs, tangent) if kernel.backward else []


def _spread(results: probes.Results) -> probes.Results:
    return [output.std() for output in results[0]], []


def _idle_backend(results: list[torch.Tensor], *graph_and_inputs: Any) -> Callable[..., Any]:
    return lambda *args: results


def _tiny_graphs() -> dict[str, tuple[Any, list[torch.Tensor]]]:
    def one(x):
        return [x * 2 + 1]

    def many(x, weight):
        # A matmul between two pointwise ops keeps them apart in any compiler.
        for _ in range(LAUNCHES // 2):
            x = (x @ weight).relu()
        return [x]

    return {"one": (one, [torch.randn(8)]), "many": (many, [torch.randn(4, 4), torch.rand(4, 4)])}
