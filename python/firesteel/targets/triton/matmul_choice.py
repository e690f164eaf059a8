"""Puts a Triton matmul in the place of the library's, and of what follows, where it is faster."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from ..._compat.gpu.cuda import matmul_may_use_tf32, real_tensors
from ..._core.index import bounds
from ...context.options import Options
from ...ir.contraction import bare, origins_of
from ...ir.kernel import signature
from ...ir.plan import Call, Contraction, Plan, View, leaves, writes
from ...ir.rename import rename_buffers
from ...ir.target import Generated, KernelTable, Target
from ..contractions import library_call
from ..kernels import compile_launches
from . import autotune
from .indexing import NARROW_LIMIT
from .matmul import buffers_of, compile_rivals, ending_of

_TYPES = (torch.float16, torch.bfloat16, torch.float32)
# Triton's has to win by more than the noise.
_MARGIN = 0.97


def is_candidate(plan: Plan, step: Contraction) -> bool:
    """Whether Triton's matmul can run it, with its epilogue."""
    if step.window or step.formulas or step.result.rank != 2 or step.result.dtype not in _TYPES:
        return False
    tensors = [step.result, *step.operands]
    if step.epilogue:
        buffers, sizes, scalars = signature(step.epilogue)
        if sizes or scalars or any(instr.op == "bind" for instr in step.epilogue.body):
            return False
        tensors += [plan.buffers[name].view() for name in buffers]
    is_fixed = all(_is_fixed(plan, x) for x in tensors)
    return is_fixed and {0, 1}.isdisjoint((*step.left.sizes, *step.right.sizes))


def quickest_call(
    plan: Plan, step: Contraction, target: Target, compiled: KernelTable
) -> Call | None:
    """Builds the launch of the quickest of Triton's kernels. None if the library is quicker."""
    ending = ending_of(step)
    names = {name: f"p{place}" for place, name in enumerate(buffers_of(ending))}
    operands = [replace(x, buffer="") for x in (step.left, step.right)]
    key = (*operands, rename_buffers(ending, names), matmul_may_use_tf32())
    args = (step.left, step.right, *[plan.buffers[name].view() for name in names])
    if key not in compiled:
        library = replace(plan, steps=(library_call(bare(step)), *step.kernels))
        compiled[key] = _winner(library, target, compile_rivals(step, ending), args)
    if (winner := compiled[key]) is None:
        return None
    written, origins = frozenset(writes(step)), origins_of(step)
    return Call(
        winner.kernel,
        args,
        {},
        None,
        "library",
        "triton.matmul",
        written,
        True,
        origins,
        winner.text,
    )


def _is_fixed(plan: Plan, tensor: View) -> bool:
    """Whether its sizes are constants, since a time says nothing of others, and fit 32 bits."""
    views = tensor, plan.buffers[tensor.buffer].view()
    numbers = [n for x in views for n in (*x.sizes, *x.strides, x.offset)]
    return all(isinstance(n, int) for n in numbers) and _reach(views[1]) <= NARROW_LIMIT // 2


def _reach(tensor: View) -> int:
    """Says how many elements lie from the start of its buffer to its own end."""
    return (bounds(tensor.address([size - 1 for size in tensor.sizes]))[1] or 0) + 1


def _winner(
    library: Plan, target: Target, rivals: list[Generated], arguments: Sequence[View]
) -> Generated | None:
    """Times the rivals against `library`, which holds just the steps that would be replaced."""
    call, device = library.steps[0], arguments[0].device
    assert isinstance(call, Call)
    if device.type == "cpu":
        return rivals[0]  # The interpreter's times would mean nothing.
    launches = list(
        compile_launches(library, Options(), lambda device: target, {}).launches.values()
    )
    views = [*arguments, *[x for x in leaves((call.args, call.kwargs)) if isinstance(x, View)]]
    names = {x.buffer for x in views} | {name for launch in launches for name in launch.buffers}
    try:
        with real_tensors():
            memory = {name: _made_up(library.buffers[name].view()) for name in names}

            def tensors(*views: View) -> list[torch.Tensor]:
                return [memory[x.buffer].as_strided(x.sizes, x.strides, x.offset) for x in views]  # type: ignore[arg-type]

            operands, (out,) = tensors(*call.args), tensors(call.kwargs["out"])
            after = [(k.kernel.load(), [memory[n] for n in k.buffers]) for k in launches]

            def unfused() -> None:
                call.target(*operands, out=out)
                for launch, buffers in after:
                    launch(*buffers)

            contenders: list[Callable[..., None]] = [rival.kernel.load() for rival in rivals]
            times = [autotune.time_launch(unfused, (), device) * _MARGIN]
            times += [autotune.time_launch(c, tensors(*arguments), device) for c in contenders]
    except torch.OutOfMemoryError:
        return None
    return [None, *rivals][times.index(min(times))]


def _made_up(buffer: View) -> torch.Tensor:
    """Makes data to time on. Constants would draw less power, and random data use the generator."""
    wave = torch.arange(_reach(buffer), dtype=torch.float32, device=buffer.device).sin_()
    return wave.to(buffer.dtype)
