"""Notes, while a block is first compiled, which of its values forward saves and which are lost."""

import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ..._compat.aot import aot_autograd
from ..._compat.aot.partition import (
    draw_before,
    forward_inputs,
    has_side_effects,
    is_from_backward,
    is_token,
)
from ..._compat.dynamo.gradient_calls import RECURRENT_FUNCTIONS
from ..._compat.global_state import TracingModes
from ..._compat.tensors import symbols
from ..._compat.tensors.examples import (
    example_of,
    example_size,
    fixed_number,
    inner_values,
    storage_of,
)
from ...context.options import Options
from ...graph.editing import arguments
from ...runtime.linked import SizeSource
from ..saved import Shrinking, reads_only_the_sign
from .blueprint import Blueprint, TensorInput
from .formulas import is_formula
from .listing import Listing, NotDifferentiable, list_graph
from .names import Name, input_name, name_values, shrunk_name, state_name
from .origin import Holding, Origin
from .turns import is_turn, turned_by

_NAME = "firesteel_name"


class Notes:
    def __init__(self, module: torch.nn.Module, examples: Sequence[object], options: Options):
        # No example is kept: they are real tensors, and AOTAutograd holds these notes for good.
        tensors = {at: x for at, x in enumerate(examples) if isinstance(x, torch.Tensor)}
        self._input_count = len(examples)
        self._requires_grad = {at: x.requires_grad for at, x in tensors.items()}
        self._takes_subclass = any(inner_values(x) is not None for x in examples)
        self._module, self._options = module, options
        self._modes = TracingModes.current({x.device.type for x in tensors.values()})
        self._refusal: str | None = None

    def read_joint(self, joint: Graph) -> None:
        """Name its values, before any pass has changed it."""
        try:
            self._listing = self._list()
            self._inputs = [x for x in forward_inputs(joint) if not is_token(x)]
            if has_side_effects(joint):
                raise NotDifferentiable("it has side effects")
            self._read_inputs([example_of(x) for x in self._inputs])
        except NotDifferentiable as reason:
            self._refusal = str(reason)
            return
        self._names = name_values(joint, self._plain_inputs())
        self._operands = {node: node.all_input_nodes for node in joint.nodes}
        self._signs = {
            (user, x)
            for user, operands in self._operands.items()
            for x in operands
            if reads_only_the_sign(user, x)
        }
        for node, name in self._names.items():
            node.meta[_NAME] = node.name, _form(node), name

    def read_replacements(self, replaced: Mapping[Node, Node]) -> None:
        for old, new in replaced.items():
            if _NAME in old.meta:
                new.meta[_NAME] = new.name, _form(new), old.meta[_NAME][2]

    def read_saved(self, forward: Graph, first_saved: int) -> None:
        """Name what is saved, just after partitioning."""
        results = enumerate(arguments(forward.output_node())[0][first_saved:], first_saved)
        tensors = {at: x for at, x in results if isinstance(example_of(x), torch.Tensor)}
        self._saved = {at: _saved_name(node) for at, node in tensors.items()}
        self._shrunk: dict[Name, Shrinking] = {}
        self._turned: dict[int, Name] = {}
        for at, node in tensors.items():
            turns = []
            while (name := _saved_name(node)) is None and is_turn(node):
                turns.append(node)
                node = node.all_input_nodes[0]
            if turns and name is not None and name not in self._shrunk:
                self._saved[at], self._shrunk[name] = shrunk_name(name), turned_by(turns)
                self._turned[at] = name

    def read_shrunk(self, shrunk: Mapping[int, Shrinking]) -> None:
        for at, shrinking in shrunk.items():
            if at in self._turned:
                self._saved[at] = None
                del self._shrunk[self._turned[at]]
            elif (name := self._saved[at]) in self._shrunk:
                self._saved[at] = None
            elif name is not None:
                self._saved[at] = shrunk_name(name)
                self._shrunk[name] = shrinking

    def origin(self) -> Origin:
        """Sum it all up, while forward compiles."""
        returned, written = aot_autograd.returned_values(), aot_autograd.written_positions()
        if returned is None:
            self._refusal = "it changes an input's shape in place"
        elif self._refusal is None and self._overlap(written):
            self._refusal = "it writes to inputs that share memory"
        if returned is None or self._refusal is not None:
            return Origin(Holding(), str(self._refusal))
        saved = tuple(self._saved.values())
        places = {name: at for at, name in enumerate(saved)}
        holding = Holding(
            tuple(at for at, is_required in self._requires_grad.items() if is_required),
            tuple(at for at in self._needed(saved) if at in self._requires_grad),
            written,
            {at: places[name] for at in self._requires_grad if (name := input_name(at)) in places},
            tuple(self._sources.values()),
        )
        blueprint = Blueprint(
            *(self._listing, self._forms, self._hints, self._modes, self._options),
            *(returned, saved, self._shrunk, uuid.uuid4().bytes),
        )
        return Origin(holding, blueprint)

    def _list(self) -> Listing:
        if not isinstance(self._module, GraphModule):
            raise NotDifferentiable("compiled autograd made it")
        if self._takes_subclass:
            raise NotDifferentiable("it takes a tensor subclass")
        return list_graph(self._module)

    def _read_inputs(self, values: Sequence[object]) -> None:
        if len(values) != self._input_count:
            raise NotDifferentiable("its graph holds tensors that are not among its inputs")
        self._sources: dict[symbols.Expr, SizeSource] = {}
        self._hints: dict[symbols.Expr, int] = {}
        used: set[symbols.Expr] = set()

        def read(size: int | torch.SymInt, source: SizeSource) -> symbols.Expr | int:
            if isinstance(size, int) or (expression := symbols.expression(size)).is_number:
                return example_size(size)
            used.update(expression.free_symbols)
            if expression.is_Symbol and expression not in self._sources:
                self._sources[expression], self._hints[expression] = source, example_size(size)
            return expression

        def form(at: int, x: object) -> TensorInput | symbols.Expr | int:
            if isinstance(x, int | torch.SymInt):
                return read(x, SizeSource(at))
            if not isinstance(x, torch.Tensor) or storage_of(x) is None:
                raise NotDifferentiable("it takes what is neither a dense tensor nor an integer")
            return TensorInput(
                tuple(read(n, SizeSource(at, "size", dim)) for dim, n in enumerate(x.shape)),
                tuple(read(n, SizeSource(at, "stride", dim)) for dim, n in enumerate(x.stride())),
                *(example_size(x.storage_offset()), x.dtype, x.device),
            )

        self._forms = tuple(form(at, x) for at, x in enumerate(values))
        if not used <= self._sources.keys():
            raise NotDifferentiable("its inputs do not give all of its sizes")

    def _plain_inputs(self) -> dict[int, Node]:
        """Leave out changing numbers, which only AOTAutograd's trace turns into tensors."""
        graph: Any = self._module.graph
        return {
            at: self._inputs[at]
            for at, node in enumerate(graph.find_nodes(op="placeholder"))
            if not any(
                user.target == "item" and fixed_number(example_of(user)) is None
                for user in node.users
            )
        }

    def _overlap(self, written: frozenset[int]) -> bool:
        storages = [storage_of(example_of(x)) for x in self._inputs]
        return any(storages.count(storages[at]) > 1 for at in written)

    def _needed(self, saved: Sequence[Name | None]) -> list[int]:
        """Find the inputs that it takes to get all that eager would have saved."""
        # Derivatives trace these step by step, and so find nothing that was saved.
        if any(
            row.target in RECURRENT_FUNCTIONS for row in self._listing.rows if callable(row.target)
        ):
            return [*range(len(self._inputs))]
        known = {*saved, *(name for name, way in self._shrunk.items() if way.is_exact)} - {None}
        (output,) = (x for x in self._operands if x.op == "output")
        waiting = [x for x in self._operands[output] if is_from_backward(x)]
        reached = set(waiting)
        while waiting:
            user = waiting.pop()
            for node in self._operands[user]:
                name = self._names.get(node)
                if node in reached or isinstance(example_of(node), torch.SymInt):
                    continue
                if name in known and not is_formula(node):
                    continue
                if name not in self._shrunk or (user, node) not in self._signs:
                    reached.add(node)
                    waiting.append(node)
        return [at for at, node in enumerate(self._inputs) if node in reached]


def _form(node: Node) -> object:
    value = example_of(node)
    if storage_of(value) is None:
        return None
    return value.dtype, [*map(example_size, value.shape)]


def _saved_name(node: Node) -> Name | None:
    if (draw := draw_before(node)) is not None:
        return state_name(draw.meta[_NAME][2]) if _NAME in draw.meta else None
    # Passes copy `meta` to new nodes, and pad old ones.
    owner, form, name = node.meta.get(_NAME, (None, None, None))
    return name if owner == node.name and form == _form(node) else None
