"""Takes the measurements, each compile in a fresh process."""

import compileall
import importlib.util
import shutil
import statistics
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from urllib.parse import quote

from firesteel.bench import comparison
from firesteel.bench.contenders import is_inductor
from firesteel.bench.timing import format_seconds
from firesteel.bench.worker import Worker, WorkerError

from .results import Record, Results
from .suites import CACHES, RUN, Need

ROOT = Path(__file__).parents[2]

# Keeps freed memory in the process. Otherwise a kernel's time is mostly its output's page faults.
_KEEP_MEMORY = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
    # Cached scraps beside a freed aligned block would keep it from serving the next such request.
    "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0",
}


@dataclass
class Runner:
    results: Results
    rounds: int
    seconds_a_round: float
    doing: Callable[[str], None]
    done: Callable[[str], None]
    failures: int = 0

    def measure_model(self, needs: Sequence[Need]) -> None:
        """All `needs` are of one model and mode. The process that compiled is the one timed."""
        with ExitStack() as stack:
            ready: dict[Need, Worker] = {}
            for contender in dict.fromkeys(need.contender for need in needs):
                wanted = {need.what for need in needs if need.contender == contender}
                run = needs[0]._replace(contender=contender, what=RUN)
                caches = [cache for cache in CACHES if cache in wanted]
                try:
                    for cache in caches or [None]:
                        if run in ready:
                            ready.pop(run).close()
                        ready[run] = self._first_call(run, cache, stack)
                    if RUN not in wanted:
                        ready.pop(run).close()
                except WorkerError as error:
                    self._failed("/".join(run[:3]), error)
            if ready:
                self._time(ready)

    def measure_kernels(self, contenders: list[str], matching: Sequence[str]) -> None:
        with self._kernel_worker(contenders) as worker:
            for name in worker.call("names"):
                if has_any(name, matching) and f"kernels/{name}" not in self.results.records:
                    self._measure(f"kernels/{name}", partial(worker.call, "kernel", name))

    def measure_overhead(self, contenders: list[str]) -> None:
        if "overhead" not in self.results.records:
            with self._kernel_worker(contenders) as worker:
                self._measure("overhead", partial(worker.call, "overhead"))

    def _first_call(self, need: Need, cache: str | None, stack: ExitStack) -> Worker:
        """With no `cache` named, any will do."""
        folder = self._folder("/".join(need[:3]))
        if cache in ("cold", "primed") and folder.exists():
            shutil.rmtree(folder)
        if cache != "cold" and is_inductor(need.contender):
            self._prime(folder)
        self.doing(need._replace(what=cache or "setting up").key)
        job = f"{__package__}.jobs:model_job", *need[:3]
        worker, record = comparison.first_call(partial(start_worker, folder), job, cache == "warm")
        stack.enter_context(worker)
        if cache:
            first, backend = map(format_seconds, (record["first_call"], record["backend"]))
            key = need._replace(what=cache).key
            self._record(key, record, f"first call {first}, backend {backend}", record["right"])
        return worker

    def _time(self, workers: dict[Need, Worker]) -> None:
        case = "/".join(next(iter(workers))[:2])
        self.doing(f"{case}: timing")
        try:
            named = {need.contender: worker for need, worker in workers.items()}
            runs = comparison.timed_runs(named, self.rounds, self.seconds_a_round)
        except WorkerError as error:
            self._failed(f"{case}/{RUN}", error)
        else:
            self._record_runs(f"{case}/{RUN}", {"runs": runs})

    def _kernel_worker(self, contenders: list[str]) -> Worker:
        folder = self._folder("kernels")
        if any(map(is_inductor, contenders)):
            self._prime(folder)
        worker = start_worker(folder, **_KEEP_MEMORY)
        # Short calls need more rounds, and shorter ones, for the same spread.
        settings = 3 * self.rounds, self.seconds_a_round / 10
        worker.create(f"{__package__}.kernel_job:KernelJob", contenders, *settings)
        return worker

    def _measure(self, key: str, measure: Callable[[], Record]) -> None:
        self.doing(key)
        try:
            self._record_runs(key, measure())
        except WorkerError as error:
            self._failed(key, error)

    def _prime(self, folder: Path) -> None:
        """Unless `folder` is in use, give it Inductor's precompiled header and its CPU checks."""
        if folder.exists():
            return
        primer = self._folder("primer")
        if not (primer / "ready").exists():
            self.doing("Inductor's header and CPU checks")
            with start_worker(primer) as worker:
                worker.create(f"{__package__}.jobs:prime_inductor")
            (primer / "ready").touch()
        shutil.copytree(primer / "inductor", folder / "inductor")
        (folder / "tmp").symlink_to(primer / "tmp")

    def _folder(self, name: str) -> Path:
        return self.results.folder / "caches" / quote(name, safe="").replace("%2F", "-")

    def _record_runs(self, key: str, record: Record) -> None:
        runs = record["runs"]
        summary = ", ".join(
            f"{name} {format_seconds(statistics.median(run['seconds']))}"
            for name, run in runs.items()
        )
        self._record(key, record, summary, all(run["right"] for run in runs.values()))

    def _record(self, key: str, record: Record, summary: str, right: bool) -> None:
        self.results.put(key, record)
        self.failures += not right
        self.done(f"{key}: {summary}{'' if right else '. WRONG RESULT'}")

    def _failed(self, key: str, error: WorkerError) -> None:
        self.failures += 1
        self.done(f"{key} FAILED: {error}\n{error.details[-2000:]}")


def has_any(name: str, parts: Sequence[str]) -> bool:
    """With no `parts`, every name passes."""
    return not parts or any(part.lower() in name.lower() for part in parts)


def compile_bytecode() -> None:
    """Otherwise the first contender to import a module would pay for compiling it."""
    for package in ("firesteel", "llvmlite", "torch", "sympy", "networkx", "filelock"):
        if spec := importlib.util.find_spec(package):
            for folder in spec.submodule_search_locations or ():
                compileall.compile_dir(folder, quiet=2)


def start_worker(folder: Path, **environment: str) -> Worker:
    return comparison.start(folder, ROOT, **environment)
