"""Saved models beside AOTInductor and ONNX Runtime: `python -m benches.saving`.

Each file is made in a fresh process with empty caches, and loaded in others that have imported
only torch. ONNX Runtime needs the `bench` extra.
"""

import argparse
import statistics
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.table import Table

from firesteel.bench.timing import format_seconds, interleave
from firesteel.bench.worker import WorkerError

from .harness.runner import compile_bytecode, start_worker

CONTENDERS = ("firesteel", "aotinductor", "onnxruntime")
FROZEN = "firesteel.compile, frozen"
JOBS = "benches.harness.saving_job"
STARTS = 3


def measure(model: str, contenders: list[str], folder: Path, rounds: int) -> Table:
    rows: dict[str, dict[str, float]] = {}
    with ExitStack() as stack:
        timers = {}
        for name in contenders:
            try:
                rows[name], timers[name] = _measure_file(model, name, folder / name, stack)
            except WorkerError as error:
                print(f"{model}/{name} FAILED: {error}\n{error.details[-2000:]}", file=sys.stderr)
        frozen = stack.enter_context(start_worker(folder / "frozen"))
        frozen.create(f"{JOBS}:Frozen", model)
        timers[FROZEN], rows[FROZEN] = partial(frozen.call, "time", 0.2), {}
        for name, seconds in interleave(timers, rounds).items():
            rows[name]["steady"] = statistics.median(seconds)

    def megabytes(count: float) -> str:
        return f"{count / 1e6:.1f} MB"

    columns = {
        "making": ("to the file", format_seconds),
        "start": ("start, less a call", format_seconds),
        "steady": ("steady call", format_seconds),
        "private": ("second process", megabytes),
        "held": ("of that, in use", megabytes),
        "file": ("file", megabytes),
        "weights": ("weights", megabytes),
    }
    table = Table("", *[title for title, _ in columns.values()], title=model)
    for name, row in rows.items():
        table.add_row(name, *[show(row[k]) if k in row else "" for k, (_, show) in columns.items()])
    return table


def _measure_file(model, name, folder, stack):
    with start_worker(folder) as maker:
        maker.create(f"{JOBS}:Maker", model, name, folder)
        row = maker.call("make")
    first = stack.enter_context(start_worker(folder))
    first.create(f"{JOBS}:Server", name, folder)
    first.call("start")
    starts = []
    for _ in range(STARTS):
        with start_worker(folder) as second:
            second.create(f"{JOBS}:Server", name, folder)
            starts.append(second.call("start"))
    row |= {key: statistics.median(start[key] for start in starts) for key in starts[0]}
    return row, partial(first.call, "time", 0.2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["llama", "bert", "resnet50"])
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    compile_bytecode()
    for model in options.models:
        with tempfile.TemporaryDirectory() as folder:
            table = measure(model, options.contenders, Path(folder), options.rounds)
        Console(width=140).print(table)


if __name__ == "__main__":
    main()
