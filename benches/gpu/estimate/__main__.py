"""Compiles the GPU benchmark's models for an H100, with no GPU, and prints counts of the result."""

import argparse
import re
import sys
from collections import Counter

import torch
from rich.console import Console
from rich.table import Table
from torch import nn

from ...harness.runner import has_any
from .. import models
from ..measure import CASES
from . import ours
from .absent import absent_gpu, fake_cuda_tensors
from .counts import Estimate, least_of, shortfalls


def estimates(case: str, layers: int | None, peer: bool, peers_code: bool, **options: object):
    name, task = case.split("/")
    with absent_gpu():
        with fake_cuda_tensors():
            workload = models.build(name, task == "training", shrunk=False)
        _keep_layers(workload.model, layers)
        is_wide = next(workload.model.parameters()).dtype is torch.float32

        def step(call) -> None:
            with (
                torch.autocast("cuda", torch.bfloat16, is_wide),
                torch.set_grad_enabled(task == "training"),
            ):
                workload.run(call)

        own = ours.estimate(workload.model, step, **options)
        if not peer:
            return own, None
        from . import peer as inductor

        return own, inductor.estimate(workload.model, step, peers_code)


def _keep_layers(model: nn.Module, count: int | None) -> None:
    for stack in list(model.modules()) if count else ():
        if isinstance(stack, nn.ModuleList | nn.Sequential) and len({*map(type, stack)}) == 1:
            del stack[count:]


def kernel_table(title: str, estimate: Estimate) -> Table:
    headings = ("Launches", "MiB each", "Elements", "Instr./element", "Of the issue rate")
    table = Table("Kernel", *headings, "Load bits", "Spills", "Grid", title=title, box=None)
    rows = Counter(
        x._replace(name=x.name.rstrip("_0123456789"), reads=x.bytes, writes=None)
        for x in estimate.launches
        if x.kind != "library"
    )
    for row, count in sorted(rows.items(), key=lambda pair: -pair[0].reads * pair[1]):
        x = row._replace(reads={"": row.reads}, writes={})
        cells = [
            re.sub(r"triton_|fused_+|_unsafe_view", "", x.name)[:50],
            str(count),
            f"{x.bytes / 2**20:.1f}",
            f"{x.elements or '':}",
        ]
        if x.code:
            share = f"{x.issue_share:.0%}" if x.is_large else ""
            cells += [f"{x.instructions / x.elements:.1f}", share, str(x.code.load_bits)]
            cells += [str(x.code.spilled_bytes), f"{x.programs}x{x.threads}"]
        table.add_row(*cells)
    return table


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benches.gpu.estimate", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", default=[], help="parts of the names of the cases to count")
    add("--layers", type=int, help="of each stack of equal layers (default: all)")
    add("--whole", action="store_true", help="compile with reuse_blocks=False")
    add("--without-inductor", action="store_true")
    add("--inductors-code", action="store_true", help="also compile and read its kernels")
    options = parser.parse_args()
    console, failures = Console(width=170), 0
    pairs = ("Launches", "Inductor's", "MiB", "Inductor's", "Least MiB")
    summary = Table("Case", *pairs, "Most of the issue rate", "Fewest programs", "Fails", box=None)
    for case in [case for case in CASES if has_any(case, options.only)]:
        own, theirs = estimates(
            case,
            options.layers,
            not options.without_inductor,
            options.inductors_code,
            reuse_blocks=not options.whole,
        )
        for compiler, estimate in (("firesteel", own), ("Inductor", theirs)):
            if estimate is not None:
                console.print(kernel_table(f"{case}, {compiler}", estimate), "")
        large = [launch for launch in own.launches if launch.is_large]
        failed = [*shortfalls(own, theirs)]
        failures += len(failed)
        summary.add_row(
            case,
            *[str(len(x.launches)) if x else "" for x in (own, theirs)],
            *[f"{x.bytes / 2**20:,.0f}" if x else "" for x in (own, theirs)],
            f"{least_of(own, theirs) / 2**20:,.0f}",
            f"{max(x.issue_share for x in large):.0%}" if large else "",
            str(min((x.programs for x in large), default="")),
            ", ".join(failed),
        )
    console.print(summary)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
