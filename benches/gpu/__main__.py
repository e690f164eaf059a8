"""Runs the GPU tests and the benchmark from a checkout, and writes the results to one file.

This process imports only the standard library, so that it can say what else is missing.
"""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from .targets import summarise

ROOT = Path(__file__).parents[2]

_REQUIRED = ("torch", "triton", "filelock", "numpy")
_OPTIONAL = {
    "pytest": "no test runs",
    "hypothesis": "the random kernels are not tested",
    "transformers": "the Llama is a plain PyTorch one of the same shape",
    "timm": "no vision model is timed",
    "llvmlite": "a graph that also computes on the CPU fails to compile",
}
_ASK_FOR_GPU = "import torch; print(torch.cuda.get_device_name())"
# Of the time allowed. The benchmark gets the rest.
_SHARE_FOR_TESTS = 0.3


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benches.gpu", description=__doc__)
    default = ROOT / "benches" / "results" / "gpu-check.json"
    parser.add_argument("--out", type=Path, default=default, help="default: %(default)s")
    parser.add_argument("--seconds", type=float, default=570, help="for all (default: %(default)s)")
    parser.add_argument("--only", choices=("tests", "benchmark"))
    options = parser.parse_args()
    end = time.monotonic() + options.seconds

    if lacking := missing_essentials():
        print("gpu-check cannot run:", *lacking, sep="\n  ", file=sys.stderr)
        return 2
    absent = {name: effect for name, effect in _OPTIONAL.items() if not _has(name)}
    for name, effect in absent.items():
        print(f"{name} is not installed, so {effect}.", flush=True)
    with tempfile.TemporaryDirectory(prefix="firesteel-gpu-") as folder:
        scratch = Path(folder)
        environment = environment_in(scratch)
        status, gpu = run(["-c", _ASK_FOR_GPU], environment, options.seconds)
        if status != 0:
            print(f"gpu-check cannot run: torch finds no GPU.\n  {_last(gpu)}", file=sys.stderr)
            return 2
        versions = {name: importlib.metadata.version(name) for name in ("torch", "triton")}
        results: dict[str, Any] = {"gpu": _last(gpu), **versions, "missing": absent}
        if options.only != "benchmark" and "pytest" not in absent:
            share = 1 if options.only else _SHARE_FOR_TESTS
            results["tests"] = _tests(environment, share * (end - time.monotonic()))
            _save(options.out, results)
        if options.only != "tests":
            results["benchmark"] = _benchmark(environment, scratch, end - time.monotonic())
    _save(options.out, results)
    print(f"The results are in {options.out}")
    parts = [*results.get("tests", {}).values(), results.get("benchmark", {"status": 0})]
    return int(any(part["status"] != 0 for part in parts))


def missing_essentials() -> list[str]:
    lacking = [f"{name} is not installed." for name in _REQUIRED if not _has(name)]
    if not any((ROOT / "python" / "firesteel").glob("_core*.so")):
        lacking.append(
            "python/firesteel/_core.abi3.so is missing. `make setup` builds it anywhere."
        )
    return lacking


def environment_in(scratch: Path) -> dict[str, str]:
    """Makes the checkout importable, and lets torch find the backend by name."""
    if not importlib.metadata.entry_points(group="torch_dynamo_backends", name="firesteel"):
        record = scratch / "firesteel-0.dist-info"
        record.mkdir()
        (record / "METADATA").write_text("Metadata-Version: 2.1\nName: firesteel\nVersion: 0\n")
        entry = "[torch_dynamo_backends]\nfiresteel = firesteel.backend:backend\n"
        (record / "entry_points.txt").write_text(entry)
    path = [ROOT / "python", ROOT, scratch, *filter(None, [os.environ.get("PYTHONPATH")])]
    return {
        **{name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"},
        "PYTHONPATH": os.pathsep.join(map(str, path)),
        "PYTHONUNBUFFERED": "1",
        "FIRESTEEL_CACHE_DIR": str(scratch / "cache"),
    }


def run(args: list[str], environment: dict[str, str], seconds: float) -> tuple[int | str, str]:
    """Python's exit status, or "out of time", and what it printed."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            [sys.executable, *args],
            cwd=ROOT,
            env=environment,
            stdout=log,
            stderr=log,
            process_group=0,
        )
        status: int | str = "out of time"
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                status = process.wait(max(seconds, 0))
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # With the workers that it started.
            process.wait()
        log.seek(0)
        return status, log.read()


def _tests(environment: dict[str, str], seconds: float) -> dict[str, Any]:
    """A process for each file, since a failed assert on the GPU spoils the rest of its process."""
    files = sorted(p for p in (ROOT / "tests").rglob("test_*.py") if "mark.gpu" in p.read_text())
    if not _has("hypothesis"):
        files = [path for path in files if "hypothesis" not in path.read_text()]

    def test(path: Path) -> dict[str, Any]:
        args = [
            "-m",
            "pytest",
            "-m",
            "gpu",
            "-v",
            "--tb=short",
            "-p",
            "no:cacheprovider",
            str(path),
        ]
        status, output = run(args, environment | {"OMP_NUM_THREADS": "1"}, seconds)
        print(
            f"{path.relative_to(ROOT)}: {status or 'passed'}. {_last(output).strip('= ')}",
            flush=True,
        )
        return {"status": status, "output": output.splitlines()}

    with ThreadPoolExecutor(len(files)) as pool:
        return {str(p.relative_to(ROOT)): found for p, found in zip(files, pool.map(test, files))}


def _benchmark(environment: dict[str, str], scratch: Path, seconds: float) -> dict[str, Any]:
    """With whatever was measured before time ran out."""
    args = ["-m", "benches.gpu.measure", str(scratch), f"--seconds={seconds}"]
    status, output = run(args, environment, seconds)
    print(output, f"benchmark: {status or 'finished'}", sep="")
    path = scratch / "measured.json"
    measured = json.loads(path.read_text()) if path.exists() else {}
    ratios = summarise(measured.get("records", {}))
    for name, ratio in ratios.items():
        print(f"{name}: {ratio:.2f}")
    return {"status": status, "ratios": ratios, "output": output.splitlines(), **measured}


def _has(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def _last(output: str) -> str:
    return output.strip().rpartition("\n")[2]


def _save(path: Path, results: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    sys.exit(main())
