"""`firesteel doctor`: what is installed, what it runs on, and what is wrong."""

import importlib.metadata
import os
import platform
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from rich.filesize import decimal

from ..bench.worker import Worker, WorkerError
from ..cache import open_store

_VECTOR_FEATURES = ("sse2", "avx", "avx2", "fma", "f16c", "avx512f", "avx512bf16", "neon", "sve")
_NEED_TORCH = ("CPU", "threads", "compile")


def run() -> int:
    """Print each check's finding, and return the exit status: 1 if anything is wrong."""
    checks: dict[str, Callable[[], str]] = {
        "firesteel": _firesteel,
        "Python": platform.python_version,
        "torch": _torch,
        "llvmlite": _llvmlite,
        "Triton": lambda: _triton_version() or "not installed; only GPUs need it",
        "CPU": _cpu,
        "threads": _threads,
        "GPU": _gpu,
        "cache": _cache,
        "compile": _compile,
    }
    wrong = []
    for name, check in checks.items():
        try:
            skipped = "torch" in wrong and name in _NEED_TORCH
            found = "not checked without a supported torch" if skipped else check()
        except Exception as error:
            wrong.append(name)
            found = f"PROBLEM: {error}"
        print(f"{name:10} {found}", flush=True)
    print(f"\nSomething is wrong with: {', '.join(wrong)}." if wrong else "\nNothing is wrong.")
    return 1 if wrong else 0


def _firesteel() -> str:
    try:
        importlib.import_module("firesteel._core")
    except ImportError as error:
        raise RuntimeError(f"the Rust extension does not load ({error}). Reinstall.") from None
    return importlib.metadata.version("firesteel")


def _torch() -> str:
    import torch

    from .._compat.versions import check_torch_version

    check_torch_version(torch.__version__)
    return torch.__version__


def _llvmlite() -> str:
    import llvmlite.binding

    return f"{llvmlite.__version__} (LLVM {'.'.join(map(str, llvmlite.binding.llvm_version_info))})"


def _triton_version() -> str | None:
    return next((found.version for found in importlib.metadata.distributions(name="triton")), None)


def _cpu() -> str:
    import llvmlite.binding

    from ..targets.llvm.isa import host

    cpu = host()
    features = llvmlite.binding.get_host_cpu_features()
    present = " ".join(name for name in _VECTOR_FEATURES if features.get(name))
    return f"{platform.machine()} {cpu.tuned_for} ({present}); vectors of {cpu.lanes} float32"


def _threads() -> str:
    import torch

    from .._compat.native import address_of

    if address_of("GOMP_parallel") is None:
        raise RuntimeError("this torch has no OpenMP, so generated kernels run on one thread.")
    return f"{torch.get_num_threads()}, from torch's OpenMP pool"


def _gpu() -> str:
    import torch

    if not torch.cuda.is_available():
        return "none that torch can use"
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    found = ", ".join(f"{gpu.name} (sm_{gpu.major}{gpu.minor})" for gpu in gpus)
    if _triton_version() is None:
        raise RuntimeError(f"{found} needs Triton. Install it with: pip install triton")
    if not any(shutil.which(name) for name in (os.environ.get("CC", "gcc"), "clang")):
        raise RuntimeError(
            f"on {found}, Triton needs a C compiler to launch kernels of your own. "
            "Install gcc, or set CC."
        )
    return found


def _cache() -> str:
    store = open_store()
    try:
        folder = store.located()
        nearest = next(path for path in (folder, *folder.parents) if path.exists())
        tempfile.TemporaryFile(dir=nearest).close()
        usage = store.usage()
    except OSError as error:
        raise RuntimeError(store.explain(error)) from None
    return f"{store.folder}: {usage.entries} entries, {decimal(usage.bytes)}"


def _compile() -> str:
    # In a process of its own, so that bad machine code is a finding and not the end of the report.
    with tempfile.TemporaryDirectory() as folder, Worker(Path(folder)) as worker:
        try:
            worker.create(f"{__name__}:_compiled_devices")
            devices = worker.call("copy")
        except WorkerError as error:
            raise RuntimeError(f"a small function does not compile and run: {error}") from None
    return f"a small function matches eager on {' and '.join(devices)}"


def _compiled_devices() -> list[str]:
    import torch

    def function(x: torch.Tensor) -> torch.Tensor:
        return (x.tanh() * 2).softmax(-1)

    devices = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    for device in devices:
        x = torch.randn(5, 37, device=device)
        torch.testing.assert_close(torch.compile(function, backend="firesteel")(x), function(x))
    return devices
