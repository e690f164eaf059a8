"""Checks firesteel on a GPU from a checkout, in stages that go on after a failure.

This process imports only the standard library, so that it can say what else is missing.
"""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]

# The most telling come first. Each has the packages that it needs beside `_REQUIRED`.
STAGES = {
    "tests": ("pytest", "xdist", "hypothesis", "transformers"),
    "models": ("transformers", "timm"),
    "operators": ("expecttest",),
    "kernels": (),
}
_REQUIRED = ("torch", "triton", "filelock", "numpy")
_UNWANTED = ("TRITON_INTERPRET", "PYTHONDONTWRITEBYTECODE")
_DESCRIBE = """
import sys, torch, triton
name = torch.cuda.get_device_name() if sys.argv[1] == "cuda" else "A rehearsal on the CPU"
print(f"{name}, torch {torch.__version__}, Triton {triton.__version__}")
"""
# For a stage that watches the clock itself to sum up.
_SECONDS_TO_FINISH = 20


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benches.gpu", description=__doc__)
    add = parser.add_argument
    add("stages", nargs="*", metavar="stage", help=f"of {', '.join(STAGES)} (default: all)")
    add("--out", type=Path, default=ROOT / "benches/results/gpu", help="default: %(default)s")
    add("--seconds", type=int, default=540, help="for each stage (default: %(default)s)")
    add("--only", nargs="+", default=[], help="parts of the names of what to run")
    add("--without-inductor", action="store_true", help="in the models and the kernels")
    add("--profile", action="store_true", help="record the time of each kernel")
    add("--rehearse", action="store_true", help="run on the CPU, at tiny sizes")
    options = parser.parse_args()
    if unknown := set(options.stages) - set(STAGES):
        parser.error(f"there is no stage {unknown.pop()!r}")
    options.device = "cpu" if options.rehearse else "cuda"
    options.out = options.out.absolute()
    return options


def main() -> int:
    options = parse()
    if lacking := missing_essentials():
        print("gpu-check cannot run:", *lacking, sep="\n  ", file=sys.stderr)
        return 2
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="firesteel-gpu-") as folder:
        environment, machine = environment_in(Path(folder)), options.out / "machine.txt"
        if run(["-c", _DESCRIBE, options.device], environment, options.seconds, machine) != 0:
            print(
                f"gpu-check cannot run: torch finds no GPU.\n  {_tail(machine, 1)}", file=sys.stderr
            )
            return 2
        print(_tail(machine, 1), flush=True)
        stages = options.stages or STAGES
        passed = [_run_stage(stage, options, environment, Path(folder)) for stage in stages]
    print(f"The results are in {options.out}")
    return int(not all(passed))


def _run_stage(
    stage: str, options: argparse.Namespace, environment: dict[str, str], scratch: Path
) -> bool:
    if absent := [package for package in STAGES[stage] if not _has(package)]:
        print(f"=== {stage}: cannot run without {', '.join(absent)}", flush=True)
        return False
    log, start = options.out / f"{stage}.log", time.monotonic()
    (options.out / f"{stage}.jsonl").unlink(missing_ok=True)
    status = run(command_for(stage, options, scratch), environment, options.seconds, log)
    verdict = {0: "passed", None: "ran out of time"}.get(status, "FAILED")
    print(
        f"{_tail(log, 40)}\n=== {stage}: {verdict} in {time.monotonic() - start:.0f} s", flush=True
    )
    return status == 0


def command_for(stage: str, options: argparse.Namespace, scratch: Path) -> list[str]:
    """Python's arguments. Each command writes its results as it goes."""
    device, only = ["--device", options.device], options.only
    if stage == "tests":
        marked = [p for p in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.gpu" in p.read_text()]
        return [
            *("-m", "pytest", "-m", "gpu", "-v", "--tb=short", "-p", "no:cacheprovider", "-rfE"),
            *("--numprocesses", str(len(os.sched_getaffinity(0))), "--dist", "worksteal"),
            *("--max-worker-restart=100", f"--failures={options.out / 'tests.jsonl'}"),
            *("--durations=5", "-k", " or ".join(only), *["--rehearse"] * options.rehearse),
            *map(str, marked),
        ]
    if stage == "operators":
        return [
            *("-m", "tests.conformance", *[f"*{part}*" for part in only], *device),
            *("--source", "op", "--dtype", "float32", "bfloat16", "--shapes", "static"),
            *("--samples", "2", "--timeout", "60", f"--results={options.out / 'operators.jsonl'}"),
            f"--seconds={max(options.seconds - _SECONDS_TO_FINISH, 1)}",
        ]
    return [
        *("-m", "benches.gpu.measure", stage, str(options.out), str(scratch), *device),
        *("--only", *only, *["--against"] * options.without_inductor),
        *["--profile"] * options.profile,
    ]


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
        **{name: value for name, value in os.environ.items() if name not in _UNWANTED},
        "PYTHONPATH": os.pathsep.join(map(str, path)),
        "PYTHONUNBUFFERED": "1",
        "OMP_NUM_THREADS": "1",  # There is a process for each core.
        "FIRESTEEL_CACHE_DIR": str(scratch / "cache"),
    }


def run(args: list[str], environment: dict[str, str], seconds: float, log: Path) -> int | None:
    """Python's exit status, or None if it ran out of time."""
    with log.open("wb") as file:
        process = subprocess.Popen(
            [sys.executable, *args],
            cwd=ROOT,
            env=environment,
            stdout=file,
            stderr=file,
            process_group=0,
        )
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # With the workers that it started.
        process.wait()


def _has(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def _tail(log: Path, lines: int) -> str:
    return "\n".join(log.read_text(errors="replace").splitlines()[-lines:])


if __name__ == "__main__":
    sys.exit(main())
