"""Runs equal kernels as one launch: those of a `foreach` op, and small ones side by side."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from ...ir.kernel import Index, Kernel, signature
from ...ir.plan import Call, Plan, Step, reads, writes
from ...ir.target import Generated, KernelTable, Serves
from ..sharing import Shared, without_length
from .code import SourceLines
from .gathering import gather_small_kernels, is_flat
from .handwritten import Parameters, Written, build
from .writer import write_inside

_STEP, _WARPS = 2048, 8
# A program first finds its tensors, by a chain of selections, and then takes this many elements.
_CHUNK = 4 * _STEP
_MOST_MEMBERS = 32
_MOST_POINTERS = 480  # A launch has 4 KB for its arguments.
_VECTOR = 16


def batch_equal_kernels(plan: Plan, compiled: KernelTable, serves: Serves) -> Plan:
    arranged, gathered = gather_small_kernels(plan)

    def is_member(step: Step) -> bool:
        return (
            isinstance(step, Kernel)
            and serves(step.device)
            and (
                id(step) in gathered
                or not step.loops
                or any("_foreach_" in name for name in step.origins)
            )
        )

    steps: list[Step] = []
    for are_members, run in itertools.groupby(arranged, is_member):
        if not are_members:
            steps += run
            continue
        for batch in _batches(plan, [step for step in run if isinstance(step, Kernel)]):
            if len(batch) == 1:
                steps += batch
                continue
            forms = [without_length(kernel) for kernel in batch]
            key = forms[0].kernel, tuple([kernel.points for kernel in batch])
            generated = compiled[key] = compiled.get(key) or _compile(*key)
            steps.append(_call(plan, generated, batch, forms))
    return replace(plan, steps=tuple(steps))


def _batches(plan: Plan, kernels: list[Kernel]) -> Iterator[list[Kernel]]:
    """Yields the batches, in an order that keeps each after all that it depends on."""
    written: dict[str, int] = defaultdict(int)
    read: dict[str, int] = defaultdict(int)
    families: dict[tuple[int, Hashable], list[Kernel]] = defaultdict(list)
    for position, kernel in enumerate(kernels):
        sources, targets = ({plan.storage(n) for n in f(kernel)} for f in (reads, writes))
        level = 1 + max([0, *[written[n] for n in sources | targets], *[read[n] for n in targets]])
        written.update(dict.fromkeys(targets, level))
        read.update({name: max(read[name], level) for name in sources})
        family: Hashable = position
        if is_flat(kernel):
            # One ragged member would cost all the others their vector loads.
            family = without_length(kernel).kernel, kernel.points % _VECTOR == 0
        families[level, family].append(kernel)
    for _, members in sorted(families.items(), key=lambda entry: entry[0][0]):
        pointers = len(signature(members[0]).buffers) or 1  # A check on sizes has none.
        most = max(min(_MOST_MEMBERS, _MOST_POINTERS // pointers), 1)
        yield from (members[at : at + most] for at in range(0, len(members), most))


def _call(plan: Plan, generated: Generated, batch: list[Kernel], forms: list[Shared]) -> Call:
    names = [form.given[name] for form in forms for name in signature(form.kernel).buffers]
    args = tuple([plan.buffers[name].view() for name in names])
    written = frozenset(name for kernel in batch for name in writes(kernel))
    origins = tuple({name: None for kernel in batch for name in kernel.origins})
    return Call(
        generated.kernel,
        args,
        {},
        None,
        "library",
        "triton.foreach",
        written,
        True,
        origins,
        generated.text,
    )


def _compile(kernel: Kernel, lengths: Sequence[Index]) -> Generated:
    buffers, code = signature(kernel).buffers, SourceLines(wide=False)
    firsts = [0, *itertools.accumulate(-(-length // _CHUNK) for length in lengths)]
    code.line("program = tl.program_id(0)")
    code.line(f"first, length = tl.full((), 0, tl.int32), tl.full((), {lengths[0]}, tl.int32)")
    for name in buffers:
        code.line(f"{name} = {name}_0")
    for member in range(1, len(lengths)):
        code.line(f"reached = program >= {firsts[member]}")
        own = {"first": firsts[member], "length": lengths[member]}
        for name, value in (own | {name: f"{name}_{member}" for name in buffers}).items():
            code.line(f"{name} = tl.where(reached, {value}, {name})")
    if kernel.outer:
        (loop,) = kernel.outer
        code.line(f"begin = (program - first) * {_CHUNK}")
        with code.loop(f"for step in range(0, tl.minimum(length - begin, {_CHUNK}), {_STEP}):"):
            start = f"tl.multiple_of(begin + step, {_STEP})"
            code.indices[loop] = code.let(f"{start} + tl.arange(0, {_STEP})", (_STEP,), loop.name)
            code.masks[0] = code.let(f"{loop.name} < length", (_STEP,), "inside")
            write_inside(code, kernel, (_STEP,), {})
    else:
        write_inside(code, kernel, (), {})
    tensors = {
        f"{name}_{at}": dtype for at in range(len(lengths)) for name, dtype in buffers.items()
    }
    written = Written(code, firsts[-1], _WARPS if kernel.outer else 1)
    return build(Parameters("foreach", kernel.device, tensors), [written])[0]
