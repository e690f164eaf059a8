"""The benchmark on a GPU: a deep Llama, memory-bound kernels, and more models while time lasts."""

import argparse
import importlib.util
import itertools
import json
import math
import os
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from firesteel.cli.timing import format_seconds, interleave
from firesteel.cli.worker import Worker, WorkerError

from ..harness.suites import MODES

_COMPILE_MODES = ("default", "reduce-overhead")
_ROUNDS, _SECONDS_A_ROUND = 5, 0.1
# With the package that each needs. None of them downloads anything.
_MODELS = {"llama": "transformers", "gpt2": "transformers", "vit": "timm", "convnext": "timm"}


class Measurements:
    def __init__(self, folder: Path, device: str, compilers: list[str]) -> None:
        self.folder, self.device, self.compilers = folder, device, compilers
        self.records: dict[str, Any] = {}
        self.failures = 0

    def model(self, name: str) -> None:
        """To fit in the time, all compile at once, each with empty caches. They run in turns."""
        contenders = [("eager", "default"), *itertools.product(self.compilers, _COMPILE_MODES)]
        cases = [(mode, *contender) for mode in MODES for contender in contenders]
        with ExitStack() as stack:
            workers = {c: stack.enter_context(Worker(self.folder / "-".join(c))) for c in cases}

            def first_call(case: tuple[str, ...]) -> Any:
                try:
                    workers[case].create(
                        f"{__package__}.jobs:GpuModelJob", self.device, name, *case
                    )
                    return workers[case].call("first_call")
                except WorkerError as error:
                    return error

            ready = []
            with ThreadPoolExecutor(max(len(os.sched_getaffinity(0)) - 2, 1)) as pool:
                for case, found in zip(cases, pool.map(first_call, cases)):
                    if self._record("/".join([name, *case, "cold"]), found):
                        ready.append(case)
            for mode in MODES:
                own = {}
                for case in (case for case in ready if case[0] == mode):
                    # One contender that fails on a later call must not cost the others' figures.
                    try:
                        own["/".join(case[1:])] = workers[case], workers[case].call("settle")
                    except WorkerError as error:
                        self._record("/".join([name, *case, "run"]), error)
                if own:
                    self._attempt(f"{name}/{mode}/run", partial(_timed, own))

    def kernels(self, most: int | None) -> None:
        with Worker(self.folder / "kernels") as worker:
            settings = self.device, ["eager", *self.compilers], _ROUNDS, _SECONDS_A_ROUND / 5
            worker.create(f"{__package__}.jobs:GpuKernelJob", *settings)
            for name in worker.call("names")[:most]:
                self._attempt(f"kernels/{name}", partial(worker.call, "kernel", name))

    def _attempt(self, key: str, measure: Any) -> None:
        try:
            self._record(key, measure())
        except WorkerError as error:
            self._record(key, error)

    def _record(self, key: str, found: Any) -> bool:
        if isinstance(found, WorkerError):
            found = {"error": str(found), "details": found.details[-4000:], "right": False}
        is_right = all(run["right"] for run in found.get("runs", {"": found}).values())
        self.failures += not is_right
        self.records[key] = found
        print(f"{key}: {_summary(found)}{'' if is_right else '. FAILED'}", flush=True)
        # Renamed into place, since this process may be stopped at any moment.
        unfinished = self.folder / "measured.partial"
        unfinished.write_text(json.dumps({"records": self.records}))
        unfinished.replace(self.folder / "measured.json")
        return "error" not in found


def _timed(settled: dict[str, tuple[Worker, Any]]) -> dict[str, Any]:
    runs = {name: verdict for name, (_, verdict) in settled.items()}
    timers = {name: partial(w.call, "time", _SECONDS_A_ROUND) for name, (w, _) in settled.items()}
    for name, seconds in interleave(timers, _ROUNDS).items():
        runs[name]["seconds"] = seconds
    return {"runs": runs}


def _summary(record: dict[str, Any]) -> str:
    if "error" in record:
        return record["error"]
    if "runs" not in record:
        return ", ".join(f"{k} {format_seconds(record[k])}" for k in ("first_call", "backend"))
    times = {name: statistics.median(run["seconds"]) for name, run in record["runs"].items()}
    text = ", ".join(f"{name} {format_seconds(seconds)}" for name, seconds in times.items())
    if "copy" in times:
        text += f"; firesteel has {times['copy'] / times['firesteel']:.0%} of a copy's bandwidth"
    return text


def main() -> int:
    models = [name for name, package in _MODELS.items() if importlib.util.find_spec(package)]
    if "llama" not in models:
        models.insert(0, f"{__package__}.llama:build")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for caches, and for measured.json")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--models", nargs="+", default=models)
    parser.add_argument("--seconds", type=float, default=math.inf, help="for the later models")
    parser.add_argument("--without-inductor", action="store_true")
    parser.add_argument("--kernels", type=int, help="how many (default: all)")
    options = parser.parse_args()
    compilers = ["firesteel"] if options.without_inductor else ["firesteel", "inductor"]
    measurements = Measurements(options.folder, options.device, compilers)
    first, *others = options.models
    start = time.monotonic()
    measurements.model(first)
    for_a_model = time.monotonic() - start
    measurements.kernels(options.kernels)
    for name in others:
        if time.monotonic() - start + for_a_model < options.seconds:
            measurements.model(name)
        else:
            print(f"{name}: left out, for lack of time", flush=True)
    return int(measurements.failures > 0)


if __name__ == "__main__":
    sys.exit(main())
