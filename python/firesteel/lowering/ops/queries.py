"""Questions about tensors and checks on them. None launches a kernel."""

from ...ir.plan import Argument, Ref, View
from ..op import Family, Op

lowers = Family()


@lowers("sym_size.int", "sym_stride.int", "sym_numel", "sym_storage_offset")
def metadata(op: Op, tensor: View | Ref, *dim: int) -> Argument:
    if isinstance(tensor, View) and op.draft.sizes.is_defined(op.example):
        buffer = op.draft.buffers[tensor.buffer]
        # What a call returned is asked at run time, since a check may be about the answer.
        if buffer.source != "result" or tensor != buffer.view():
            return op.draft.sizes.index(op.example)
    return op.call("glue", op.target, tensor, *dim)


@lowers("_local_scalar_dense", "_assert_async")
def value(op: Op, *args: Argument, **kwargs: Argument) -> Argument:
    return op.call("glue", op.target, *args, **kwargs)


@lowers("_assert_tensor_metadata")
def checked_by_tracing(op: Op, *args: Argument, **kwargs: Argument) -> None:
    """Does nothing: the program was compiled for the metadata that it asserts."""
