"""The findings of `firesteel bench`, as rows for a table or a page, and as JSON."""

import dataclasses
import json
import math
import statistics
from collections.abc import Callable
from typing import NamedTuple

from rich.filesize import decimal

from ..pages import render_page
from .records import FirstCall, Run, spread
from .timing import format_seconds

_VOID = "void"


@dataclasses.dataclass
class Measured:
    """What is known of one contender. Eager has no warm call."""

    cold: FirstCall | None = None
    warm: FirstCall | None = None
    run: Run | None = None
    error: str | None = None

    @property
    def verdicts(self) -> list[FirstCall | Run]:
        return [record for record in (self.cold, self.warm, self.run) if record]

    @property
    def is_right(self) -> bool:
        return all(record["right"] for record in self.verdicts)


class Figure(NamedTuple):
    """One cell. Its number is the length of its bar, and `marks` are the readings behind it."""

    text: str
    number: float | None = None
    marks: tuple[float, ...] = ()


@dataclasses.dataclass
class Comparison:
    model: str
    mode: str
    machine: dict[str, str] = dataclasses.field(default_factory=dict)
    contenders: dict[str, Measured] = dataclasses.field(default_factory=dict)

    @property
    def title(self) -> str:
        return f"{self.model}, {self.mode}, on {self.machine['device']}"

    def rows(self) -> dict[str, list[Figure]]:
        """Give each row's label and its cells. The times of a wrong result are void."""
        eager = self.contenders["eager"].run
        reference = statistics.median(eager["seconds"]) if eager else math.nan
        costs: dict[str, Callable[[Measured], Figure | None]] = {
            "first call, cold": lambda found: found.cold and _first_call(found.cold),
            "first call, warm": lambda found: found.warm and _first_call(found.warm),
            "run time": lambda found: found.run and _run_time(found.run),
            "speed": lambda found: found.run and _speed(found.run, reference),
            "peak memory": lambda found: found.run and _memory(found.run),
        }
        everyone = self.contenders.values()
        rows = {
            label: [(cell(x) or Figure("")) if x.is_right else Figure(_VOID) for x in everyone]
            for label, cell in costs.items()
        }
        compiled = [*everyone][1:]
        return rows | {
            "difference": [Figure(""), *map(_difference, compiled)],
            "graphs": [Figure(""), *map(_graphs, compiled)],
        }

    def problems(self) -> list[str]:
        return [
            f"{name} failed: {found.error}" if found.error else f"{name} gives a wrong result."
            for name, found in self.contenders.items()
            if found.error or not found.is_right
        ]

    def as_json(self) -> str:
        # JSON has no NaN or infinity, which the difference of a wrong result may be.
        plain = json.loads(json.dumps(dataclasses.asdict(self)), parse_constant=str)
        return json.dumps(plain, indent=1) + "\n"

    def as_page(self) -> str:
        return render_page(__package__, comparison=self)


def _first_call(record: FirstCall) -> Figure:
    return Figure(format_seconds(record["first_call"]), record["first_call"])


def _run_time(run: Run) -> Figure:
    median = statistics.median(run["seconds"])
    text = f"{format_seconds(median)} ±{spread(run['seconds']):.0%}"
    return Figure(text, median, tuple(run["seconds"]))


def _speed(run: Run, reference: float) -> Figure:
    return Figure(f"{reference / statistics.median(run['seconds']):.2f}x")


def _memory(run: Run) -> Figure:
    return Figure(decimal(run["peak_bytes"]), run["peak_bytes"])


def _difference(found: Measured) -> Figure:
    known = [x["difference"] for x in found.verdicts if x["difference"] is not None]
    if not known:
        return Figure("random, so unchecked" if found.verdicts else "")
    largest = math.nan if any(map(math.isnan, known)) else max(known)
    return Figure(f"{largest:.1e}{'' if found.is_right else ', WRONG'}")


def _graphs(found: Measured) -> Figure:
    return Figure(str(found.cold["counts"]["graphs"]) if found.cold else "")
