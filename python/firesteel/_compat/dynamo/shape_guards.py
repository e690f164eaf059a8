"""Reading and installing the guards of the frame that Dynamo is compiling."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch._guards import TracingContext, detect_fake_mode, tracing
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from ..tensors.examples import plain_tensors
from ..tensors.symbols import is_read_from_input

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


@contextmanager
def tracing_context(example_inputs: Sequence[Any]) -> Iterator[None]:
    """Dynamo's context, or a new one for a graph that came some other way."""
    if TracingContext.try_get() is not None:
        yield
    else:
        mode = detect_fake_mode(example_inputs) or FakeTensorMode(shape_env=ShapeEnv())
        with tracing(TracingContext(mode)):
            yield


def symbolic_scalars(example_inputs: Sequence[Any]) -> list[Any]:
    """The symbolic inputs, then any sizes, strides and offsets in symbols that those lack."""
    scalars = [x for x in example_inputs if isinstance(x, SYMBOLIC)]
    known = _symbols(scalars)
    for example in example_inputs:
        for tensor in plain_tensors(example) if isinstance(example, torch.Tensor) else ():
            if not tensor._has_symbolic_sizes_strides or tensor.is_nested:
                continue
            for size in (*tensor.shape, *tensor.stride(), tensor.storage_offset()):
                if isinstance(size, torch.SymInt) and not size.node.expr.free_symbols <= known:
                    scalars.append(size)
                    known |= size.node.expr.free_symbols if size.node.expr.is_Symbol else set()
    return scalars


def example_values(scalars: Sequence[Any]) -> list[Any] | None:
    """Their values in this call, read without a guard. None if one depends on a tensor's data."""
    hints = [scalar.node.hint for scalar in scalars]
    return None if any(hint is None or isinstance(hint, SYMBOLIC) for hint in hints) else hints


def identity(scalars: Sequence[Any]) -> tuple[Any, ...]:
    """Equal only for the very same symbols of the same frame."""
    frame = weakref.ref(TracingContext.get().guards_context)
    return (frame, *(scalar.node._expr for scalar in scalars))


def guard_count() -> int:
    environment = _shape_env()
    return len(environment.guards) if environment else 0


def guards_other_symbols(scalars: Sequence[Any], since: int) -> bool:
    """Whether a guard added `since` an earlier `guard_count()` is about more than `scalars`."""
    if guard_count() == since:
        return False
    symbols = {symbol for scalar in scalars for symbol in scalar.node.expr.free_symbols}
    is_other = any(not _is_about(guard, symbols) for guard in _shape_env().guards[since:])
    # A guard that fixes a symbol leaves none in its own expression.
    return is_other or any(about - symbols for _, about in guards_on_contents(since))


def guards_on_contents(since: int) -> Iterator[tuple[Any, set[Any]]]:
    """Each condition on numbers that are read out of inputs, with the symbols of those."""
    environment = _shape_env()
    for guard in environment.guards[since:] if environment else ():
        if about := {x for x in guard.expr.free_symbols if is_read_from_input(environment, x)}:
            yield guard.expr, about


def describe(scalars: Sequence[Any]) -> str | None:
    """All that is known of `scalars` as a Python expression over their positions, if it can be."""
    if not scalars:
        return "True"
    if example_values(scalars) is None or not all(type(x) is torch.SymInt for x in scalars):
        return None
    symbols = _symbols(scalars)
    if any(not scalar.node.expr.free_symbols <= symbols for scalar in scalars):
        return None
    # Older guards count too: the compiler may have leant on what they had made known.
    relevant = [guard for guard in _shape_env().guards if _is_about(guard, symbols)]
    return _shape_env().produce_guards_expression(scalars, guards=relevant) or "True"


def evaluate(expression: str, values: Sequence[Any]) -> bool:
    """On symbolic values, this adds the guards that make the answer last."""
    return expression == "True" or bool(_shape_env().evaluate_guards_expression(expression, values))


def _is_about(guard: Any, symbols: set[Any]) -> bool:
    return _shape_env().replace(guard.expr).free_symbols <= symbols


def _symbols(scalars: Sequence[Any]) -> set[Any]:
    """The symbols whose values can be read straight from one of `scalars`."""
    return {scalar.node.expr for scalar in scalars if scalar.node.expr.is_Symbol}


def _shape_env() -> Any:
    context = TracingContext.try_get()
    mode = context and context.fake_mode
    return mode.shape_env if mode else None
