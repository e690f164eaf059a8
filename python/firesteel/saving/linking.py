"""Writes a traced call as one program, whose constants are its blocks and its weights."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._compat.tensors import symbols
from .._compat.tensors.examples import inner_values, storage_of
from ..errors import CompileError
from ..ir.expressions import from_sympy
from ..pytree import tree_leaves, tree_structure
from ..runtime import Program
from ..runtime.actions import Argument, Assign
from ..runtime.expressions import Apply, Variable, apply, variables_of
from ..runtime.gpu import CudaKernel
from ..runtime.linked import Fixed, Given, Operand, SizeSource, Use, follow
from ..runtime.linking import Linker, name_of
from ..runtime.program import OperatorName
from .contents import Interface, Varying, describe_tensor
from .gpu import GpuKernel
from .loader import format_condition
from .structure import is_constant, places, plain_parts
from .tracing import NEEDS_WRAPPERS, Traced, expression_for, substituted
from .weights import WeightTable


class TracedCall:
    """A trace's call for one instruction set."""

    def __init__(self, traced: Traced, instruction_set: str) -> None:
        self.traced, self.instruction_set = traced, instruction_set
        self.call, blocks, _ = traced.calls[instruction_set]
        self.programs = [block.programs[0] for block in blocks]
        held = [follow(traced.inputs[x.layer], x.path) for x in self.call.held]
        self.given = [*traced.inputs, *held]
        self.input_numbers = {id(x): at for at, x in enumerate(traced.instance.tensors)}
        uses = [self._opened(use, blocks[use.block].only_launches) for use in self.call.uses]
        self.call = self.call._replace(uses=tuple(uses))

    def _opened(self, use: Use, only_launches: bool) -> Use:
        """Gives a block the tensors inside each weight that wraps some, as its wrappers would."""
        inputs: list[Operand] = []
        for operand in use.inputs:
            parts = inner_values(self.value_of(operand))
            inputs += [operand] if parts is None else map(Fixed, _innermost(parts))
        program = self.programs[use.block]
        frozen = sum(len(recipe.results) for recipe in program.prologue)
        fits = (len(inputs) + frozen, len(use.outputs)) == (
            len(program.inputs),
            len(program.outputs),
        )
        is_opened = tuple(inputs) != use.inputs
        returns_wrapper = any(inner_values(x) is not None for _, x in self.traced.outputs)
        if not (only_launches or (is_opened and fits and not returns_wrapper)):
            raise CompileError(NEEDS_WRAPPERS)
        return use._replace(inputs=tuple(inputs))

    def value_of(self, operand: Operand) -> object:
        if isinstance(operand, Fixed):
            return operand.value
        return self.given[operand.position] if isinstance(operand, Given) else None

    def written(self) -> Iterator[Tensor]:
        """Yields the arguments and the weights that the call updates."""
        for use in self.call.uses:
            values = (self.value_of(use.inputs[at]) for at in self.programs[use.block].written)
            yield from (value for value in values if isinstance(value, Tensor))
        yield from (buffer.old for buffer in self.traced.rebound if buffer.old is not None)

    def frozen(self) -> Iterator[object]:
        """Yields the weights that the call takes to be constant."""
        for use in self.call.uses:
            for recipe in self.programs[use.block].prologue:
                yield from (self.value_of(use.inputs[at]) for at in recipe.weights)


class FileLinker(Linker):
    def __init__(self, call: TracedCall, weights: WeightTable, state: Collection[object]) -> None:
        """`state` has the storages that some call updates."""
        super().__init__(call.call)
        self._traced, self._weights, self._state = call, weights, state
        self._sizes: dict[str, Variable] = {}
        self._input_storages = set(map(storage_of, call.traced.instance.tensors))
        self.capabilities: set[int] = set()
        # By the `id` of a stand-in for a tensor, or by one for a number: its place and its example.
        self._outputs = {
            id(x) if isinstance(x, Tensor) else x: (at, example)
            for at, (x, example) in enumerate(call.traced.outputs)
        }
        # The floats that Dynamo may have read out of stand-ins.
        self._floats = {
            x.item(): x for x, _ in call.traced.outputs if isinstance(x, Tensor) and not x.is_meta
        }

    def program(self, interface: Interface) -> Program:
        traced = self._traced.traced
        self._sizes = {x.name: Variable(f"size{at}") for at, x in enumerate(interface.ranges)}
        for at, block in enumerate(self._traced.programs):
            self.constants[f"block{at}"] = self._portable(block)
        self.write_uses()
        result = self._result(plain_result(traced.result, "result"))
        self._assign_buffers()
        tensors = [f"input{at}" for at in range(len(traced.instance.tensors))]
        inputs = (*tensors, *map(str, self._sizes.values()))
        return Program(inputs, tuple(self.actions), (result,), self.constants)

    def _measure(self, name: str, source: SizeSource) -> None:
        given: Any = self._outside(Given(source.position))
        dims = () if source.dim is None else (source.dim,)
        measured = apply(source.query, given, *dims) if source.query else given
        self.actions.append(Assign(name, measured))

    def _use(self, number: int, use: Use, dead: tuple[str, ...]) -> None:
        program, value_of = self._traced.programs[use.block], self._traced.value_of
        args = [
            None if at in program.unused else self.operand(x) for at, x in enumerate(use.inputs)
        ]
        for recipe in program.prologue:
            weights: Any = [value_of(use.inputs[at]) for at in recipe.weights]
            args += map(self._weight, self._weights.frozen(recipe, weights))
        results = [*map(name_of, use.outputs), *[None] * (len(program.outputs) - len(use.outputs))]
        self.enter(Variable(f"block{use.block}"), args, tuple(results), dead)

    def _aten(self, op: str, *args: Argument) -> Variable:
        function = self.named(f"aten_{op}_default", OperatorName(("aten", op, "default")))
        self.invoke(function, result := f"result{len(self.actions)}", *args)
        return Variable(result)

    def _outside(self, operand: Given | Fixed) -> Argument:
        return self._value(self._traced.value_of(operand))

    def _value(self, value: object) -> Argument:
        """Spells something that was there before the graph ran."""
        if isinstance(value, Tensor):
            if (number := self._traced.input_numbers.get(id(value))) is not None:
                return Variable(f"input{number}")
            if storage_of(value) in self._input_storages:
                raise CompileError("firesteel.save cannot follow how the model views an argument.")
            return self._weight(self._weights.own(value, storage_of(value) in self._state))
        if isinstance(value, Variable | Apply):
            return substituted(value, self._sizes)
        if rules := self._traced.traced.instance.rules.get(id(value)):
            return self._value(expression_for(rules[0]))
        if not is_constant(value):
            raise CompileError(f"firesteel.save cannot save the model's {type(value).__name__}.")
        return value

    def _weight(self, weight: Any) -> Variable:
        return self.named(f"weight{weight.number}", weight)

    def _output(self, value: object) -> tuple[int, Any] | None:
        is_number = isinstance(value, int)
        return self._outputs.get(value if is_number else id(value))

    def _leaf(self, value: object) -> Argument:
        if isinstance(value, float) and value in self._floats:
            return self._aten("_local_scalar_dense", self._leaf(self._floats[value]))
        output = self._output(value)
        return self.operand(self.call.results[output[0]]) if output else self._value(value)

    def _result(self, value: object) -> Argument:
        if isinstance(value, dict):
            return {key: self._result(item) for key, item in value.items()}
        if isinstance(value, tuple | list):
            return type(value)(map(self._result, value))
        # It may be a view of a buffer's old value, which is about to be overwritten.
        is_at_risk = isinstance(value, Tensor) and self._traced.traced.rebound
        return self._aten("clone", self._leaf(value)) if is_at_risk else self._leaf(value)

    def _assign_buffers(self) -> None:
        copies = []
        for name, old, new in self._traced.traced.rebound:
            like = output[1] if (output := self._output(new)) else new
            kinds = [self._describe(x) if isinstance(x, Tensor) else None for x in (old, like)]
            if kinds[0] is None or kinds[0] != kinds[1] or id(new) in self._sized_inputs():
                raise CompileError(
                    f"firesteel.save needs the buffer {name} to keep its type and sizes, but the "
                    f"model changes it from {kinds[0]} to {kinds[1]}."
                )
            copies.append((self._value(old), self._aten("clone", self._leaf(new))))
        for target, source in copies:
            self._aten("copy_", target, source)

    def _sized_inputs(self) -> set[int]:
        rules = self._traced.traced.instance.rules
        return {key for key, sizes in rules.items() if any(isinstance(x, Varying) for x in sizes)}

    def _portable(self, constant: object) -> object:
        """Leaves out what ties a program's constant to this process."""
        if isinstance(constant, Program):
            for op in constant.fallback_ops:
                if op.startswith("higher_order."):
                    raise CompileError(
                        f"firesteel.save cannot save {op}, which runs in Python in the code for "
                        f"{self._traced.instruction_set}. Other instruction_sets may have a kernel."
                    )
            portable = {name: self._portable(x) for name, x in constant.constants.items()}
            return replace(constant, constants=portable)
        if isinstance(constant, CudaKernel):
            self.capabilities.add(constant.capability)
            return GpuKernel.of(constant)
        return self._weights.own(constant) if isinstance(constant, Tensor) else constant

    def result_types(self) -> dict[str, str]:
        """Describes each result, for people."""
        found = {}
        for place, value in places(plain_result(self._traced.traced.result, "result"), "result"):
            like = output[1] if (output := self._output(value)) else value
            found[place] = self._describe(like)
        return found

    def _describe(self, value: object) -> str:
        traced = self._traced.traced
        rules = traced.instance.rules.get(id(value))
        if isinstance(value, Tensor):
            sizes = tuple(map(str, rules) if rules else map(self._describe, value.shape))
            return describe_tensor(value.dtype, sizes, value.device.type)
        if isinstance(value, torch.SymInt):
            size = from_sympy(symbols.expression(value))
            is_known = variables_of(size) <= traced.symbols.keys()
            return format_condition(substituted(size, traced.symbols)) if is_known else "?"
        if isinstance(value, float) and value in self._floats:
            return "a number"
        return str(rules[0]) if rules else repr(value) if is_constant(value) else "a number"


def _innermost(values: list[object]) -> Iterator[object]:
    for value in values:
        parts = inner_values(value)
        yield from [value] if parts is None else _innermost(parts)


def plain_result(value: Any, place: str) -> object:
    """Turns what a model returned into tuples, lists and dicts."""
    if isinstance(value, Tensor | int) or is_constant(value):
        return value
    parts = plain_parts(value)
    if parts is None and _is_hugging_face_cache(value):
        parts = tuple(tuple(x for x in layer if isinstance(x, Tensor)) for layer in value)
    if parts is None and not tree_structure(value).is_leaf():
        parts = tree_leaves(value, lambda part: part is not value)
    if parts is None:
        raise CompileError(
            f"firesteel.save cannot save {place}, a {type(value).__name__}. Results are tensors, "
            "numbers, strings and None, in tuples, lists, dicts and dataclasses."
        )
    if isinstance(parts, dict):
        return {key: plain_result(item, f"{place}[{key!r}]") for key, item in parts.items()}
    return type(parts)(plain_result(item, f"{place}[{at}]") for at, item in enumerate(parts))


def _is_hugging_face_cache(value: object) -> bool:
    names = [(kind.__module__, kind.__name__) for kind in type(value).__mro__]
    return ("transformers.cache_utils", "Cache") in names and hasattr(value, "__iter__")
