"""Tracing a call as one graph, and reading what Dynamo would guard and replay around it."""

import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import sympy
import torch
from torch._dynamo import config, exc, variables
from torch._dynamo.comptime import comptime
from torch._dynamo.source import DynamicScalarSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import TracingContext
from torch.fx.experimental.sym_node import DynamicInt

from .effects import pending_effects, variables_within

# How the entry of `saving/tracing.py` reaches the model and its arguments.
_MODEL = re.compile(r"^L\['model'\](\._modules\['(function|owner)'\]|\.function|\.owner)")
_ARGUMENTS = "L['args']"


class FrameFacts(NamedTuple):
    # Each object from before the call that the frame changes: a name, it, and what holds it.
    changed: list[tuple[str, Any, object]]
    other_effects: list[str]  # As phrases: "prints".
    # Each real argument, and all else that has symbols, with its sizes or value as first traced.
    symbolic_inputs: list[tuple[Any, list[sympy.Expr]]]
    conditions: list[sympy.Basic]  # All that is assumed of those symbols.
    reads_key_order: bool  # Of a dict among the arguments.


def mark_dynamic(tensor: torch.Tensor, dims: Sequence[int]) -> None:
    for dim in dims:
        torch._dynamo.maybe_mark_dynamic(tensor, dim)


def dynamic_int(value: int) -> int:
    return DynamicInt(value)


def one_whole_frame() -> AbstractContextManager[object]:
    """Has Dynamo take floats as constants, and raise where it would fall back to eager."""
    return config.patch(specialize_float=True, allow_rnn=True, suppress_errors=False)


def hide_contents() -> None:
    """Has Dynamo assume nothing of the number in a 0-d tensor. Call it traced, and in the backend.

    It would take that number as it takes a size, and guard on it.
    """
    if torch.compiler.is_dynamo_compiling():
        comptime(_hide_contents)
    else:
        _hide_contents(None)


def _hide_contents(_: object) -> None:
    mode: Any = TracingContext.get().fake_mode
    mode.fake_tensor_converter.export = True


def from_the_graph(result: object) -> object:
    """Has the graph compute all that follows from tensors in a result, or in what the frame stores.

    Dynamo would get `x.shape` or `x.T` from the real `x`, after the graph has run. Call it traced.
    """
    comptime(_forget_sources)
    return result


def _forget_sources(context: Any) -> None:
    tx = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    roots = [tx.symbolic_locals["result"], *tx.output.side_effects.id_to_variable.values()]
    while derived := [x for x in variables_within(tx, roots) if _is_derived(x)]:
        for variable in derived:
            variable.source = None


def _is_derived(variable: Any) -> bool:
    """Whether Dynamo knows it as an attribute or a size of something else."""
    kind = type(variable)
    if issubclass(kind, variables.LazyVariableTracker) or variable.source is None:
        return False
    if issubclass(kind, variables.TensorVariable):
        return bool(variable.proxy.node.op != "placeholder")
    if issubclass(kind, variables.TupleVariable):
        return any(type(item) is variables.SymNodeVariable for item in variable.items)
    return issubclass(kind, variables.SymNodeVariable)


def reason_of(error: Exception) -> BaseException | str | None:
    """Finds what a backend raised, or why Dynamo gave up. None if Dynamo did not raise this."""
    if isinstance(error, exc.BackendCompilerFailed):
        return error.inner_exception
    return str(error) if isinstance(error, exc.TorchDynamoException) else None


def frame_facts() -> FrameFacts:
    """Reads the frame whose graph is being compiled."""
    tx = InstructionTranslator.current_tx()
    output: Any = tx.output
    scope = {"L": tx.f_locals, "G": output.global_scope}

    def real(source: Any) -> Any:
        return source.get_value({"G": scope["G"]}, {"L": scope["L"]}, {}) if source else None

    changed: list[tuple[str, Any, object]] = []
    for address in pending_effects(tx, (), ()).stale:
        source = (variable := output.side_effects.id_to_variable[address]).source
        attributes = [*output.side_effects.store_attr_mutations.get(variable, ())]
        is_table = getattr(source, "member", None) == "_buffers"
        table, owner = (real(source), real(source.base)) if is_table else (None, None)
        changed.append((".".join([_readable(source.name), *attributes[:1]]), table, owner))
    deferred = {
        "draws from Python's random": output.random_calls,
        "prints or logs": tx.debug_locals,
        "puts a hook on a tensor": output.side_effects.tensor_hooks,
    }
    inputs = []
    for tracked in output.tracked_fakes:
        fake, source = tracked.fake, tracked.source
        if isinstance(source, DynamicScalarSource):
            inputs.append((real(source.base), [fake.node._expr]))
        elif isinstance(fake, torch.Tensor) and fake._has_symbolic_sizes_strides:
            first = [sympy.Integer(x) if isinstance(x, int) else x.node._expr for x in fake.shape]
            inputs.append((real(source), first))
        elif isinstance(fake, torch.Tensor) and source.name.startswith(_ARGUMENTS):
            inputs.append((real(source), [*map(sympy.Integer, fake.shape)]))
    ordered = [getattr(source, "name", source) for source in output.guard_on_key_order]
    return FrameFacts(
        sorted(changed, key=lambda entry: entry[0]),
        [phrase for phrase, found in deferred.items() if found],
        inputs,
        _conditions(output.shape_env, {x for _, sizes in inputs for x in sizes if x.is_Symbol}),
        any(name.startswith(_ARGUMENTS) and name != f"{_ARGUMENTS}[1]" for name in ordered),
    )


def _conditions(environment: Any, known: set[sympy.Symbol]) -> list[sympy.Basic]:
    found = []
    for symbol in sorted(known, key=str):
        if (value := environment.replace(symbol)) != symbol and value.free_symbols <= known:
            found.append(sympy.Eq(symbol, value, evaluate=False))
        allowed = environment.var_to_range[symbol]
        if isinstance(allowed.lower, sympy.Integer):
            found.append(sympy.Ge(symbol, allowed.lower, evaluate=False))
        if isinstance(allowed.upper, sympy.Integer):
            found.append(sympy.Le(symbol, allowed.upper, evaluate=False))
    for guard in environment.guards:
        is_known = guard.expr.free_symbols <= known
        found.append(guard.expr if is_known else environment.replace(guard.expr))
    return found


def _readable(name: str) -> str:
    name = re.sub(r"^G\['__import_\w+'\]", "", _MODEL.sub("model", name))
    name = re.sub(r"\._modules\['(\w+)'\]|^G\['(\w+)'\]", lambda x: f".{x[1] or x[2]}", name)
    return (
        name.lstrip(".").replace(f"{_ARGUMENTS}[0]", "args").replace(f"{_ARGUMENTS}[1]", "kwargs")
    )
