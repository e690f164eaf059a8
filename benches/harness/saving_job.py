"""Makes a model's file, and serves it. Each of these runs in a process of its own."""

import ctypes
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

from firesteel.bench.timing import seconds_per_call

FILES = {
    "firesteel": "model.firesteel",
    "aotinductor": "model.pt2",
    "onnxruntime": "model.onnx",
    "openvino": "model.onnx",
}


class Logits(nn.Module):
    """A workload's model as all contenders can take it: one tensor in, and one out."""

    def __init__(self, name: str, batch: int | None = None) -> None:
        super().__init__()
        from . import models

        workload, calls = models.build(name, training=False), []
        output = torch.empty(0)
        output.logits = None
        workload.run(lambda *args, **settings: calls.append((args, settings)) or output)
        ((args, self.settings),) = calls
        self.model = workload.model
        self.example = args[0] if args else self.settings.pop("input_ids")
        if batch:
            self.example = torch.stack([self.example[0].roll(at) for at in range(batch)])
        self.eval()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        output = self.model(x, **self.settings)
        return output if isinstance(output, torch.Tensor) else output[0]


class Maker:
    def __init__(self, model: str, contender: str, folder: Path, batch: int | None = None) -> None:
        import torch._dynamo  # noqa: F401  As in the other benchmarks, the clock starts after this.

        self._model, self._contender, self._folder = Logits(model, batch), contender, folder

    @torch.no_grad()
    def make(self) -> dict[str, float]:
        model, x = self._model, self._model.example
        torch.save((x, model(x)), self._folder / "example")
        path, start = self._folder / FILES[self._contender], time.perf_counter()
        if self._contender == "firesteel":
            import firesteel

            firesteel.save(model, path, (x,))
        elif self._contender == "aotinductor":
            from torch._inductor import aoti_compile_and_package, config

            config.freezing = True
            aoti_compile_and_package(torch.export.export(model, (x,)), package_path=str(path))
        else:
            torch.onnx.export(model, (x,), path, input_names=["x"], verbose=False)
        return {
            "making": time.perf_counter() - start,
            "file": sum(part.stat().st_size for part in self._folder.glob("model.*")),
            "weights": sum(weight.nbytes for weight in model.parameters()),
        }


class Server:
    def __init__(self, contender: str, folder: Path) -> None:
        self._contender, self._path = contender, str(folder / FILES[contender])
        self._x, self._expected = torch.load(folder / "example")

    def start(self) -> dict[str, float]:
        """Times the imports, the load and the first call, and finds the memory that calls keep."""
        before, start = _private_bytes(), time.perf_counter()
        self._call = self._load()
        result = self._call(self._x)
        seconds = time.perf_counter() - start
        _require_close(result, self._expected)
        del result
        steady = statistics.median(self.time(0) for _ in range(5))
        private = _private_bytes() - before
        # What is freed, such as activations, but that the allocator has yet to give back.
        ctypes.CDLL(None).malloc_trim(0)
        held = _private_bytes() - before
        return {"start": seconds - steady, "private": private, "held": held}

    def prepare(self) -> None:
        self._call = self._load()
        _require_close(self._call(self._x), self._expected)

    def time(self, at_least: float) -> float:
        return seconds_per_call(lambda: self._call(self._x), at_least)

    def _load(self) -> Callable[[torch.Tensor], torch.Tensor]:
        if self._contender == "firesteel":
            import firesteel

            return firesteel.load(self._path)
        if self._contender == "aotinductor":
            from torch._inductor import aoti_load_package

            return aoti_load_package(self._path)
        return (_openvino if self._contender == "openvino" else _onnxruntime)(self._path)


class Frozen:
    def __init__(self, model: str, batch: int | None = None) -> None:
        import firesteel

        self._model = Logits(model, batch)
        self._compiled = firesteel.compile(self._model, options={"freeze": True})
        self.time(0)

    @torch.no_grad()
    def check(self, folder: Path) -> None:
        """Compares with what eager gave when the file in `folder` was made."""
        x, expected = torch.load(folder / "example")
        _require_close(self._compiled(x), expected)

    @torch.no_grad()
    def time(self, at_least: float) -> float:
        return seconds_per_call(lambda: self._compiled(self._model.example), at_least)


def _onnxruntime(path: str) -> Callable[[torch.Tensor], torch.Tensor]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Idle, its threads would spin on the cores that another contender is being timed on.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options)
    return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


def _openvino(path: str) -> Callable[[torch.Tensor], torch.Tensor]:
    sys.modules["openvino_telemetry"] = None  # Otherwise the import reports to its makers.
    import openvino

    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",  # It would take bfloat16 where the CPU has that.
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
    }
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda x: torch.from_numpy(
        request.infer([x.numpy()], share_inputs=True, share_outputs=True)[0]
    )


def _require_close(result: torch.Tensor, expected: torch.Tensor) -> None:
    if not (result - expected).abs().max() < 1e-3 * expected.abs().max():
        raise RuntimeError("the result is not eager's")


def _private_bytes() -> int:
    """Counts the memory that no other process shares."""
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith("Private_"))
