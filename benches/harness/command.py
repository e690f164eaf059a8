"""Measure firesteel beside eager and Inductor. docs/benchmarks.md gives the method."""

import argparse
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.markdown import Markdown
from rich.progress import MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from firesteel.bench.contenders import TITLES, is_inductor

from . import page, suites
from .results import Results, this_machine
from .runner import ROOT, Runner, compile_bytecode, has_any
from .suites import CACHES, MODES, RUN, Need

_DEFAULT_SUITES = ["speed", "kernels", "overhead"]


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    chosen = options.suites or ([] if options.write_docs else _DEFAULT_SUITES)
    results = Results(options.results.absolute())
    if chosen and results.machine != this_machine():
        parser.error(
            f"{results.path} was measured on {results.machine}, and this is {this_machine()}. "
            "Name another folder with --results."
        )
    needs = _selected(chosen, options, results)
    if options.redo is not None:
        _forget(needs, chosen, options, results)
    cases = missing(needs, results)
    if options.dry_run:
        for case in cases:
            print(*(need.key for need in case), sep="\n")
        return 0

    # In a file or a pipe, nothing limits a table's width.
    console = Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 160)
    failures = _measure(cases, chosen, options, results, console) if chosen else 0
    for name in dict.fromkeys(x for suite in chosen for x in page.SHOWN.get(suite, [suite])):
        console.print(Markdown(page.section(name, results, options.models)))
    if options.write_docs:
        page.rewrite(ROOT / "docs" / "benchmarks.md", results)
    return 1 if failures else 0


def missing(needs: Sequence[Need], results: Results) -> list[list[Need]]:
    """What is still to measure, for each model and mode."""
    cases = defaultdict(list)
    for need in needs:
        cases[need.model, need.mode].append(need)
    remaining = []
    for (model, mode), case in cases.items():
        to_do = [need for need in case if need.what != RUN and need.key not in results.records]
        timed = results.records.get(f"{model}/{mode}/{RUN}", {}).get("runs", {})
        runs = [need for need in case if need.what == RUN]
        # Run times compare only within one interleaving, so one more contender times all again.
        if any(need.contender not in timed for need in runs):
            to_do += dict.fromkeys(runs + [Need(model, mode, name, RUN) for name in timed])
        if to_do:
            remaining.append(to_do)
    return remaining


def _selected(chosen: list[str], options: argparse.Namespace, results: Results) -> list[Need]:
    needs = []
    for suite in chosen:
        for need in suites.needs(suite, options.models):
            wanted = need.what in options.measure
            cold_inductor = need.what == "cold" and is_inductor(need.contender)
            if options.primed and cold_inductor and need.key not in results.records:
                need = need._replace(what="primed")
            if (
                need.mode in options.modes
                and need.contender in ("eager", *options.contenders)
                and wanted
            ):
                needs.append(need)
    return list(dict.fromkeys(needs))


def _forget(
    needs: list[Need], chosen: list[str], options: argparse.Namespace, results: Results
) -> None:
    for need in needs:
        if need.contender.startswith(tuple(options.redo or [""])):
            results.records.pop(need.key, None)
            timed = results.records.get(f"{need.model}/{need.mode}/{RUN}", {}).get("runs", {})
            if need.what == RUN:
                timed.pop(need.contender, None)
    for key in list(results.records):
        suite, _, name = key.partition("/")
        if suite in chosen and (suite == "overhead" or has_any(name, options.kernels)):
            del results.records[key]


def _measure(
    cases: list[list[Need]],
    chosen: list[str],
    options: argparse.Namespace,
    results: Results,
    console: Console,
) -> int:
    columns = SpinnerColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    description = TextColumn("{task.description}", markup=False)
    # Drawing takes a core from what is being timed, so it is rare.
    with Progress(
        *columns, description, console=console, refresh_per_second=0.5, transient=True
    ) as progress:
        task = progress.add_task("compiling bytecode")
        runner = Runner(
            results,
            options.rounds,
            options.seconds,
            doing=lambda what: progress.update(task, description=what, refresh=True),
            done=partial(console.print, soft_wrap=True),
        )
        jobs: list[Callable[[], None]] = [partial(runner.measure_model, case) for case in cases]
        compilers = ["eager", *(name for name in suites.MAIN if name in options.contenders)]
        if "kernels" in chosen:
            jobs.append(partial(runner.measure_kernels, compilers, options.kernels))
        if "overhead" in chosen:
            jobs.append(partial(runner.measure_overhead, compilers))
        progress.update(task, total=len(jobs))
        if jobs:
            compile_bytecode()
        for job in jobs:
            job()
            progress.advance(task)
    return runner.failures


def _suite(name: str) -> str:
    if name not in page.SUITES:
        raise argparse.ArgumentTypeError(f"choose from {', '.join(page.SUITES)}")
    return name


def _model(name: str) -> str:
    if name in suites.MODELS or re.fullmatch(r"(llama|decoding)-[1-9]\d*|[\w.]+:[\w.]+", name):
        return "llama" if name == "llama-32" else name
    known = ", ".join(suites.MODELS)
    raise argparse.ArgumentTypeError(f"choose from {known}, llama-DEPTH and module:function")


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benches", description=__doc__)
    add = parser.add_argument
    listed = f"{', '.join(page.SUITES)} (default: {' '.join(_DEFAULT_SUITES)})"
    add("suites", nargs="*", type=_suite, help=listed)
    add("--models", nargs="+", type=_model, help="run on these instead of the suite's own")
    add("--modes", nargs="+", choices=MODES, default=MODES)
    add("--contenders", nargs="+", choices=TITLES, default=list(TITLES))
    add("--measure", nargs="+", choices=(*CACHES, RUN), default=(*CACHES, RUN))
    add("--kernels", nargs="+", default=[], metavar="TEXT", help="only those with TEXT in the name")
    add("--primed", action="store_true", help="spare Inductor its header and CPU checks")
    add("--redo", nargs="*", metavar="PREFIX", help="measure again: all, or these contenders")
    add("--rounds", type=_positive, default=7, help="of interleaved timing (default: %(default)s)")
    add("--seconds", type=float, default=0.2, help="a turn's least length (default: %(default)s)")
    add("--results", type=Path, default=ROOT / "benches" / "results", metavar="FOLDER")
    add("--dry-run", action="store_true", help="list the measurements of models still to take")
    add("--write-docs", action="store_true", help="rewrite the figures in docs/benchmarks.md")
    return parser
