"""Each suite's Markdown tables."""

import statistics
from collections.abc import Callable, Iterable, Sequence

from firesteel.bench.contenders import TITLES
from firesteel.bench.records import spread
from firesteel.bench.timing import format_seconds

from . import suites
from .figures import Case, cases, compared_models, median, ratio, timed_models
from .results import Record, Results

_MISSING = "-"
_VOID = "void: wrong result"
_BACKEND, _FIRST_CALL = "backend", "first_call"

Column = tuple[str, Callable[[Case], str]]


def compile_time(results: Results, models: Sequence[str] = ()) -> str:
    rows = list(cases(results, models or compared_models(results)))
    primed = [case for case in rows if case.emptiest("inductor") == "primed"]
    theirs = ("aot_eager", "inductor", *suites.REMEDIES)
    return _join(
        _by_case(
            "The whole first call with an empty cache, and the leads over Inductor.",
            rows,
            *_compile_columns("cold", _FIRST_CALL, *theirs, *suites.OURS),
            *_leads("cold", _FIRST_CALL, *suites.OURS),
        ),
        *(
            _mean(
                f"The lead over a primed Inductor in {mode}",
                (_lead(x, "cold", _FIRST_CALL, "firesteel") for x in primed if x.mode == mode),
            )
            for mode in suites.MODES
        ),
        _by_case(
            "The whole first call with a warm cache, in a new process.",
            rows,
            *_compile_columns("warm", _FIRST_CALL, "inductor", "inductor-precompile", *suites.OURS),
            *_leads("warm", _FIRST_CALL, *suites.OURS),
            ("frames traced", _frames_traced),
        ),
        _by_case(
            "Time in the backend with an empty cache.",
            rows,
            *_compile_columns("cold", _BACKEND, *suites.MAIN),
            *_leads("cold", _BACKEND, "firesteel"),
        ),
    )


def depth(results: Results) -> str:
    """The Llama of the other tables is left to the plot."""
    models = {n: model for n, model in suites.DEPTHS.items() if model not in suites.COMPILE}
    rows = []
    for mode in suites.MODES:
        llamas = [Case(model, mode, results) for model in models.values()]
        for contender in ("inductor", *suites.OURS):
            times = [case.compile_seconds(contender, "cold", _FIRST_CALL) for case in llamas]
            if any(times):
                cells = [_compile_cell(case, contender, "cold", _FIRST_CALL) for case in llamas]
                growth = _times(ratio(times[-1], times[0]))
                rows.append([f"{mode}, {TITLES[contender]}", *cells, growth])
    shallowest, *_, deepest = models
    header = ["", *(f"{n} layers" for n in models), f"{deepest} against {shallowest}"]
    return _table("The Llama's whole first call, with an empty cache.", header, rows)


def generation(results: Results) -> str:
    way = "firesteel.compile"

    def excess(case: Case) -> str:
        warm, steady = case.compile_seconds(way, "warm", _FIRST_CALL), case.run_seconds(way)
        return format_seconds(warm - steady) if warm and steady else _MISSING

    return _by_case(
        "`generate` on SmolLM2-135M, through `firesteel.compile`.",
        cases(results, [suites.GENERATION]),
        ("first call, empty cache", lambda case: _compile_cell(case, way, "cold", _FIRST_CALL)),
        ("warm cache, over a steady call", excess),
        ("frames traced", _frames_traced),
        _run_column(way, "steady call"),
        _run_column("eager"),
    )


def speed(results: Results, models: Sequence[str] = ()) -> str:
    rows = list(cases(results, models or timed_models(results)))
    everyone = ("eager", *suites.EVERY)
    means = [
        _mean(
            f"Speed beside Inductor in {mode}",
            (_speed_of(case, "inductor", "firesteel") for case in rows if case.mode == mode),
        )
        for mode in suites.MODES
    ]
    return _join(
        _by_case(
            "Run time.",
            rows,
            *map(_run_column, everyone),
            _speed("firesteel beside eager", "eager", "firesteel"),
            _speed("beside Inductor", "inductor", "firesteel"),
        ),
        *means,
        _by_case(
            "Without block reuse.",
            [case for case in rows if "firesteel-no-reuse" in case.runs],
            _run_column("firesteel-no-reuse", "run time"),
            _speed("speed with reuse", "firesteel-no-reuse", "firesteel"),
        ),
        _by_case(
            "With frozen weights.",
            rows,
            *map(_run_column, suites.FROZEN),
            _speed("beside Inductor", *suites.FROZEN),
            *(
                (f"{title}, first call", cell)
                for title, cell in _compile_columns("cold", _FIRST_CALL, *suites.FROZEN)
            ),
        ),
        _mean("Speed beside Inductor, frozen", (_speed_of(case, *suites.FROZEN) for case in rows)),
        _by_case(
            "Peak memory of a call, and the largest difference from eager.",
            rows,
            *map(_memory, everyone),
            *map(_difference, suites.MAIN),
        ),
    )


def kernels(results: Results) -> str:
    rows, leads = [], []
    for key, record in results.records.items():
        if not key.startswith("kernels/"):
            continue
        name, runs = key.removeprefix("kernels/"), record["runs"]
        label = f"**{name}**" if record["core"] else name
        if not all(run["right"] for run in runs.values()):
            rows.append([label, _VOID, *[""] * 5])
            continue
        ours, copy = median(runs.get("firesteel")), median(runs["copy"])
        lead, share = ratio(median(runs.get("inductor")), ours), ratio(copy, ours)
        leads.append((record["core"], lead))
        times = [_run_cell(runs.get(contender)) for contender in ("eager", *suites.MAIN)]
        bandwidth = f"{record['bytes'] / copy / 1e9:.0f} GB/s"
        rows.append([label, *times, _times(lead), bandwidth, f"{share:.0%}" if share else _MISSING])
    header = ["", "eager", "Inductor", "firesteel", "beside Inductor", "copy", "share of copy"]
    return _join(
        _table("Those in bold are the ones that every transformer runs.", header, rows),
        _mean("Speed beside Inductor, all kernels", (lead for _, lead in leads)),
        _mean("Speed beside Inductor, those in bold", (lead for core, lead in leads if core)),
    )


def overhead(results: Results) -> str:
    if not (record := results.records.get("overhead")):
        return ""
    runs, rows = record["runs"], []
    for contender in ("dynamo", "eager", *suites.MAIN):
        one, many = (runs.get(f"{graph}/{contender}") for graph in ("one", "many"))
        if one is None:
            continue
        row = [TITLES.get(contender, "Dynamo with nothing to run"), _run_cell(one), _run_cell(many)]
        if contender in suites.MAIN and one["right"] and many["right"]:
            call = median(one) - median(runs["one/dynamo"])
            launch = (median(many) - median(runs["many/dynamo"]) - call) / (record["launches"] - 1)
            rows.append([*row, format_seconds(call), format_seconds(launch)])
        else:
            rows.append([*row, "", ""])
    header = ["", "one kernel", f"{record['launches']} launches", "added to a call", "per launch"]
    return _table("Graphs on a few numbers, where the arithmetic takes no time.", header, rows)


def _compile_cell(case: Case, contender: str, cache: str, figure: str) -> str:
    seconds = case.compile_seconds(contender, cache, figure)
    if seconds is None:
        record = case.first(contender, case.emptiest(contender) if cache == "cold" else cache)
        return _VOID if record and not record["right"] else _MISSING
    if cache == "cold" and case.emptiest(contender) == "primed":
        return f"{format_seconds(seconds)} (primed)"
    missed = cache == "warm" and case.first(contender, cache)["counts"]["cache_misses"]
    return format_seconds(seconds) + (" (missed)" if missed else "")


def _compile_columns(cache: str, figure: str, *contenders: str) -> list[Column]:
    return [
        (TITLES[name], lambda case, name=name: _compile_cell(case, name, cache, figure))
        for name in contenders
    ]


def _lead(case: Case, cache: str, figure: str, ours: str) -> float | None:
    return ratio(*(case.compile_seconds(name, cache, figure) for name in ("inductor", ours)))


def _leads(cache: str, figure: str, *ours: str) -> list[Column]:
    return [
        (f"lead of {TITLES[x]}", lambda case, x=x: _times(_lead(case, cache, figure, x)))
        for x in ours
    ]


def _frames_traced(case: Case) -> str:
    warm = [record for name in suites.OURS if (record := case.first(name, "warm"))]
    return str(sum(record["counts"]["frames_traced"] for record in warm)) if warm else _MISSING


def _run_cell(run: Record | None) -> str:
    if run is None:
        return _MISSING
    return f"{format_seconds(median(run))} ±{spread(run['seconds']):.0%}" if run["right"] else _VOID


def _run_column(contender: str, title: str | None = None) -> Column:
    return title or TITLES[contender], lambda case: _run_cell(case.runs.get(contender))


def _speed_of(case: Case, theirs: str, ours: str) -> float | None:
    return ratio(case.run_seconds(theirs), case.run_seconds(ours))


def _speed(title: str, theirs: str, ours: str) -> Column:
    return title, lambda case: _times(_speed_of(case, theirs, ours))


def _memory(contender: str) -> Column:
    def cell(case: Case) -> str:
        run = case.runs.get(contender)
        return f"{run['peak_bytes'] / 1e6:.1f} MB" if run else _MISSING

    return TITLES[contender], cell


def _difference(contender: str) -> Column:
    def cell(case: Case) -> str:
        run = case.runs.get(contender)
        return f"{run['difference']:.0e}" if run and run["difference"] is not None else _MISSING

    return f"{TITLES[contender]}'s difference", cell


def _times(value: float | None) -> str:
    return _MISSING if value is None else f"{value:.{2 if value < 3 else 1}f}x"


def _mean(title: str, ratios: Iterable[float | None]) -> str:
    known = [value for value in ratios if value]
    if not known:
        return ""
    mean, lowest = _times(statistics.geometric_mean(known)), _times(min(known))
    return f"{title}: {mean} (geometric mean of {len(known)}; the lowest is {lowest})."


def _by_case(caption: str, rows: Iterable[Case], *columns: Column) -> str:
    """A column with no figure is left out, and so is a row."""
    rows = [
        case
        for case in rows
        if not case.right or any(cell(case) != _MISSING for _, cell in columns)
    ]
    kept = [c for c in columns if any(c[1](case) != _MISSING for case in rows)] or columns[:1]
    void = [_VOID, *[""] * (len(kept) - 1)]
    body = [
        [case.label, *([cell(case) for _, cell in kept] if case.right else void)] for case in rows
    ]
    return _table(caption, ["", *(title for title, _ in kept)], body)


def _table(caption: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    if not rows:
        return ""
    rule = ["---", *["---:"] * (len(header) - 1)]
    return _join(caption, "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows)))


def _join(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))
