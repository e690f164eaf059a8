"""A contraction's formulas as functions of a tensor's coordinates, and the steps that it fuses."""

from dataclasses import replace

from .._core.index import Expr, var
from .body import Body
from .kernel import Index, Kernel
from .layout import is_dense, layout_of
from .plan import Contraction, View


def coordinates_of(tensor: View) -> list[Index]:
    """Returns a loop for each of its dims, or 0 for a dim of size 1."""
    return [0 if size == 1 else var(f"d{dim}", size) for dim, size in enumerate(tensor.sizes)]


def over_elements(kernel: Kernel, tensor: View, op: str) -> Kernel | None:
    """Rewrites a kernel to loop over `coordinates_of(tensor)`.

    None unless all that it does with the tensor's buffer is `op`, "load" or "store", on one element
    of the tensor at each point. A formula can run in blocks, so it neither checks nor scatters.
    """
    uses = [instr for instr in kernel.accesses() if instr.attr.buffer == tensor.buffer]
    if kernel.inner or any(instr.op in ("check", "scatter") for instr in kernel.body):
        return None
    if len(uses) != 1 or (uses[0].op, uses[0].dtype) != (op, tensor.dtype):
        return None
    is_masked = len(uses[0].args) > (op == "store")
    if is_masked or 0 in tensor.sizes or kernel.points != tensor.numel:
        return None
    layout = layout_of(uses[0].attr.index, kernel.outer)
    if not layout or not layout.dense or not is_dense(tensor.sizes, tensor.strides):
        return None
    if layout.offset != 0 or tensor.offset != 0:
        return None
    coordinates, body = coordinates_of(tensor), Body()
    body.splice(kernel.body, layout.point_at(tensor.address(coordinates)))
    loops = tuple(loop for loop in coordinates if isinstance(loop, Expr))
    return replace(kernel, outer=loops, body=tuple(body.instrs))


def formula_for(step: Contraction, operand: View) -> Kernel | None:
    """Finds the formula that computes an operand, if it has one."""
    stores = ((formula, instr) for formula in step.formulas for instr in formula.accesses())
    return next((f for f, i in stores if (i.op, i.attr.buffer) == ("store", operand.buffer)), None)


def bare(step: Contraction) -> Contraction:
    """Strips the formulas and the epilogue. Run before and after it, they do the same."""
    return replace(step, formulas=(), epilogue=None, keeps_result=True)


def origins_of(step: Contraction) -> tuple[str, ...]:
    """Names the graph's nodes that it computes, those of its kernels too."""
    names = [name for kernel in step.kernels for name in kernel.origins]
    return tuple(dict.fromkeys([*step.origins, *names]))
