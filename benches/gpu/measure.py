"""The two stages that compare speeds. Contenders compile at once, and are then timed in turns."""

import argparse
import json
import os
import statistics
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from firesteel.bench.timing import format_seconds, interleave
from firesteel.bench.worker import Worker, WorkerError

from ..harness.runner import has_any
from .targets import summarise

_ROUNDS, _SECONDS_A_ROUND = 5, 0.04
_GRAPHS = "reduce-overhead"
_BOTH_MODES = ("default", _GRAPHS)
_LARGE = ("llama-1b", "gpt2", "resnet50", "bert", "t5", "vit")
# The cases of a wave are in the GPU's memory together. Those of the last are bound by launches.
_WAVES = (
    [f"{model}/training" for model in _LARGE],
    [f"{model}/inference" for model in _LARGE],
    ["llama-32/training", "llama-32/inference", "decoding/inference"],
)
CASES = [case for wave in _WAVES for case in wave]


class Entrant(NamedTuple):
    """One process. Only its first mode is compiled with empty caches."""

    case: str
    contender: str
    modes: tuple[str, ...]

    @property
    def key(self) -> str:
        return f"{self.case}/{self.contender}/{self.modes[0]}"


@dataclass
class Measurements:
    options: argparse.Namespace
    records: dict[str, Any] = field(default_factory=dict)
    failures: int = 0

    def models(self) -> None:
        for wave in _WAVES:
            cases = [case for case in wave if has_any(case, self.options.only)]
            entrants = [entrant for case in cases for entrant in self._entrants(case)]
            with ExitStack() as stack:
                workers = {e: stack.enter_context(self._worker(e.key)) for e in entrants}
                compiled = _at_once(lambda pair: self._compile(*pair), [*workers.items()])
                ready = {e: workers[e] for e, is_ready in zip(entrants, compiled) if is_ready}
                for case in cases:
                    own = {e: worker for e, worker in ready.items() if e.case == case}
                    self._attempt(f"{case}/run", partial(self._run, own))
                    for worker in own.values():
                        worker.close()

    def kernels(self) -> None:
        contenders = ["eager", "firesteel", *self.options.against]
        settings = self.options.device, contenders, _ROUNDS, _SECONDS_A_ROUND / 10
        count = max(len(os.sched_getaffinity(0)) // 2, 1)

        def compile_share(number: int) -> list[str]:
            workers[number].create(f"{__package__}.jobs:GpuKernelJob", *settings)
            names = [n for n in workers[number].call("names") if has_any(n, self.options.only)]
            prepare = partial(workers[number].call, "prepare")
            own = names[number::count]
            return [n for n in own if self._attempt(f"kernels/{n}", partial(prepare, n))]

        with ExitStack() as stack:
            workers = [stack.enter_context(self._worker(f"kernels/{n}")) for n in range(count)]
            for worker, names in zip(workers, _at_once(compile_share, range(count))):
                for name in names:
                    measure = partial(worker.call, "measure", name, self.options.profile)
                    self._attempt(f"kernels/{name}", measure)
                worker.close()

    def _entrants(self, case: str) -> list[Entrant]:
        """The peer's CUDA graphs are compiled only where launches decide, to fit in the time."""
        peers = [("default",), (_GRAPHS,)] if case in _WAVES[-1] else [("default",)]
        return [
            *[Entrant(case, peer, modes) for peer in self.options.against for modes in peers],
            *[Entrant(case, ours, _BOTH_MODES) for ours in ("firesteel", "firesteel.compile")],
        ]

    def _worker(self, key: str) -> Worker:
        return Worker(self.options.scratch / key.replace("/", "-"))

    def _compile(self, entrant: Entrant, worker: Worker) -> bool:
        def first_calls() -> dict[str, Any]:
            job = f"{__package__}.jobs:GpuModelJob"
            worker.create(job, self.options.device, *entrant.case.split("/"), entrant.contender)
            cold = worker.call("first_call", entrant.modes[0], None)
            dumps = self.options.out / "dumps" / f"{entrant.case}/{entrant.contender}"
            for mode in entrant.modes[1:]:
                worker.call("first_call", mode, str(dumps))
            return cold

        return self._attempt(f"{entrant.key}/cold", first_calls)

    def _run(self, workers: dict[Entrant, Worker]) -> dict[str, Any]:
        """Each mode of each entrant, and eager in the last one's process."""
        ways = {f"{e.contender}/{m}": (w, m) for e, w in workers.items() for m in e.modes}
        if workers:
            ways["eager"] = [*workers.values()][-1], "eager"
        runs = {}
        for name, (worker, mode) in ways.items():
            # One that fails on a later call must not cost the others' figures.
            try:
                runs[name] = worker.call("settle", mode)
            except WorkerError as error:
                self._record(f"{next(iter(workers)).case}/{name}/run", error)
        timers = {n: partial(ways[n][0].call, "time", ways[n][1], _SECONDS_A_ROUND) for n in runs}
        for name, seconds in interleave(timers, _ROUNDS).items() if timers else ():
            runs[name]["seconds"] = seconds
        for name in runs if self.options.profile else ():
            if name in ("firesteel/default", "inductor/default"):
                runs[name]["kernels"] = ways[name][0].call("profile", "default")
        return {"runs": runs}

    def _attempt(self, key: str, measure: Callable[[], dict[str, Any] | None]) -> bool:
        try:
            found = measure()
        except WorkerError as error:
            self._record(key, error)
            return False
        if found is not None:
            self._record(key, found)
        return True

    def _record(self, key: str, found: dict[str, Any] | WorkerError) -> None:
        if isinstance(found, WorkerError):
            found = {"error": str(found)[:300], "details": found.details[-6000:]}
        wrong = [name for name, run in found.get("runs", {}).items() if not run["right"]]
        self.failures += "error" in found or any(n.startswith("firesteel") for n in wrong)
        self.records[key] = found
        print(f"{key}: {_summary(found)}{f'. WRONG: {wrong}' if wrong else ''}", flush=True)
        # A line at a time, since this process may be stopped at any moment.
        with (self.options.out / f"{self.options.stage}.jsonl").open("a") as file:
            file.write(json.dumps({"key": key, **found}) + "\n")


def _at_once(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return list(pool.map(function, items))


def _summary(record: dict[str, Any]) -> str:
    if "error" in record:
        return f"FAILED. {record['error']}"
    if "runs" not in record:
        return ", ".join(f"{k} {format_seconds(record[k])}" for k in ("first_call", "backend"))
    times = {name: statistics.median(run["seconds"]) for name, run in record["runs"].items()}
    return ", ".join(f"{name} {format_seconds(seconds)}" for name, seconds in times.items())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=("models", "kernels"))
    parser.add_argument("out", type=Path, help="for results and dumps")
    parser.add_argument("scratch", type=Path, help="for caches")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--against", nargs="*", default=["inductor"])
    parser.add_argument("--only", nargs="*", default=[])
    parser.add_argument("--profile", action="store_true")
    measurements = Measurements(parser.parse_args())
    getattr(measurements, measurements.options.stage)()
    for name, ratio in summarise(measurements.records).items():
        print(f"{name}: {ratio:.2f}")
    return int(measurements.failures > 0)


if __name__ == "__main__":
    sys.exit(main())
