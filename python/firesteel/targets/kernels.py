"""Compiles each distinct kernel of a plan once, on the target for its device."""

import importlib
import re
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import torch

from .._core.index import Expr, bounds, substitute, symbol, var
from ..errors import CompileError
from ..ir.body import Body
from ..ir.kernel import ACCESSES, Index, Instr, Kernel, signature
from ..ir.plan import Plan
from ..options import Options
from .launcher import Launch
from .request import Generated, Request

_OPS_IN_A_NAME = 4


def compile_launches(
    plan: Plan, options: Options, compiled: dict[Hashable, Any]
) -> tuple[dict[int, Launch], dict[str, str]]:
    """The launch of each kernel by its position, and the generated text of each by its name."""
    requests: dict[Kernel, Request] = {}
    launched: dict[int, tuple[Request, list[str], list[Index | str]]] = {}
    for position, step in enumerate(plan.steps):
        if isinstance(step, Kernel):
            kernel, given = _canonical(step)
            buffers, sizes, scalars = signature(kernel)
            if kernel not in requests:
                hints = {size.name: plan.hint(given[size.name]) for size in sizes}
                requests[kernel] = Request(_name(step, len(requests)), kernel, hints)
            numbers = [given[name] for name in (*(size.name for size in sizes), *scalars)]
            launched[position] = requests[kernel], [given[name] for name in buffers], numbers

    def key(kernel: Kernel) -> Hashable:
        return kernel, options, torch.are_deterministic_algorithms_enabled()

    missing: dict[str, list[Request]] = defaultdict(list)
    for kernel, request in requests.items():
        if key(kernel) not in compiled:
            missing[_target_for(kernel, options)].append(request)
    for target, batch in missing.items():
        results = importlib.import_module(f".{target}", __package__).compile_kernels(batch, options)
        compiled.update({key(r.kernel): result for r, result in zip(batch, results, strict=True)})

    generated: dict[str, Generated] = {r.name: compiled[key(k)] for k, r in requests.items()}
    launches = {
        position: Launch(request.name, generated[request.name].kernel, buffers, numbers)
        for position, (request, buffers, numbers) in launched.items()
    }
    return launches, {name: result.text for name, result in generated.items()}


def _target_for(kernel: Kernel, options: Options) -> str:
    if options.target == "llvm" and kernel.device.type != "cpu":
        raise CompileError(f"firesteel's llvm target runs on the CPU, not on {kernel.device}.")
    if options.target == "auto":
        return "llvm" if kernel.device.type == "cpu" else "triton"
    return options.target


def _canonical(kernel: Kernel) -> tuple[Kernel, dict[str, Any]]:
    """The kernel under names that equal kernels share, and what to pass for each name."""
    buffers, sizes, scalars = signature(kernel)
    names = {name: f"p{at}" for at, name in enumerate(buffers)}
    names |= {name: f"x{at}" for at, name in enumerate(scalars)}
    given: dict[str, Any] = {new: old for old, new in names.items()}
    given |= {f"n{at}": size for at, size in enumerate(sizes)}
    mapping: dict[Expr, Index] = {s: symbol(f"n{at}", *bounds(s)) for at, s in enumerate(sizes)}
    outer, inner = (
        tuple([var(f"{prefix}{at}", substitute(v.extent, mapping)) for at, v in enumerate(loops)])
        for prefix, loops in (("i", kernel.outer), ("j", kernel.inner))
    )
    mapping.update(zip(kernel.loops, outer + inner))
    body = Body()

    def renamed(instr: Instr) -> int:
        if instr.op in ACCESSES:
            instr = instr._replace(attr=instr.attr._replace(buffer=names[instr.attr.buffer]))
        elif instr.op == "scalar":
            instr = instr._replace(attr=names[instr.attr])
        return body.add(instr)

    body.splice(kernel.body, mapping, renamed)
    return Kernel(outer, inner, tuple(body.instrs), kernel.device), given


def _name(kernel: Kernel, number: int) -> str:
    """After its ops, for profiles."""
    ops = dict.fromkeys(re.sub(r"^_+|_+\d*$|[^\w]", "", o, flags=re.ASCII) for o in kernel.origins)
    return "_".join(["fused", *list(ops)[:_OPS_IN_A_NAME], str(number)])
