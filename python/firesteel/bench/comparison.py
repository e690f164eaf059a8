"""The steps of a comparison: each contender's first call in a fresh process, then timed turns."""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from .records import FirstCall, Run
from .timing import interleave
from .worker import Worker


def start(folder: Path, *search: Path, **environment: str) -> Worker:
    """Start a worker that also looks for modules in the current folder and in `search`."""
    path = [*map(str, search), os.getcwd(), *filter(None, [os.environ.get("PYTHONPATH")])]
    return Worker(folder, {"PYTHONPATH": os.pathsep.join(path), **environment})


def first_call(
    new_worker: Callable[[], Worker], job: tuple[str, *tuple[object, ...]], is_warm: bool
) -> tuple[Worker, FirstCall]:
    """Make `job`, a factory's name and its arguments, in a new process, and time its first call.

    A warm call that misses the cache has filled it, so it gets a second try. The caller closes the
    worker.
    """
    for is_last in (not is_warm, True):
        with ExitStack() as stack:
            worker = stack.enter_context(new_worker())
            worker.create(*job)
            record: FirstCall = worker.call("first_call")
            if is_last or not record["counts"]["cache_misses"]:
                stack.pop_all()
                break
    return worker, record


def timed_runs(workers: Mapping[str, Worker], rounds: int, seconds: float) -> dict[str, Run]:
    """Judge a later call of each contender, then time them in turns of at least `seconds`."""
    runs: dict[str, Run] = {name: worker.call("settle") for name, worker in workers.items()}
    timers: dict[str, Callable[[], float]] = {
        name: partial(worker.call, "time", seconds) for name, worker in workers.items()
    }
    for name, readings in interleave(timers, rounds).items():
        runs[name]["seconds"] = readings
    return runs
