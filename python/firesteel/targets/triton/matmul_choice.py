"""Puts a Triton matmul in the place of the library's, and of what follows, where it is faster."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ..._compat.gpu.cuda import matmul_may_use_tf32, real_tensors
from ..._core.index import bounds
from ...context.options import Options
from ...ir.kernel import Kernel, signature
from ...ir.plan import Call, Plan, Step, View, leaves, names_in, reads, writes
from ...ir.rename import rename_buffers
from ...ir.target import Generated, KernelTable, Target
from ..kernels import compile_launches
from . import autotune
from .indexing import NARROW_LIMIT
from .matmul import Product, buffers_of, compile_rivals, epilogue_of

_TYPES = (torch.float16, torch.bfloat16, torch.float32)
# Triton's has to win by more than the noise.
_MARGIN = 0.97


def choose_matmuls(
    plan: Plan, target: Target, compiled: KernelTable, serves: Callable[[torch.device], bool]
) -> Plan:
    last_use = {
        name: at for at, step in enumerate(plan.steps) for name in reads(step) | writes(step)
    }
    last_use |= dict.fromkeys(names_in(plan.outputs), len(plan.steps))
    steps: list[Step | None] = list(plan.steps)
    for at, call in enumerate(plan.steps):
        if not isinstance(call, Call) or not (product := _product_of(plan, call)):
            continue
        if not serves(product.result.device):
            continue
        follower = _follower(plan, at, product)
        is_needed = last_use[product.result.buffer] > at + 1
        if not (epilogue := follower and epilogue_of(product, follower, is_needed)):
            follower, epilogue = None, epilogue_of(product, None, keeps_result=True)
        assert epilogue is not None
        names = {name: f"p{place}" for place, name in enumerate(buffers_of(epilogue))}
        operands = [replace(x, buffer="") for x in (product.left, product.right)]
        key = (*operands, rename_buffers(epilogue, names), matmul_may_use_tf32())
        args = (product.left, product.right, *[plan.buffers[name].view() for name in names])
        if key not in compiled:
            rivals = compile_rivals(product, epilogue)
            library = (call, follower) if follower else (call,)
            compiled[key] = _winner(replace(plan, steps=library), target, rivals, args)
        if (winner := compiled[key]) is None:
            continue
        origins = call.origins + (follower.origins if follower else ())
        written = frozenset(writes(epilogue))
        steps[at] = Call(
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
        if follower:
            steps[at + 1] = None
    return replace(plan, steps=tuple(filter(None, steps)))


def _product_of(plan: Plan, call: Call) -> Product | None:
    if call.op not in ("aten.mm.default", "aten.addmm.default") or set(call.kwargs) != {"out"}:
        return None
    *bias, left, right = call.args
    product = Product(left, right, bias[0] if bias else None, call.kwargs["out"])
    tensors = [x for x in product if x is not None]
    if not all(
        isinstance(x, View) and x.dtype is left.dtype and _is_fixed(plan, x) for x in tensors
    ):
        return None
    sizes: Any = (*left.sizes, *right.sizes)
    return product if left.dtype in _TYPES and min(sizes) > 1 else None


def _is_fixed(plan: Plan, tensor: View) -> bool:
    """A time says nothing of other sizes. Indices, and the lanes past their end, have 32 bits."""
    views = tensor, plan.buffers[tensor.buffer].view()
    numbers = [n for x in views for n in (*x.sizes, *x.strides, x.offset)]
    return all(isinstance(n, int) for n in numbers) and _reach(views[1]) <= NARROW_LIMIT // 2


def _reach(tensor: View) -> int:
    """How many elements lie from the start of its buffer to its own end."""
    return (bounds(tensor.address([size - 1 for size in tensor.sizes]))[1] or 0) + 1


def _follower(plan: Plan, at: int, product: Product) -> Kernel | None:
    """The next step, if it is a plain pointwise kernel that leaves the operands alone."""
    kernel = plan.steps[at + 1] if at + 1 < len(plan.steps) else None
    if not isinstance(kernel, Kernel) or kernel.inner or kernel.device != product.result.device:
        return None
    buffers, sizes, scalars = signature(kernel)
    if sizes or scalars or any(instr.op in ("check", "bind", "scatter") for instr in kernel.body):
        return None
    operands = {plan.storage(x.buffer) for x in product if x is not None}
    if not operands.isdisjoint(map(plan.storage, writes(kernel))):
        return None
    return kernel if all(_is_fixed(plan, plan.buffers[n].view()) for n in buffers) else None


def _winner(
    library: Plan, target: Target, rivals: list[Generated], arguments: Sequence[View]
) -> Generated | None:
    """`library` holds just the steps that would be replaced."""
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
    """Not constant, which would draw less power, and not random, which would use the generator."""
    wave = torch.arange(_reach(buffer), dtype=torch.float32, device=buffer.device).sin_()
    return wave.to(buffer.dtype)
