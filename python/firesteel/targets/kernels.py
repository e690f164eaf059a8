"""Compiles each distinct kernel of a plan once, on the target for its device."""

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch

from ..context.options import Options
from ..ir.kernel import Index, Kernel, signature
from ..ir.plan import Call, Plan
from ..ir.target import Generated, KernelRequest, KernelTable, Launch, Target, Targets
from ..runtime.building import UnbuiltKernel
from .sharing import shared

_OPS_IN_A_NAME = 4


class KernelCode(NamedTuple):
    launches: dict[int, Launch]  # Of each kernel, by its position among the plan's steps.
    texts: dict[str, str]  # All that was generated, by name.


def compile_launches(
    plan: Plan, options: Options, targets: Targets, compiled: KernelTable, aside: bool = False
) -> KernelCode:
    """With `aside`, another thread builds the kernels, and their texts are empty."""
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

    def takes_addresses(kernel: Kernel) -> bool:
        return targets(kernel.device).takes_addresses and not options.check_kernels

    found = {r.name: known for k, r in requests.items() if (known := compiled.get(key(k)))}
    if not aside:
        found = {name: x for name, x in found.items() if not isinstance(x.kernel, UnbuiltKernel)}
    missing: dict[Target, list[KernelRequest]] = defaultdict(list)
    for kernel, request in requests.items():
        if request.name not in found:
            missing[targets(kernel.device)].append(request)
    for target, batch in missing.items():
        keys = [key(request.kernel) for request in batch]
        started = _start(target, batch, keys, compiled, aside)
        found.update(zip([request.name for request in batch], started))

    generated = {request.name: found[request.name] for request in requests.values()}
    loadable = {name: result.kernel for name, result in generated.items()}
    if options.check_kernels:
        from .checked import CheckedKernel

        loadable = {r.name: CheckedKernel(r.name, k, loadable[r.name]) for k, r in requests.items()}
    launches = {
        position: Launch(name, loadable[name], buffers, numbers, takes_addresses(kernel))
        for position, ((name, kernel, _), buffers, numbers) in launched.items()
    }
    texts = {name: result.text for name, result in generated.items()}
    for position, call in enumerate(plan.steps):
        if isinstance(call, Call) and call.code:
            texts[f"{call.op.rpartition('.')[2]}_{position}"] = call.code
    return KernelCode(launches, texts)


def _start(
    target: Target,
    batch: Sequence[KernelRequest],
    keys: Sequence[Hashable],
    compiled: KernelTable,
    aside: bool,
) -> list[Generated]:
    """Have the kernels built and entered in the table, which holds stand-ins meanwhile."""

    def build() -> list[Generated]:
        try:
            results = target.compile_kernels(batch)
        except BaseException:
            for key in keys:
                compiled.pop(key, None)
            raise
        compiled.update(zip(keys, results, strict=True))
        return results

    if not aside:
        return build()

    def stand_in(at: int) -> Generated:
        return Generated(UnbuiltKernel(lambda: building.result()[at].kernel), "")

    stand_ins = [*map(stand_in, range(len(batch)))]
    compiled.update(zip(keys, stand_ins))
    # A thread for each batch: a lasting pool would be dead in a forked process.
    pool = ThreadPoolExecutor(1, "firesteel-kernels")
    building = pool.submit(build)
    pool.shutdown(wait=False)
    return stand_ins


def _name(kernel: Kernel, number: int) -> str:
    """Names a kernel after its ops, for profiles."""
    ops = dict.fromkeys(re.sub(r"^_+|_+\d*$|[^\w]", "", o, flags=re.ASCII) for o in kernel.origins)
    return "_".join(["fused", *list(ops)[:_OPS_IN_A_NAME], str(number)])
