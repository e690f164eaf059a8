"""The plots for the docs. Each is None when the results hold nothing to draw."""

from matplotlib.figure import Figure

from firesteel.bench.contenders import TITLES

from . import suites
from .figures import Case, cases, ratio, timed_models
from .results import Results

_COLOURS = {"inductor": "#7f7f7f", "firesteel": "#f0a030", "firesteel.compile": "#c8401e"}


def depth(results: Results) -> Figure | None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    drawn = False
    for axes, mode in zip(figure.subplots(1, 2, sharey=True), suites.MODES):
        llamas = {n: Case(model, mode, results) for n, model in suites.DEPTHS.items()}
        for contender, colour in _COLOURS.items():
            times = {
                n: c.compile_seconds(contender, "cold", "first_call") for n, c in llamas.items()
            }
            if points := {n: seconds for n, seconds in times.items() if seconds}:
                label = _name(contender)
                if any(llamas[n].emptiest(contender) == "primed" for n in points):
                    label += " (primed)"
                axes.plot([*points], [*points.values()], "o-", color=colour, label=label)
                drawn |= len(points) > 1
        axes.set(title=f"Llama, {mode}", xlabel="layers", xscale="log", yscale="log")
        axes.set_xticks([*llamas], [*map(str, llamas)])
        axes.set_xticks([], minor=True)
        axes.yaxis.set_major_formatter("{x:g}")
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("first call with an empty cache, in seconds")
    _legend(figure)
    return figure if drawn else None


def speed(results: Results) -> Figure | None:
    rows = [case for case in cases(results, timed_models(results)) if case.run_seconds("eager")]
    if not rows:
        return None
    figure = Figure(figsize=(9, 1.2 + 0.32 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for offset, contender in zip((-0.2, 0.2), suites.MAIN):
        speeds = [ratio(c.run_seconds("eager"), c.run_seconds(contender)) or 0 for c in rows]
        places = [row + offset for row in range(len(rows))]
        axes.barh(places, speeds, 0.4, color=_COLOURS[contender], label=_name(contender))
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(rows)), [case.label for case in rows])
    axes.invert_yaxis()
    axes.set_xlabel("speed beside eager")
    _legend(figure)
    return figure


def _name(contender: str) -> str:
    return TITLES[contender].strip("`")


def _legend(figure: Figure) -> None:
    handles = {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels())
    }
    if handles:
        figure.legend(handles.values(), handles, loc="outside right center", frameon=False)
