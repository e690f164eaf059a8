"""Compiles each distinct kernel of a plan once, on the target for its device."""

import re
from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

import torch

from ..context.options import Options
from ..ir.kernel import Index, Kernel, signature
from ..ir.plan import Call, Plan
from ..ir.target import KernelRequest, KernelTable, Launch, Target, Targets
from .sharing import shared

_OPS_IN_A_NAME = 4


class KernelCode(NamedTuple):
    launches: dict[int, Launch]  # Of each kernel, by its position among the plan's steps.
    texts: dict[str, str]  # All that was generated, by name.


def compile_launches(
    plan: Plan, options: Options, targets: Targets, compiled: KernelTable
) -> KernelCode:
    requests: dict[Kernel, KernelRequest] = {}
    launched: dict[int, tuple[KernelRequest, list[str], list[Index | str]]] = {}
    steps = {at: step for at, step in enumerate(plan.steps) if isinstance(step, Kernel)}
    for (position, step), (kernel, given) in zip(steps.items(), shared(steps.values())):
        buffers, sizes, scalars = signature(kernel)
        if kernel not in requests:
            hints = {size.name: plan.hint(given[size.name]) for size in sizes}
            requests[kernel] = KernelRequest(_name(step, len(requests)), kernel, hints)
        numbers = [given[name] for name in (*(size.name for size in sizes), *scalars)]
        launched[position] = requests[kernel], [given[name] for name in buffers], numbers

    def key(kernel: Kernel) -> Hashable:
        return kernel, options, torch.are_deterministic_algorithms_enabled()

    found = {r.name: known for k, r in requests.items() if (known := compiled.get(key(k)))}
    missing: dict[Target, list[KernelRequest]] = defaultdict(list)
    for kernel, request in requests.items():
        if request.name not in found:
            missing[targets(kernel.device)].append(request)
    for target, batch in missing.items():
        for request, result in zip(batch, target.compile_kernels(batch), strict=True):
            found[request.name] = compiled[key(request.kernel)] = result

    generated = {request.name: found[request.name] for request in requests.values()}
    loadable = {name: result.kernel for name, result in generated.items()}
    if options.check_kernels:
        from .checked import CheckedKernel

        loadable = {r.name: CheckedKernel(r.name, k, loadable[r.name]) for k, r in requests.items()}
    launches = {
        position: Launch(request.name, loadable[request.name], buffers, numbers)
        for position, (request, buffers, numbers) in launched.items()
    }
    texts = {name: result.text for name, result in generated.items()}
    for position, call in enumerate(plan.steps):
        if isinstance(call, Call) and call.code:
            texts[f"{call.op.rpartition('.')[2]}_{position}"] = call.code
    return KernelCode(launches, texts)


def _name(kernel: Kernel, number: int) -> str:
    """Names a kernel after its ops, for profiles."""
    ops = dict.fromkeys(re.sub(r"^_+|_+\d*$|[^\w]", "", o, flags=re.ASCII) for o in kernel.origins)
    return "_".join(["fused", *list(ops)[:_OPS_IN_A_NAME], str(number)])
