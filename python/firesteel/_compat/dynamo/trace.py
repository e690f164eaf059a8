"""Reading and extending a trace that Dynamo has under way."""

import operator
import os
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NoReturn, TypeVar

import torch
from torch import fx
from torch._dynamo import config, exc, polyfills, variables
from torch._dynamo.source import GlobalSource, RandomValueSource, SyntheticLocalSource
from torch._dynamo.variables.builder import GraphArg, VariableBuilder, wrap_fx_proxy
from torch._subclasses.fake_tensor import FakeTensor

from ..internals import internal
from ..patches import Patch
from .variables import Variable

T = TypeVar("T")
RESTARTS = (exc.RestartAnalysis, exc.SkipFrame)
GraphBreak = exc.Unsupported
_BUILTINS = internal(variables.builtin.__name__, "BaseBuiltinVariable", "BuiltinVariable")


class Trace:
    """One instruction translator, seen through the few operations that are needed."""

    def __init__(self, tx: Any) -> None:
        self.tx = tx
        self.output = tx.output

    # Looking at variables.

    @staticmethod
    def graph_value(variable: Variable) -> torch.Tensor | torch.SymInt | None:
        """The fake value of a plain tensor or a symbolic integer."""
        if type(variable) not in (variables.TensorVariable, variables.SymNodeVariable):
            return None
        value = variable.as_proxy().node.meta.get("example_value")
        return value if type(value) in (FakeTensor, torch.SymInt) else None

    @staticmethod
    def node(variable: Variable) -> fx.Node:
        return variable.as_proxy().node

    @staticmethod
    def is_constant(variable: Variable) -> bool:
        return isinstance(variable, variables.ConstantVariable)

    @staticmethod
    def class_of(variable: Variable) -> type | None:
        try:
            return variable.python_type()
        except NotImplementedError:
            return None

    def elements(self, sequence: Variable) -> list[Variable]:
        if type(sequence) in (variables.TupleVariable, variables.ListVariable):
            return list(sequence.items)
        return [self.item(sequence, index) for index in range(self.length(sequence))]

    def entries(self, mapping: Variable) -> dict[Any, Variable] | None:
        """None unless every key is a constant."""
        keys = [key.realize() for key in self.elements(self.call(list, mapping))]
        if not all(map(self.is_constant, keys)):
            return None
        return {key.value: self.item(mapping, key.value) for key in keys}

    def attributes(self, instance: Variable) -> dict[str, Variable]:
        pending = self.output.side_effects.store_attr_mutations.get(instance, {})
        return {
            name: pending[name] if name in pending else self.call(getattr, instance, name)
            for name in sorted({*vars(instance.value), *pending})
            if not isinstance(pending.get(name), variables.DeletedVariable)
        }

    def tensor_has_attributes(self, tensor: Variable) -> bool:
        real = self.real_input(self.node(tensor))
        if isinstance(real, torch.SymInt):
            return False
        # `nn.Buffer` sets `persistent`. Like a private name, it counts only if the layer reads it.
        names = getattr(real, "__dict__", {}).keys() - {"persistent"}
        own = [name for name in names if not name.startswith("_")]
        # `requires_grad_` stores a `grad`, which no shared layer may ask for anyway.
        stored = self.output.side_effects.store_attr_mutations.get(tensor, {})
        return bool(own or stored.keys() - {"grad"})

    def length(self, container: Variable) -> int:
        return self.call(len, container).as_python_constant()

    def item(self, container: Variable, key: Hashable) -> Variable:
        return self.call(operator.getitem, container, key)

    # Making variables.

    def wrap(self, value: Any) -> Variable:
        """A variable for a constant, a function, a class or a container of variables."""
        return variables.VariableTracker.build(self.tx, value)

    def call(self, function: Any, *args: Any) -> Variable:
        return self.wrap(function).call_function(self.tx, [self.wrap(arg) for arg in args], {})

    def call_method(self, variable: Variable, name: str, *args: Any) -> Variable:
        return variable.call_method(self.tx, name, [self.wrap(arg) for arg in args], {})

    def wrap_guarded(self, name: str, value: object) -> Variable:
        """A variable for an object that is kept, and guarded, as long as the compiled frame."""
        source = GlobalSource(self.output.install_global_by_id(name, value))
        return VariableBuilder(self.tx, source)(value)

    def add_node(self, target: Callable[..., object], *args: object, **constants: int) -> fx.Node:
        return self._add_proxy(target, args, **constants).node

    def _add_proxy(
        self, target: Callable[..., object], args: Sequence[object], **constants: int
    ) -> fx.Proxy:
        tracer = self.output.root_tracer
        proxies = tuple(fx.Proxy(arg, tracer) if isinstance(arg, fx.Node) else arg for arg in args)
        return self.output.create_proxy("call_function", target, proxies, constants)

    def add_value(
        self, value: torch.Tensor | torch.SymInt, target: Callable[..., Any], *args: Any
    ) -> Variable:
        """Add a node whose fake result is already known."""
        proxy = self._add_proxy(target, args)
        if isinstance(value, torch.SymInt):
            return variables.SymNodeVariable.create(self.tx, proxy, value)
        return wrap_fx_proxy(self.tx, proxy, example_value=value)

    def add_module_input(self, module: Variable) -> fx.Node:
        """Have the graph receive the module itself, which is far cheaper than its tensors."""
        node = self.output.root_tracer.create_graph_input(
            "layer", None, 0, source=module.source
        ).node
        node.meta["grapharg"] = GraphArg(module.source, 0, False, None, is_tensor=False)
        return node

    # The graph so far.

    @property
    def graph(self) -> fx.Graph:
        return self.output.graph

    def inputs(self) -> list[fx.Node]:
        return self.graph.find_nodes(op="placeholder")

    def graph_attribute(self, name: str) -> object:
        return self.output.nn_modules[name]

    @staticmethod
    def real_input(node: fx.Node) -> Any:
        argument = node.meta.get("grapharg")
        return None if argument is None else argument.example

    @staticmethod
    def is_made_per_call(node: fx.Node) -> bool:
        """Whether the frame computes this input, so that each use in the source has its own."""
        source = getattr(node.meta.get("grapharg"), "source", None)
        return isinstance(source, (RandomValueSource, SyntheticLocalSource))

    def first_versions(self) -> dict[fx.Node, int]:
        """The version counter that each tensor input had when it was made."""
        tensors = [
            node for node in self.inputs() if isinstance(node.meta["example_value"], torch.Tensor)
        ]
        return dict(zip(tensors, self.output.root_tracer._input_versions_at_beginning, strict=True))

    def last_node(self) -> fx.Node:
        return self.graph._root.prev

    def nodes_after(self, mark: fx.Node) -> Iterator[fx.Node]:
        node = mark.next
        while node.op != "root":
            if node.op != "placeholder":
                yield node
            node = node.next

    def erase(self, nodes: Sequence[fx.Node]) -> None:
        for node in reversed(nodes):
            # Dynamo remembers these by value, and drops the unused ones itself.
            if node.op != "get_attr":
                self.graph.erase_node(node)

    # The trace as a whole.

    def can_be_cut(self) -> bool:
        """False inside a higher-order operator, and where the graph may take its own gradient."""
        if config.trace_autograd_ops:
            return False
        return self.output.is_root_tracer() and torch._C._functorch.peek_interpreter_stack() is None

    def function_modes(self) -> tuple[int, ...]:
        return tuple(map(id, self.tx.symbolic_torch_function_state.mode_stack))

    @staticmethod
    def self_contained() -> AbstractContextManager[Any]:
        """For a call that the caller checks for lasting side effects, and catches errors of."""
        return config.patch(
            specialize_float=True,
            nested_graph_breaks=False,
            skip_fwd_side_effects_in_bwd_under_checkpoint=True,
        )

    @staticmethod
    def hiding_from_builtins(cls: type) -> AbstractContextManager[object]:
        """Make it an error to pass an instance to `isinstance`, `format` and the like.

        Dynamo answers for these itself, without asking a method of the class.
        """
        trusted = (sys.modules[cls.__module__].__file__ or "", os.path.dirname(polyfills.__file__))

        def checked(original: Any, tx: Any, fn: Variable, args: Any, kwargs: Any) -> Any:
            if (
                isinstance(fn, _BUILTINS)
                and not tx.f_code.co_filename.startswith(trusted)
                and cls in map(Trace.class_of, args)
            ):
                raise TypeError(f"{cls.__name__} is passed to a builtin")
            return original(tx, fn, args, kwargs)

        return Patch.CALL.around(checked)

    @staticmethod
    def stopping_at_type_errors() -> AbstractContextManager[object]:
        """End the trace at a `TypeError`, even one that the traced code would catch."""

        def checked(original: Any, tx: Any, error: Exception) -> Any:
            if isinstance(error, exc.ObservedTypeError):
                raise TypeError("an operand has the wrong type") from error
            return original(tx, error)

        return Patch.CATCH.around(checked)

    def frame_self(self) -> object:
        """The module whose method Dynamo is compiling as a frame of its own, if any."""
        return self.output.root_tx.f_locals.get("self")

    @property
    def may_break(self) -> bool:
        return not self.output.root_tx.one_graph

    @property
    def attempts(self) -> Any:
        """An object that is the same for every attempt at this frame."""
        return self.tx.speculation_log

    def kept_for_frame(self, make: Callable[[], T]) -> T:
        return _kept_on(self.attempts, make)

    def kept_for_attempt(self, make: Callable[[], T]) -> T:
        return _kept_on(self.output, make)


def kept_by_attempt(output: object) -> object:
    """Give what `kept_for_attempt` made for an output graph, if anything."""
    return vars(output).get("_firesteel")


def _kept_on(owner: object, make: Callable[[], T]) -> T:
    if "_firesteel" not in vars(owner):
        vars(owner)["_firesteel"] = make()
    return vars(owner)["_firesteel"]


def restart(attempts: Any, reason: str) -> NoReturn:
    """Trace the frame again. This is the one restart that a backend may raise as well."""
    attempts.clear()  # The next attempt takes another path.
    raise exc.TensorifyScalarRestartAnalysis(restart_reason=reason)


def break_graph() -> None:
    torch._dynamo.graph_break()
