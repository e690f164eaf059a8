"""What is left of complex tensors once `graph/complex` has split their ops: views, and joining."""

import torch

from ...ir.plan import Argument, Ref, View
from ..draft import Decline
from ..op import Family, Op
from . import views

aten = torch.ops.aten

lowers = Family()
lowers_any = Family()


@lowers(*(name for name, lowering in views.lowers.items() if lowering is views.view))
@lowers_any("view_as_complex", "_conj")
def view(op: Op, base: View | Ref, *args: Argument, **kwargs: Argument) -> Argument:
    if not op.node.all_input_nodes[0].meta["val"].is_complex() and isinstance(base, Ref):
        raise Decline
    return op.call("glue", op.target, base, *args, **kwargs)


@lowers_any("view_as_real")
def view_as_real(op: Op, source: Ref) -> Argument:
    buffer = op.draft.buffers[source.name]
    if op.draft.buffers[buffer.storage].source == "input":
        # A gradient or a saved tensor may arrive conjugated where it was not traced so.
        example, resolve = op.node.all_input_nodes[0].meta["val"], aten.resolve_conj.default
        source = op.part(resolve, example).call("glue", resolve, source)
    return op.call("glue", op.target, source)


@lowers_any("complex.default")
def join(op: Op, real: View | Ref, imag: View | Ref) -> Argument:
    if not (isinstance(real, View) and isinstance(imag, View)) or op.example.itemsize < 8:
        raise Decline
    part = op.part(op.target, torch.view_as_real(op.example))
    pairs = part.output()
    loop = part.loop(pairs.sizes[:-1])
    for at, source in enumerate((real, imag)):
        loop.store(pairs.restrided(pairs.sizes[:-1], pairs.strides[:-1], at), loop.read(source))
    part.flush()
    return op.call("glue", aten.view_as_complex.default, pairs)
