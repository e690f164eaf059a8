"""Running a trace: through the table of traces seen before, or else the compiler."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx

from .._compat.tensors.dispatch import pristine_state
from ..backend import backend
from ..cache.key import Keyed, memory_key
from ..context.options import Options
from ..driver import compile_call
from .graph import build_graph
from .layout import LazyLayout
from .nodes import Scalar
from .state import counts, lock, thread
from .trace import Failed, Tape

# A trace is run once it has this many nodes, or holds this much in copies and random numbers.
MAX_NODES = 50_000
MAX_HELD_BYTES = 2**31

_OPTIONS = Options()


def current_trace() -> Tape:
    """The trace for this thread's next op. The caller holds the lock."""
    trace: Tape | None = thread.trace
    if trace is not None and not trace.has_run:
        has_room = len(trace.nodes) < MAX_NODES and trace.held_bytes < MAX_HELD_BYTES
        if has_room and trace.default_dtype is torch.get_default_dtype():
            return trace
        run(trace)
    thread.trace = trace = Tape()
    return trace


def hold(tensor: torch.Tensor) -> None:
    """Count a new tensor that this thread's trace may come to keep alive."""
    with lock:
        current_trace().held_bytes += tensor.nbytes


def sync() -> None:
    """Compile and run what this thread has recorded, and start a new trace."""
    if thread.trace is not None:
        run(thread.trace)


def run(trace: Tape) -> None:
    with lock:
        if trace.has_run:
            return
        cells = trace.waiting()
        layouts = {cell.contents.row: cell.layout for cell in cells}
        results = sorted(layouts.keys() - trace.inputs.keys())
        values, error = dict(trace.inputs), None
        if results:
            with pristine_state(), _default_dtype(trace.default_dtype):
                computed, error = _compute(trace, results)
                values |= {row: _laid_out(x, layouts[row]) for row, x in zip(results, computed)}
        for cell in cells:
            cell.settle(values[cell.contents.row])
        trace.close()
    if error is not None:
        raise error


def _compute(trace: Tape, results: list[int]) -> tuple[Sequence[Any], Exception | None]:
    rows, digest = trace.wiring.needed(results)
    inputs = [_input(trace, row) for row in rows if row in trace.inputs]
    error = None
    try:
        outputs = _compiled(trace, rows, results, digest)(*inputs)
    except Exception as failure:
        # One bad index should not cost the user every other tensor that was pending.
        outputs, error = _salvage(build_graph(trace, rows, results)[0], inputs), failure
    return outputs, error


def _input(trace: Tape, row: int) -> torch.Tensor:
    node, value = trace.nodes[row], trace.inputs[row]
    if type(node) is Scalar:
        return torch.scalar_tensor(value, dtype=node.layout.dtype, device=node.layout.device)
    return value


def _compiled(trace: Tape, rows: list[int], results: list[int], digest: int) -> Callable[..., Any]:
    session = backend.session
    # Kept among the blocks, so that whatever drops those drops it too.
    key = ("lazy", digest, memory_key(Keyed.LAZY_TRACE, (), _OPTIONS))
    counts.executions += 1
    if key in session.blocks:
        counts.cache_hits += 1
        return session.blocks[key]
    counts.compiles += 1
    compiled, _ = compile_call(*build_graph(trace, rows, results), _OPTIONS, session)
    session.blocks[key] = compiled
    return compiled


def _laid_out(output: Any, layout: LazyLayout) -> Any:
    """Views were worked out for these strides, whatever a kernel chose."""
    if type(output) is Failed or (
        output.stride() == layout.strides and not output.storage_offset()
    ):
        return output
    return output.new_empty_strided(layout.shape, layout.strides).copy_(output)


def _salvage(gm: fx.GraphModule, inputs: Sequence[torch.Tensor]) -> Sequence[Any]:
    """Runs the ops one by one. What depends on one that raises is `Failed`."""
    return _Salvager(gm).run(*inputs)


class _Salvager(fx.Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        given = (x if isinstance(x, list) else [x] for x in (*args, *kwargs.values()))
        if failed := next((x for x in itertools.chain(*given) if type(x) is Failed), None):
            return failed
        try:
            return target(*args, **kwargs)
        except Exception as error:
            return Failed(f"{target} failed: {error}")


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
