"""Showing what a command is doing, on standard error."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn


@contextmanager
def doing(what: str) -> Iterator[None]:
    """Show a line with a spinner and a clock, which stays when the work is done."""
    description = TextColumn("{task.description}", markup=False)
    columns = SpinnerColumn(finished_text="✓"), TimeElapsedColumn(), description
    # Drawing takes a core from what is being timed, so it is rare.
    with Progress(*columns, console=Console(stderr=True), refresh_per_second=2) as progress:
        task = progress.add_task(what, total=1)
        yield
        progress.advance(task)
