"""`firesteel demo`: a pretrained language model, run and fine-tuned beside eager."""

import importlib.util
import statistics
import sys
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..bench.comparison import timed_runs
from ..bench.records import FirstCall
from ..bench.timing import format_seconds
from ..bench.worker import Worker, WorkerError
from .progress import doing

_ROUNDS, _SECONDS_A_ROUND = 5, 0.2
_FINE_TUNING_STEPS = 4


class _LoadError(Exception):
    pass


def run(model: str, against: str | None, device: str | None) -> int:
    """Run the demo, and return the exit status."""
    if importlib.util.find_spec("transformers") is None:
        return _fail(
            "The demo needs Hugging Face transformers, which the `demo` extra installs. "
            "Install it with: pip install 'transformers>=5'"
        )
    columns = ["eager", "firesteel", *([against] if against else [])]
    try:
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="firesteel-")))
            workers = {name: stack.enter_context(Worker(folder / name)) for name in columns}
            table = _compare(model, device, workers)
    except _LoadError as error:
        return _fail(
            f"The demo could not download {model} from huggingface.co, and found no copy on this "
            f"machine. Check the network, or name a model's folder with --model.\n{error}"
        )
    except WorkerError as error:
        return _fail(f"{error.details}\nThe demo failed: {error}")
    Console().print(table)
    return 0


def _compare(model: str, device: str | None, workers: dict[str, Worker]) -> Table:
    table = Table(
        caption="Compile time is the whole first call, in a fresh process with an empty cache.",
    )
    table.add_column()
    for name in workers:
        table.add_column(name, justify="right")

    def add_row(label: str, cells: Iterable[str]) -> None:
        table.add_row(label, *map(Text, cells))

    for name, worker in workers.items():
        with doing(f"Loading {model} for {name}"):
            _load(worker, model, name, device)
    table.title = Text(f"{model} on {workers['eager'].call('machine')['device']}")

    for task, compared in (("inference", "logits"), ("training", "gradients")):
        first_calls: list[FirstCall] = []
        for name, worker in workers.items():
            with doing(f"{'Running' if name == 'eager' else 'Compiling'} {task} with {name}"):
                worker.call("take_up", task)
                first_calls.append(worker.call("first_call"))
        with doing(f"Timing {task}"):
            runs = timed_runs(workers, _ROUNDS, _SECONDS_A_ROUND).values()
        times, compiled = [statistics.median(run["seconds"]) for run in runs], first_calls[1:]
        table.add_row(Text(task.capitalize(), style="bold"))
        add_row("  compile time", ["", *(format_seconds(x["first_call"]) for x in compiled)])
        add_row("  run time", map(format_seconds, times))
        add_row("  speed beside eager", ["", *(f"{times[0] / s:.2f}x" for s in times[1:])])
        add_row(
            f"  largest difference in {compared}",
            ["", *(f"{x['difference']:.1e}" for x in compiled)],
        )
        if task == "inference":
            add_row(
                '  next word of "...the other"', (w.call("next_word") for w in workers.values())
            )
            table.add_section()

    for step in range(1, _FINE_TUNING_STEPS + 1):
        with doing(f"Fine-tuning, step {step} of {_FINE_TUNING_STEPS}"):
            add_row(
                f"  loss at step {step}", (f"{w.call('fine_tune'):.4f}" for w in workers.values())
            )
    return table


def _load(worker: Worker, model: str, column: str, device: str | None) -> None:
    contender = "firesteel.compile" if column == "firesteel" else column
    try:
        worker.create("firesteel.bench.demo_job:DemoJob", model, contender, device)
    except WorkerError as error:
        # This is what transformers raises for whatever keeps it from a model's files.
        if str(error).startswith("OSError"):
            raise _LoadError(error) from None
        raise


def _fail(message: str) -> int:
    print(message, file=sys.stderr)
    return 1
