"""`firesteel bench`: the user's own model, compiled and eager, side by side."""

import argparse
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..bench import comparison
from ..bench.report import Comparison, Measured
from ..bench.worker import Worker, WorkerError
from .progress import doing

_SECONDS_A_ROUND = 0.2


def run(options: argparse.Namespace) -> int:
    """Measure and report, and return the exit status: 1 if a contender fails or is wrong."""
    try:
        found = _measure(options)
    except WorkerError as error:
        print(f"{error.details}\nCannot measure {options.model}: {error}", file=sys.stderr)
        return 1
    Console().print(_table(found))
    problems = found.problems()
    for path, text in ((options.json, found.as_json), (options.html, found.as_page)):
        try:
            if path:
                path.write_text(text(), encoding="utf-8", errors="backslashreplace")
        except OSError as error:
            problems.append(f"Cannot write {path}: {error.strerror}")
    for problem in problems:
        print(problem, file=sys.stderr)
    return 1 if problems else 0


def _measure(options: argparse.Namespace) -> Comparison:
    found = Comparison(options.model, "training" if options.train else "inference")
    names = ["eager", "firesteel", "firesteel.compile", *filter(None, [options.against])]
    workers: dict[str, Worker] = {}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="firesteel-")))
        for name in names:
            found.contenders[name] = measured = Measured()
            try:
                worker = _first_calls(name, folder / name, options, measured)
                workers[name] = stack.enter_context(worker)
            except WorkerError as error:
                if name == "eager":
                    raise
                print(error.details, file=sys.stderr)
                measured.error = str(error)
        found.machine = workers["eager"].call("machine")
        with doing(f"Timing {options.rounds} rounds"):
            runs = comparison.timed_runs(workers, options.rounds, _SECONDS_A_ROUND)
    for name, timed in runs.items():
        found.contenders[name].run = timed
    return found


def _first_calls(name: str, folder: Path, options: argparse.Namespace, into: Measured) -> Worker:
    """Time a contender's first call in each state of its cache. Returns the last process."""
    job = "firesteel.bench.job:job_for", options.model, options.train, name, options.device
    first_call = partial(comparison.first_call, partial(comparison.start, folder), job)
    with doing("Running eagerly" if name == "eager" else f"Compiling with {name}"):
        worker, into.cold = first_call(is_warm=False)
    if name != "eager":
        worker.close()
        with doing(f"Starting again with {name}'s cache"):
            worker, into.warm = first_call(is_warm=True)
    return worker


def _table(found: Comparison) -> Table:
    caption = "A first call is that of a fresh process. ± is half the spread of the middle rounds."
    table = Table(title=Text(found.title), caption=caption)
    table.add_column()
    for name in found.contenders:
        table.add_column(name, justify="right", overflow="fold")
    for label, cells in found.rows().items():
        table.add_row(label, *(Text(cell.text) for cell in cells))
    return table
