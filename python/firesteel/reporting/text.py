"""The report for a terminal. Long tables show their heaviest rows; the page has all."""

import io
from collections import Counter
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from . import wording as say
from .findings import Cost, Findings, Work

_WIDTH = 120
_ROWS = 12
_MODULE_ROWS = 30
_BARS = " ▁▂▃▄▅▆▇█"


def render(report: Findings) -> str:
    out = io.StringIO()
    console = Console(file=out, width=_WIDTH, color_system=None, force_jupyter=False)

    def write(text: str) -> None:
        console.print(_plain(text))

    def table(title: str, heads: str, rows: Sequence[Sequence[object]], most: int = _ROWS) -> None:
        """Write a table. A head that ends in `>` is that of a column of numbers."""
        write(f"{title}: none" if not rows else title)
        if rows:
            grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
            for head in heads.split("|"):
                if head.endswith(">"):
                    grid.add_column(head[:-1], justify="right", no_wrap=True)
                else:
                    grid.add_column(head, overflow="fold")
            for row in rows[:most]:
                grid.add_row(*(_plain(str(cell)) for cell in row))
            console.print(grid)
        if len(rows) > most:
            write(f"... and {len(rows) - most} more")
        write("")

    uses = sum(len(block.modules) for block in report.blocks)
    write(
        f"{report.name}: graphs {report.graphs}, blocks {uses} ({len(report.blocks)} distinct), "
        f"kernels {len(report.kernels)}, {say.count(report.flops)} FLOPs in "
        f"{say.duration(report.modules[''].seconds)}"
    )
    write("")
    phases = Counter(report.compile_seconds).most_common()
    write(f"Compile time: {say.duration(sum(report.compile_seconds.values()))}")
    write(", ".join(f"{phase} {say.duration(seconds)}" for phase, seconds in phases))
    write("")
    blocks = [
        (b.number, len(b.modules), b.operations, say.paths(b.modules), say.difference(b))
        for b in report.blocks
    ]
    table("Blocks", "block>|uses>|ops>|modules|why it is not reused", blocks)
    table("Graph breaks", "reason|where", report.graph_breaks)
    if report.uncaptured:
        reasons = [(why, say.paths(paths)) for why, paths in report.uncaptured.items()]
        table("Cannot run as a CUDA graph", "because|modules", reasons)

    families = say.families(report.modules)
    slowest = {f.path for f in sorted(families, key=lambda f: -f.cost.seconds)[:_MODULE_ROWS]}
    modules = [
        (f.path or say.WHOLE, len(f.members), *_cost(f.cost.forward), *_cost(f.cost.backward))
        for f in sorted(families, key=lambda f: f.path not in slowest)
    ]
    heads = "module|count>|FLOPs>|moved>|forward>|FLOPs>|moved>|backward>"
    table("Modules", heads, modules, _MODULE_ROWS)

    heads = "|pass|calls>|time>|moved>|source"
    kernels = [(k.name, say.ops(k.ops), *_work(k)) for k in report.kernels]
    table("Kernels", f"kernel|fused ops{heads}", kernels)
    table("Library ops", f"op{heads}", [(op.name, *_work(op)) for op in report.library_ops])
    table("Fallback ops", f"op{heads}", [(op.name, *_work(op)) for op in report.fallback_ops])
    if report.collectives:
        rows = [
            (op, say.direction(is_backward), len(found), say.size(size), asked, say.paths(found))
            for (op, size, is_backward, asked), found in say.collectives(report.collectives).items()
        ]
        table("Collectives", "op|pass|calls>|each>|asked for|modules", rows)
    if report.shardings:
        layouts = [
            (say.paths(s.parameters), list(s.shape), s.placements, _first(say.shards(s)))
            for s in report.shardings
        ]
        table("Sharded parameters", "parameters|shape|placements|shards", layouts)

    if report.saved:
        kept = [(x.modules, say.size(x.amount), x.ops) for x in say.saved(report.saved)]
        table(f"Saved for backward: {say.size(report.saved_bytes)}", "modules|size>|each", kept)
    if report.recomputed:
        again = [(x.modules, say.count(x.amount), x.ops) for x in say.by_module(report.recomputed)]
        table("Recomputed in backward", "modules|FLOPs>|each", again)
    peak = report.peak
    where = f"{say.paths([peak.module])}, {say.direction(peak.is_backward)}"
    write(f"Planned memory: peak {say.size(peak.bytes)} in {where}")
    if peak.bytes:
        levels = [m.bytes / peak.bytes for m in say.peaks(report.memory, _WIDTH - 20)]
        write("".join(_BARS[round(level * (len(_BARS) - 1))] for level in levels))
    return "\n".join(line.rstrip() for line in out.getvalue().splitlines())


def _plain(text: str) -> Text:
    """Make text in which neither rich's markup nor a terminal's escape codes take effect."""
    return Text("".join(c if c.isprintable() else repr(c)[1:-1] for c in text))


def _first(items: list[str], most: int = 4) -> str:
    return "; ".join(items[:most] + ["..."] * (len(items) > most))


def _cost(cost: Cost) -> tuple[str, str, str]:
    if not (cost.bytes or cost.seconds):
        return "", "", ""
    return say.count(cost.flops), say.size(cost.bytes), say.duration(cost.seconds)


def _work(work: Work) -> tuple[object, ...]:
    lines = [*map(say.line, work.lines)]
    return (
        say.direction(work.is_backward),
        work.launches,
        say.duration(work.cost.seconds),
        say.size(work.cost.bytes),
        " ".join(lines[:3] + ["..."] * (len(lines) > 3)),
    )
