"""A graph's nodes as leaves and rows, arranged so that equal layers give equal rows.

Three kinds of node would tie a layer to the rest of the graph, and are taken out of line:

- A size is a leaf, known by its expression. Which tensor it was read from does not matter.
- Other scalars and constant tensors move to just before their readers.
- Switches of grad mode, autocast, inference mode and attention kernels become the `Modes` of the
  rows that they enclose.
"""

import bisect
import operator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from .._compat.dynamo import floats as dynamo_floats
from .._compat.dynamo import nodes
from .._compat.tensors import symbols
from .._compat.tensors.examples import example_of
from ..runtime.linked import SizeSource
from .calls import call_name
from .describe import is_torch_function

# The most nodes that are repeated before each reader of a scalar.
_MAX_SCALAR_NODES = 8
_FACTORIES = (torch.arange, torch.empty, torch.full, torch.ones, torch.tensor, torch.zeros)
# Fewer calls of one factory are more likely a loop's first state, which is best left outside it.
_MIN_FACTORY_CALLS = 3
_SIZE_QUERIES = frozenset(
    {"dim", "getattr", "nelement", "numel", "size", "stride", "sym_numel", "sym_size", "sym_stride"}
)
_ARITHMETIC_MODULES = ("_operator", "math")


class KernelChoice(NamedTuple):
    """Names the attention kernels that may be used, and says whether their order counts."""

    names: tuple[str, ...]
    is_ordered: bool


class Modes(NamedTuple):
    grad: bool
    # The arguments of each autocast that the graph has entered, outermost first.
    autocasts: tuple[tuple[Any, ...], ...] = ()
    # The graph's choice, and then the caller's. None where the caller's holds.
    attention: tuple[KernelChoice, KernelChoice] | None = None


class SymbolSource(NamedTuple):
    """Says where among the inputs a symbol's value is found."""

    where: SizeSource
    example: Any


@dataclass(slots=True)
class Order:
    """A graph's leaves, its inputs first, and its rows. Values are numbered as in `Table`."""

    input_count: int = 0
    leaves: list[Node] = field(default_factory=list)
    leaf_examples: list[Any] = field(default_factory=list)
    leaf_numbers: dict[Node, int] = field(default_factory=dict)
    rows: list[Node] = field(default_factory=list)
    row_examples: list[Any] = field(default_factory=list)
    # The row at which each stretch of modes starts. The last is what the graph leaves behind.
    modes: list[tuple[int, Modes]] = field(default_factory=list)
    # What bears on a row beside its call and its modes.
    notes: dict[int, Any] = field(default_factory=dict)
    sources: dict[Any, SymbolSource] = field(default_factory=dict)
    has_data_dependent_sizes: bool = False

    @property
    def records_grad(self) -> bool:
        """Whether any row runs in grad mode."""
        ends = [*(start for start, _ in self.modes[1:]), len(self.rows)]
        return any(modes.grad and start < end for (start, modes), end in zip(self.modes, ends))

    def modes_at(self, row: int) -> Modes:
        return self.modes[bisect.bisect_right(self.modes, row, key=lambda m: m[0]) - 1][1]

    def add_leaf(self, node: Node, example: Any) -> int:
        self.leaf_numbers[node] = number = len(self.leaves)
        self.leaves.append(node)
        self.leaf_examples.append(example)
        return number


def literal_order(graph: Graph) -> Order:
    """Every call as it stands."""
    order = Order()
    for node in graph.nodes:
        if node.op in ("placeholder", "get_attr"):
            order.add_leaf(node, example_of(node))
            order.input_count += node.op == "placeholder"
        elif node.op != "output":
            if node.meta.get("custom"):
                order.notes[len(order.rows)] = node.meta["custom"]
            order.rows.append(node)
            order.row_examples.append(example_of(node))
    return order


def arrange(gm: GraphModule) -> Order:
    return _Arranger(gm).order


class _Arranger:
    def __init__(self, gm: GraphModule) -> None:
        self.order = order = Order(modes=[(0, Modes(torch.is_grad_enabled()))])
        self._sizes: dict[Any, int] = {}
        # A scalar's nodes, ending in itself.
        self._scalars: dict[Node, list[Node]] = {}
        self._waiting: dict[Node, list[Node]] = {}
        # The modes that held as each context was entered.
        self._entered: dict[object, Modes] = {}
        self._choices = _kernel_choices(gm.graph)
        for node in gm.graph.find_nodes(op="placeholder"):
            self._add_input(node)
        order.input_count = len(order.leaves)

        add_row, add_example = order.rows.append, order.row_examples.append
        waiting, plain = self._waiting, nodes.PlainExample
        by_factory = (gm.graph.find_nodes(op="call_function", target=f) for f in _FACTORIES)
        made = {node for calls in by_factory if len(calls) >= _MIN_FACTORY_CALLS for node in calls}
        for node in gm.graph.nodes:
            meta, op = node.meta, node.op
            example = meta["example_value"] if "example_value" in meta else meta.get("val")
            if type(example) is plain and op[0] == "c":
                if node in made and self._postpone_factory(node):
                    continue
            elif op == "placeholder" or self._take_out_of_line(node, example):
                continue
            if waiting and node in waiting:
                self._add_waiting(node)
            if op == "output":
                break
            if "unbacked_bindings" in meta:
                order.has_data_dependent_sizes = True
            if meta.get("custom"):
                order.notes[len(order.rows)] = meta["custom"]
            add_row(node)
            add_example(example)

    def _add_input(self, node: Node) -> None:
        example = example_of(node)
        position = self.order.add_leaf(node, example)
        if isinstance(example, torch.SymInt):
            self._sizes.setdefault(symbols.expression_of(example), position)
            self._add_source(SymbolSource(SizeSource(position), example))
        elif type(example) is nodes.PlainExample and nodes.has_symbolic_sizes(example):
            if example.layout != torch.strided:
                return
            for dim, (size, stride) in enumerate(zip(example.shape, example.stride())):
                self._add_source(SymbolSource(SizeSource(position, "size", dim), size))
                self._add_source(SymbolSource(SizeSource(position, "stride", dim), stride))
            offset = SizeSource(position, "storage_offset")
            self._add_source(SymbolSource(offset, example.storage_offset()))

    def _add_source(self, source: SymbolSource) -> None:
        if isinstance(source.example, torch.SymInt):
            for expression_of in (symbols.original_expression, symbols.expression_of):
                expression = expression_of(source.example)
                if expression is not None and expression.is_Symbol:
                    self.order.sources.setdefault(expression, source)

    def _add_waiting(self, reader: Node) -> None:
        order = self.order
        for node in dict.fromkeys(self._waiting.pop(reader)):
            example = example_of(node)
            # A guard may have fixed a float's value, and the compiled code may then hold it.
            if isinstance(example, torch.SymFloat) and symbols.expression_of(example).is_number:
                order.notes[len(order.rows)] = example
            order.rows.append(node)
            order.row_examples.append(example)

    def _postpone_factory(self, node: Node) -> bool:
        """A cache may be made for all layers at once, which would tie the prologue to the depth."""
        if len(node.users) != 1 or not all(map(self._is_size, node.all_input_nodes)):
            return False
        (reader,) = node.users
        if type(example_of(reader)) is not nodes.PlainExample:
            return False
        self._waiting.setdefault(reader, []).append(node)
        return True

    def _take_out_of_line(self, node: Node, example: Any) -> bool:
        if node.op == "get_attr":
            self.order.add_leaf(node, example)
            return True
        if example is None or node.target is nodes.ENTER_AUTOCAST:
            return node.target is nodes.LOG_API_USAGE or self._switch_modes(node)
        return self._make_size_leaf(node, example) or self._postpone_scalar(node, example)

    def _switch_modes(self, node: Node) -> bool:
        modes = self.order.modes[-1][1]
        if node.target is nodes.SET_GRAD_ENABLED and not node.all_input_nodes:
            modes = modes._replace(grad=bool(node.args[0]))
        elif node.target is nodes.ENTER_AUTOCAST and not node.all_input_nodes:
            self._entered[node] = modes
            modes = modes._replace(autocasts=(*modes.autocasts, node.args))
        elif node.target is nodes.ENTER_INFERENCE and not node.all_input_nodes:
            # Grad mode is all that compiled code keeps of it.
            self._entered[node] = modes
            modes = modes._replace(grad=not node.args[0])
        # Leaving a context restores what held when it was entered.
        elif node.target is nodes.EXIT_AUTOCAST and node.args[0] in self._entered:
            modes = modes._replace(autocasts=self._entered[node.args[0]].autocasts)
        elif node.target is nodes.EXIT_INFERENCE and node.args[0] in self._entered:
            modes = modes._replace(grad=self._entered[node.args[0]].grad)
        elif node in self._choices:
            choice, callers = self._choices[node], next(reversed(self._choices.values()))
            modes = modes._replace(attention=None if choice == callers else (choice, callers))
        else:
            return node.target is nodes.ATTENTION_KERNEL_NAMED and bool(self._choices)
        self.order.modes.append((len(self.order.rows), modes))
        return True

    def _make_size_leaf(self, node: Node, example: Any) -> bool:
        if not (_is_arithmetic(node) or _is_size_query(node)):
            return False
        identity = []
        for size in example if isinstance(example, tuple) else (example,):
            if type(size) is int:
                identity.append(size)
                continue
            made_as = symbols.original_expression(size) if type(size) is torch.SymInt else None
            if made_as is None or not all(s in self.order.sources for s in made_as.free_symbols):
                return False
            identity.append(symbols.expression_of(size))
        key = (type(example), *identity) if isinstance(example, tuple) else identity[0]
        if key in self._sizes:
            self.order.leaf_numbers[node] = self._sizes[key]
        else:
            self._sizes[key] = self.order.add_leaf(node, example)
        return True

    def _postpone_scalar(self, node: Node, example: Any) -> bool:
        if not isinstance(example, (torch.SymFloat, torch.SymBool, float, bool)):
            return False
        operands = node.all_input_nodes
        if call_name(node.target) == "item":
            is_input = type(example) is torch.SymFloat and dynamo_floats.input_float_name(example)
            if not is_input or operands[0].op != "placeholder":
                return False
        elif not _is_arithmetic(node) or not all(map(self._is_scalar, operands)):
            return False
        needed = [*dict.fromkeys(n for x in operands for n in self._scalars.get(x, ())), node]
        if len(needed) > _MAX_SCALAR_NODES:
            return False
        self._scalars[node] = needed
        for reader in node.users:
            self._waiting.setdefault(reader, []).extend(needed)
        return True

    def _is_scalar(self, node: Node) -> bool:
        return node in self._scalars or self._is_size(node)

    def _is_size(self, node: Node) -> bool:
        is_integer = isinstance(example_of(node), (int, tuple, torch.SymInt))
        return is_integer and node in self.order.leaf_numbers


def _kernel_choices(graph: Graph) -> dict[Node, KernelChoice]:
    """Read each choice of attention kernels. The last restores the caller's.

    If only some of them set an order, that outlasts the next choice, and none is a mode.
    """
    choices = {}
    for node in graph.find_nodes(op="call_function", target=nodes.SET_ATTENTION_KERNELS):
        names = tuple(str(kernel.args[0]) for kernel in node.all_input_nodes)
        choices[node] = KernelChoice(names, bool(node.args[1]))
    return choices if len({choice.is_ordered for choice in choices.values()}) == 1 else {}


def _is_size_query(node: Node) -> bool:
    is_torchs = node.op == "call_method" or is_torch_function(node.target)
    return is_torchs and call_name(node.target) in _SIZE_QUERIES


def _is_arithmetic(node: Node) -> bool:
    module = getattr(node.target, "__module__", None)
    if module in _ARITHMETIC_MODULES:
        return node.target is not operator.setitem
    return module == "torch" and call_name(node.target).startswith("sym_")
