"""Traces and compiles a model for one set of sizes, without running it or changing it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from .._compat.dynamo.weights import outside_tracing
from .._compat.dynamo.whole_frame import (
    FrameFacts,
    frame_facts,
    from_the_graph,
    hide_contents,
    one_whole_frame,
    reason_of,
)
from .._compat.machine import using_instruction_set
from .._compat.modules.tables import buffer_table
from .._compat.tensors import symbols
from .._compat.tensors.examples import example_of
from ..aot.call import CompiledCall
from ..context.options import Options
from ..context.session import Session
from ..driver import compile_call
from ..errors import CompileError
from ..ir.expressions import from_sympy
from ..regions.model import compile_model
from ..regions.sharing import OwnBackend
from ..runtime.expressions import Apply, Expression, Variable, apply, variables_of
from .contents import Varying
from .examples import FreshArguments

# Stands for the first number among a graph's results. No size or constant is as odd.
_FIRST_NUMBER = 0x7E57_AB1E_0000_0000
_FIRST_FLOAT = -0x7E57_AB1E_0000 - 0.5
NEEDS_WRAPPERS = (
    "firesteel.save cannot save a call that needs more than its kernels: one with a tensor "
    "subclass that is no weight, several streams, a change of an input's shape or of torch's "
    "modes, or an update in place of tensors that overlap."
)


class Rebound(NamedTuple):
    """A buffer that the model assigns a new tensor to."""

    name: str
    old: Tensor | None
    new: object


@dataclass
class Traced:
    """All that one trace found."""

    instance: FreshArguments
    calls: dict[str, CompiledCall] = field(default_factory=dict)  # By instruction set.
    # The graph's inputs: an expression for a size, and otherwise the real value.
    inputs: list[object] = field(default_factory=list)
    # What stood for each of the graph's results, and its example.
    outputs: list[tuple[object, object]] = field(default_factory=list)
    result: object = None  # What the model returned, with those stand-ins.
    rebound: list[Rebound] = field(default_factory=list)
    # Dynamo's symbols, and what it assumed, over the named sizes.
    symbols: dict[str, Expression] = field(default_factory=dict)
    conditions: list[Expression] = field(default_factory=list)
    reads_key_order: bool = False
    reads_storages: bool = False


class _Entry(nn.Module):
    """Makes a function a module, so that its owner's layers are found."""

    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__()
        self.function = function
        self.owner = getattr(function, "__self__", None)

    def forward(self, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        if not torch.compiler.is_compiling():
            raise CompileError("firesteel.save needs Dynamo, which is switched off.")
        hide_contents()
        # With the second result there is a graph, even if the model computes nothing.
        return from_the_graph(self.function(*args, **kwargs)), torch.empty(0, device="cpu")


def trace(
    function: Callable[..., object],
    instance: FreshArguments,
    options: Options,
    sessions: Mapping[str, Session],
) -> Traced:
    """Compiles a call for each instruction set that has a session."""
    backend = _SavingBackend(Traced(instance), options, sessions)
    entry = _Entry(function)
    compiled = compile_model(entry, {"backend": backend, "fullgraph": True, "dynamic": False})
    traced = backend.traced
    try:
        with one_whole_frame():
            traced.result, _ = compiled.forward(instance.args, instance.kwargs)
    except Exception as error:
        if (reason := reason_of(error)) is None:
            raise
        if isinstance(reason, BaseException):
            raise reason from None
        raise CompileError(
            f"firesteel.save cannot trace the model as one graph. {reason}"
        ) from None
    finally:
        for name, table, before in backend.tables:
            changed = [key for key in table if table[key] is not before.get(key)]
            traced.rebound += [Rebound(f"{name}.{k}", before.get(k), table[k]) for k in changed]
            table.clear()
            table.update(before)
        vars(backend).clear()  # Dynamo keeps a backend for good, and this one holds the weights.
    return traced


class _SavingBackend(OwnBackend):
    """Compiles the graph, and gives Dynamo a function that only notes what it is called with."""

    def __init__(self, traced: Traced, options: Options, sessions: Mapping[str, Session]) -> None:
        super().__init__()
        self.__name__ = "firesteel"
        self.traced = traced
        # The tables of buffers that Dynamo is about to change, with what they hold now.
        self.tables: list[tuple[str, dict[str, Any], dict[str, Any]]] = []
        self._options, self._sessions = options, sessions

    def __call__(self, gm: GraphModule, examples: Sequence[object]) -> Callable[..., object]:
        traced = self.traced
        hide_contents()
        self._allow_effects(frame_facts())
        (returned,) = gm.graph.output_node().args
        results = [example_of(node) for node in returned]  # type: ignore[union-attr, arg-type]
        traced.reads_storages = any("as_strided" in str(node.target) for node in gm.graph.nodes)
        for name, session in self._sessions.items():
            with using_instruction_set(name):
                _, call = compile_call(gm, examples, self._options, session)
            if call is None:
                raise CompileError(NEEDS_WRAPPERS)
            traced.calls[name] = call
        self._read_sizes(frame_facts())
        sizes = {
            at: self._over_named_sizes(symbols.expression(x))
            for at, x in enumerate(examples)
            if isinstance(x, torch.SymInt)
        }
        traced.outputs = [(_stand_in(at, x), x) for at, x in enumerate(results)]

        def note_inputs(*args: object) -> object:
            traced = self.traced
            traced.inputs = [sizes.get(at, arg) for at, arg in enumerate(args)]
            return [stand_in for stand_in, _ in traced.outputs]

        return note_inputs

    def _allow_effects(self, facts: FrameFacts) -> None:
        """Refuses a change to a Python object, unless it is an assignment to a buffer."""
        effects = [*facts.other_effects]
        self.tables = []
        for name, value, owner in facts.changed:
            if isinstance(owner, nn.Module) and value is buffer_table(owner):
                self.tables.append((name.rpartition(".")[0], value, dict(value)))
            else:
                effects.append(f"changes {name}")
        if effects:
            raise CompileError(
                "firesteel.save cannot save a Python side effect: the model "
                f"{', and '.join(effects)}. "
                "Keep what changes from call to call in a buffer. If the model only sets "
                "something up in its first call, call it once before saving."
            )
        self.traced.reads_key_order = facts.reads_key_order

    def _read_sizes(self, facts: FrameFacts) -> None:
        traced, equalities = self.traced, []
        for real, sizes in facts.symbolic_inputs:
            own = real.shape if isinstance(real, Tensor) else [int(real)]
            for rule, size in zip(traced.instance.rules.get(id(real), own), sizes):
                if size.is_Symbol and size.name not in traced.symbols:
                    traced.symbols[size.name] = expression_for(rule)
                else:
                    equalities.append((rule, size))
        found = [*map(self._over_named_sizes, facts.conditions)]
        found += [apply("eq", expression_for(x), self._over_named_sizes(y)) for x, y in equalities]
        traced.conditions = [
            x for x in dict.fromkeys(found) if variables_of(x) and not _is_truism(x)
        ]

    def _over_named_sizes(self, expression: symbols.Expr) -> Expression:
        converted = from_sympy(expression)
        if not variables_of(converted) <= self.traced.symbols.keys():
            raise CompileError(
                f"firesteel.save cannot check {expression} when the model is called: it depends "
                "on more than the sizes of the arguments."
            )
        return substituted(converted, self.traced.symbols)


def _is_truism(condition: Expression) -> bool:
    return isinstance(condition, Apply) and condition == apply("eq", *condition.operands[:1] * 2)


def expression_for(rule: int | Varying) -> Expression:
    if isinstance(rule, int):
        return rule
    size: Expression = Variable(rule.name)
    size = size if rule.scale == 1 else apply("mul", rule.scale, size)
    return apply("add", size, rule.offset) if rule.offset else size


def substituted(expression: Expression, values: Mapping[str, Expression]) -> Expression:
    if isinstance(expression, Apply):
        operands = tuple(substituted(operand, values) for operand in expression.operands)
        return replace(expression, operands=operands)
    is_variable = isinstance(expression, Variable)
    return values.get(str(expression), expression) if is_variable else expression


def _stand_in(position: int, example: object) -> object:
    if isinstance(example, Tensor) and (example.shape, example.dtype) == ((), torch.float64):
        # Dynamo returns a float in such a tensor, and reads it afterwards.
        with outside_tracing():
            return torch.tensor(_FIRST_FLOAT + position, dtype=example.dtype, device="cpu")
    if isinstance(example, Tensor):
        return torch.empty([1] * example.dim(), dtype=example.dtype, device="meta")
    return _FIRST_NUMBER + position
