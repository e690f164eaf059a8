"""Triton's interpreter, on CPU memory, mended where it differs from a GPU.

As it comes it has no libdevice or assembly, truncates to bfloat16, ignores asserts and reduces
element by element. 3.6 also rounds `fma` twice, and on a recent numpy can neither loop to a
run-time bound nor invert an unsigned integer.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

from ..patches import Patch
from .triton_compiler import TritonSource, define

_TORCH_NAMES = {"rint": "round"}
_NUMPY_TYPES = {"i32": np.int32, "i64": np.int64, "fp64": np.float64}
# The interpreter rewrites `triton.language` for as long as it runs.
_RUNNING = threading.Lock()


def interpret(source: TritonSource) -> Callable[..., set[str]]:
    """Make a function of the number of programs and the arguments, with addresses for pointers.

    It returns the messages of the asserts that failed.
    """
    names = {"tl": tl, "libdevice": _Libdevice(), "range": _range}
    function = define(source, _plain, names)

    def run(programs: int, *args: float) -> set[str]:
        failed: set[str] = set()
        executor = interpreter.GridExecutor(function, [], (programs,))
        with _RUNNING, _mended(failed), np.errstate(all="ignore"):
            executor(*map(_argument, args, source.types))
        return failed

    return run


def _plain(function: FunctionType) -> FunctionType:
    vars(function)["fn"] = function  # Where a reduction looks for its combining function.
    return function


def _argument(value: float, spelling: str) -> tl.tensor:
    kind = tl.str_to_ty(spelling, None)
    data = np.array([value], _NUMPY_TYPES.get(spelling, np.uint64))
    return tl.tensor(TensorHandle(data, kind), kind)


def _range(*limits: tl.tensor | int) -> Iterator[tl.tensor]:
    """Count in the type that the compiler would."""
    wide = any(isinstance(limit, tl.tensor) and limit.dtype == tl.int64 for limit in limits)
    for count in range(*[n.handle.data.item() if isinstance(n, tl.tensor) else n for n in limits]):
        yield _argument(count, "i64" if wide else "i32")


class _Libdevice:
    def __getattr__(self, name: str) -> Callable[..., tl.tensor]:
        function = getattr(torch, _TORCH_NAMES.get(name, name))

        def call(*args: tl.tensor) -> tl.tensor:
            args = tl.broadcast(*args) if len(args) == 2 else args
            data = function(*[torch.from_numpy(arg.handle.data.copy()) for arg in args]).numpy()
            return tl.tensor(TensorHandle(data, args[0].dtype), args[0].type)

        return call


def _assembly(
    text: str, constraints: str, args: Sequence[tl.tensor], *settings: object
) -> tl.tensor:
    name = {"ex2": "exp2", "rcp": "reciprocal"}[text.partition(".")[0]]
    return getattr(_Libdevice(), name)(*args)


@contextlib.contextmanager
def _mended(failed: set[str]) -> Iterator[None]:
    builder = interpreter.interpreter_builder

    def record(condition: TensorHandle, message: str) -> None:
        if not condition.data.all():
            failed.add(message)

    with (
        Patch.TRITON_OPTIONS.to(
            dataclasses.replace(builder.options, debug=True, sanitize_overflow=False)
        ),
        Patch.TRITON_ASSERT.to(record),
        Patch.TRITON_DOT.to(_dot),
        Patch.TRITON_FMA.to(_fused_multiply_add),
        Patch.TRITON_SPLAT.around(_splat),
        Patch.TRITON_ONES.to(_all_ones),
        Patch.TRITON_CAST.around(_cast),
        Patch.TRITON_ASSEMBLY.to(_assembly),
        Patch.TRITON_REDUCE.to(_reduce),
        Patch.TRITON_SCAN.to(_scan),
    ):
        yield


def _cast(
    otherwise: Callable[..., TensorHandle], source: TensorHandle, kind: tl.dtype
) -> TensorHandle:
    ends = source.dtype.scalar, kind.scalar
    if ends == (tl.float32, tl.bfloat16):
        bits = torch.from_numpy(source.data.copy()).bfloat16().view(torch.uint16).numpy()
        return TensorHandle(bits, tl.bfloat16)
    if ends == (tl.bfloat16, tl.float32):
        wide = (source.data.astype(np.uint32) << 16).view(np.float32)
        return TensorHandle(wide, tl.float32)
    return otherwise(source, kind)


def _splat(
    otherwise: Callable[..., TensorHandle], kind: tl.dtype, value: TensorHandle
) -> TensorHandle:
    """Broadcast a value, relabelling a comparison's result, which has its operands' type."""
    if value.data.dtype == np.bool_:
        value = TensorHandle(value.data, tl.int1)
    return otherwise(kind, value)


def _dot(a: TensorHandle, b: TensorHandle, total: TensorHandle, *precision: object) -> TensorHandle:
    """Multiply in float32. Triton's own takes the bits of a bfloat16 for an integer."""
    left, right = (
        _cast(interpreter.interpreter_builder.cast_impl, x, tl.float32).data for x in (a, b)
    )
    return TensorHandle(left @ right + total.data, tl.float32)


def _fused_multiply_add(a: TensorHandle, b: TensorHandle, c: TensorHandle) -> TensorHandle:
    exact = a.data.astype(np.float64) * b.data + c.data
    return TensorHandle(exact.astype(c.data.dtype), c.dtype.scalar)


def _all_ones(kind: tl.dtype) -> TensorHandle:
    return TensorHandle(~np.zeros(1, interpreter._get_np_dtype(kind)), kind.scalar)


def _combine(
    op: interpreter.ReduceScanOpInterface, earlier: np.ndarray, later: np.ndarray, dtype: tl.dtype
) -> np.ndarray:
    return op.combine_fn.fn(op.to_tensor(earlier, dtype), op.to_tensor(later, dtype)).handle.data


def _reduce(op: interpreter.ReduceScanOpInterface, inputs: Sequence[tl.tensor]) -> list[tl.tensor]:
    """Reduce along the last axis, which is kept."""
    (block,) = inputs
    data = block.handle.data
    while data.shape[-1] > 1:
        data = _combine(op, data[..., 0::2], data[..., 1::2], block.dtype)
    return [op.to_tensor(data, block.dtype)]


def _scan(op: interpreter.ReduceScanOpInterface, inputs: Sequence[tl.tensor]) -> list[tl.tensor]:
    """Scan along the last axis."""
    (block,) = inputs
    data = block.handle.data
    for power in range(data.shape[-1].bit_length() - 1):
        step = 1 << power
        combined = _combine(op, np.roll(data, step, -1), data, block.dtype)
        data = np.concatenate([data[..., :step], combined[..., step:]], -1)
    return [op.to_tensor(data, block.dtype)]
