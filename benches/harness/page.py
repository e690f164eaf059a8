"""The figures of docs/benchmarks.md, written from the results."""

from collections.abc import Sequence
from pathlib import Path

from . import tables
from .results import Results

START = "<!-- Written by `python -m benches --write-docs`, down to the next comment. -->"
END = "<!-- End of the written figures. -->"

SECTIONS = {
    "compile": ("Compile time", tables.compile_time),
    "depth": ("Compile time against depth", tables.depth),
    "generate": ("Generating text", tables.generation),
    "speed": ("Run time and memory", tables.speed),
    "kernels": ("Fused kernels", tables.kernels),
    "overhead": ("The cost of a call", tables.overhead),
}
# The sections that show what a suite has measured, where that is more than its own.
SHOWN = dict.fromkeys(("compile", "speed", "pretrained", "quick"), ("compile", "speed"))
SUITES = tuple({**SECTIONS, **SHOWN})


def section(suite: str, results: Results, models: Sequence[str] | None = None) -> str:
    title, write = SECTIONS[suite]
    has_a_row_per_model = suite in ("compile", "speed")
    text = write(results, models) if models and has_a_row_per_model else write(results)
    return f"### {title}\n\n{text}" if text else ""


def rewrite(page: Path, results: Results) -> None:
    from . import plots

    before, _, rest = page.read_text(encoding="utf-8").partition(START)
    _, found, after = rest.partition(END)
    if not found:
        raise SystemExit(f"{page} lacks the two comments that mark the figures:\n{START}\n{END}")
    if not results.records:
        raise SystemExit(f"{results.path} holds no measurement. Run a suite first.")
    machine = "; ".join(f"{name}: {value}" for name, value in results.machine.items())
    parts = [f"{machine}."]
    drawings = {"depth": plots.depth(results), "speed": plots.speed(results)}
    for suite, (title, _) in SECTIONS.items():
        parts.append(section(suite, results))
        if drawing := drawings.get(suite):
            (page.parent / "plots").mkdir(exist_ok=True)
            drawing.savefig(page.parent / "plots" / f"{suite}.png", dpi=130)
            parts.append(f"![{title}](plots/{suite}.png)")
    figures = "\n\n".join(filter(None, parts))
    page.write_text(f"{before}{START}\n\n{figures}\n\n{END}{after}", encoding="utf-8")
