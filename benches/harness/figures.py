"""Reading figures out of the results. One that is missing, or comes of a wrong result, is None."""

import statistics
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from .results import Record, Results
from .suites import COMPILE, DEPTHS, GENERATION, MODES, REMEDIES, RUN

_REMEDIES = (*REMEDIES, "inductor-precompile")


@dataclass(frozen=True)
class Case:
    """One model in one mode."""

    model: str
    mode: str
    results: Results

    @property
    def label(self) -> str:
        return f"{self.model}, {self.mode}"

    @property
    def runs(self) -> dict[str, Record]:
        return self.results.records.get(f"{self.model}/{self.mode}/{RUN}", {}).get("runs", {})

    @property
    def records(self) -> list[Record]:
        return [record for _, record in self._by_contender()]

    @property
    def right(self) -> bool:
        """A wrong result of one of torch's remedies voids only its own figure."""
        return all(record["right"] or name in _REMEDIES for name, record in self._by_contender())

    def _by_contender(self) -> list[tuple[str, Record]]:
        prefix = f"{self.model}/{self.mode}/"
        own = {key: r for key, r in self.results.records.items() if key.startswith(prefix)}
        firsts = [(key.split("/")[-2], r) for key, r in own.items() if "runs" not in r]
        return firsts + list(self.runs.items())

    def first(self, contender: str, cache: str) -> Record | None:
        return self.results.records.get(f"{self.model}/{self.mode}/{contender}/{cache}")

    def emptiest(self, contender: str) -> str:
        """The cache to report as empty: `cold`, unless only `primed` was measured."""
        only_primed = self.first(contender, "primed") and not self.first(contender, "cold")
        return "primed" if only_primed else "cold"

    def compile_seconds(self, contender: str, cache: str, figure: str) -> float | None:
        record = self.first(contender, self.emptiest(contender) if cache == "cold" else cache)
        return record[figure] if record and record["right"] and self.right else None

    def run_seconds(self, contender: str) -> float | None:
        return median(self.runs.get(contender)) if self.right else None


def cases(results: Results, models: Iterable[str]) -> Iterator[Case]:
    for mode in MODES:
        for model in models:
            if (case := Case(model, mode, results)).records:
                yield case


def timed_models(results: Results) -> list[str]:
    timed = (key.split("/")[0] for key in results.records if key.endswith(f"/{RUN}"))
    return [model for model in dict.fromkeys(timed) if model != GENERATION]


def compared_models(results: Results) -> list[str]:
    """List the models that Inductor has compiled, but for those that only show depth."""
    compiled = (key.split("/")[0] for key in results.records if "/inductor/" in key)
    return [x for x in dict.fromkeys(compiled) if x in COMPILE or x not in DEPTHS.values()]


def median(run: Record | None) -> float | None:
    return statistics.median(run["seconds"]) if run and run["right"] else None


def ratio(numerator: float | None, denominator: float | None) -> float | None:
    return None if numerator is None or not denominator else numerator / denominator
