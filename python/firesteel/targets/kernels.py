"""Compiles each distinct kernel of a plan once, on the target for its device."""

import importlib
import re
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import torch

from ..errors import CompileError
from ..ir.kernel import Index, Kernel, signature
from ..ir.plan import Plan
from ..ir.target import Generated, Launch, Request
from ..options import Options
from .sharing import shared

_OPS_IN_A_NAME = 4


def compile_launches(
    plan: Plan, options: Options, compiled: dict[Hashable, Any]
) -> tuple[dict[int, Launch], dict[str, str]]:
    """The launch of each kernel by its position, and the generated text of each by its name."""
    requests: dict[Kernel, Request] = {}
    launched: dict[int, tuple[Request, list[str], list[Index | str]]] = {}
    steps = {at: step for at, step in enumerate(plan.steps) if isinstance(step, Kernel)}
    for (position, step), (kernel, given) in zip(steps.items(), shared(steps.values())):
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
    loadable = {name: result.kernel for name, result in generated.items()}
    if options.check_kernels:
        from .checked import CheckedKernel

        loadable = {r.name: CheckedKernel(r.name, k, loadable[r.name]) for k, r in requests.items()}
    launches = {
        position: Launch(request.name, loadable[request.name], buffers, numbers)
        for position, (request, buffers, numbers) in launched.items()
    }
    return launches, {name: result.text for name, result in generated.items()}


def _target_for(kernel: Kernel, options: Options) -> str:
    if options.target == "llvm" and kernel.device.type != "cpu":
        raise CompileError(f"firesteel's llvm target runs on the CPU, not on {kernel.device}.")
    if options.target == "auto":
        return "llvm" if kernel.device.type == "cpu" else "triton"
    return options.target


def _name(kernel: Kernel, number: int) -> str:
    """After its ops, for profiles."""
    ops = dict.fromkeys(re.sub(r"^_+|_+\d*$|[^\w]", "", o, flags=re.ASCII) for o in kernel.origins)
    return "_".join(["fused", *list(ops)[:_OPS_IN_A_NAME], str(number)])
