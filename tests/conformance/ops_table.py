"""Writes the table of ops in docs/ops.md: `python -m tests.conformance.ops_table`."""

import importlib
import pkgutil
from pathlib import Path

import torch

from firesteel.lowering import ops
from firesteel.lowering.decompositions import decompositions
from firesteel.lowering.ops import ANY_TENSORS, PLAIN_TENSORS
from firesteel.lowering.table import names_of

PAGE = Path(__file__).parents[2] / "docs" / "ops.md"
_START, _END = "<!-- generated: start -->\n", "<!-- generated: end -->\n"


def core_fallbacks():
    """The functional Core ATen ops that reach the compiler and have no lowering."""
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    covered, rewritten = {*PLAIN_TENSORS, *ANY_TENSORS}, decompositions()
    found = []
    for name in sorted(names):
        packet, _, overload = name.removeprefix("aten::").partition(".")
        op = getattr(getattr(torch.ops.aten, packet), overload or "default")
        if (
            torch.Tag.core in op.tags
            and not op._schema.is_mutable
            and not op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)
            and covered.isdisjoint(names_of(op))
            and op not in rewritten
        ):
            found.append(op)
    return found


def _listed(names):
    packets = {name.removeprefix("aten::").partition(".")[0] for name in names}
    return ", ".join(f"`{name}`" for name in sorted(packets, key=lambda n: (n.lstrip("_"), n)))


def table():
    rows = []
    for found in pkgutil.iter_modules(ops.__path__):
        family = importlib.import_module(f"{ops.__name__}.{found.name}")
        names = [*getattr(family, "lowers", ()), *getattr(family, "lowers_any", ())]
        if found.name == "foreach":
            names = [name for name in PLAIN_TENSORS if name.startswith("aten::_foreach_")]
        how = "library call" if found.name == "library" else "lowered"
        if names:
            rows.append((how, found.name.replace("_", " "), _listed(names)))
    rows.sort(key=lambda row: row[0] != "lowered")
    rows.append(("decomposed", "", _listed(op.name() for op in decompositions())))
    rows.append(("fallback", "in Core ATen", _listed(op.name() for op in core_fallbacks())))
    lines = ["| How | Family | Ops |", "|---|---|---|", *[f"| {' | '.join(r)} |" for r in rows]]
    return "\n".join(lines) + "\n"


def with_current_table(page):
    before, rest = page.split(_START)
    return f"{before}{_START}{table()}{_END}{rest.split(_END)[1]}"


if __name__ == "__main__":
    PAGE.write_text(with_current_table(PAGE.read_text()))
