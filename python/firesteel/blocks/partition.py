"""From a graph to its partition: the blocks to compile, and the call that uses them."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.fx import GraphModule, Node

from .._compat.dynamo import nodes
from .._compat.runtime import is_unallocated_zeros
from .._compat.tensors.examples import example_of
from ..context.options import Options
from ..runtime.linked import Given, Held, LinkedCall, Operand
from . import dtensors, extract, foreach, images
from .boundary import Boundaries
from .flat import FlatGraph, flatten
from .layers import call_layer, give_up, layer_call, layer_nodes, with_lone_layers_put_back
from .order import arrange
from .pieces import Piece, cut, whole
from .safety import find_limits
from .wiring import GraphValues, Wiring


@dataclass(frozen=True, eq=False, slots=True)
class Block:
    """Code to compile, or to find compiled: a piece of a graph, or a whole one."""

    flat: FlatGraph
    piece: Piece
    # Blocks with equal texts can share their code, unless one holds its own graph's tensors.
    text: str
    may_share: bool
    is_whole: bool
    # Both are asked for late, since compiling other blocks may fix some sizes.
    examples: Callable[[], Sequence[object]]
    graph: Callable[[], GraphModule]
    frozen: frozenset[int]


class Partition(NamedTuple):
    """A graph as blocks. One that stays whole is a partition of one use."""

    flat: FlatGraph
    # In the order of their first use. A piece of a template stands here once for all its layers.
    blocks: tuple[Block, ...]
    call: LinkedCall
    # For each use, the layer that it is a part of, if that was traced once.
    layers: tuple[str | None, ...]


class _CutGraph(NamedTuple):
    gm: GraphModule
    flat: FlatGraph
    # A piece that calls a layer has no block.
    pieces: list[tuple[Piece, Block | None]]


def find_partition(
    gm: GraphModule, example_inputs: Sequence[object], options: Options, dtensors_cross: bool = True
) -> Partition:
    """Cut a graph at its calls of layers, and wherever else it or a layer's graph repeats."""
    calls = [layer_call(node) for node in layer_nodes(gm.graph)]
    gm, held = with_lone_layers_put_back(gm, example_inputs) if calls else (gm, [])
    added = gm.graph.find_nodes(op="placeholder")[len(example_inputs) :]
    examples = [*example_inputs, *map(example_of, added)]
    graph = _cut_graph(gm, examples, options, dtensors_cross and not calls, must_cut=bool(calls))
    if graph is None:
        give_up(calls, "the graph around it cannot be cut")
    builder = _Builder(Wiring(graph.flat, len(example_inputs), held), options)
    results = builder.add(graph, [*map(Given, range(len(examples)))], None)
    # Dynamo guards on which inputs have no memory.
    unallocated = frozenset(
        at
        for at, x in enumerate(example_inputs)
        if isinstance(x, torch.Tensor) and is_unallocated_zeros(x)
    )
    call = builder.wiring.finish(results, unallocated)
    return Partition(graph.flat, tuple(builder.blocks), call, tuple(builder.layers))


def _cut_graph(
    gm: GraphModule,
    examples: Sequence[object],
    options: Options,
    dtensors_cross: bool = False,
    must_cut: bool = False,
) -> _CutGraph | None:
    flat = flatten(gm, arrange(gm))
    limits = find_limits(flat, examples)
    freezes = options.freeze and not flat.order.records_grad
    turned = images.turned_images(flat) if options.reuse_blocks and limits.may_cut else frozenset()
    boundaries = Boundaries(flat, limits, examples, freezes, turned)
    pieces = cut(gm, flat, limits, boundaries, options.reuse_blocks, must_cut)
    tries_again = options.reuse_blocks and dtensors_cross and not pieces
    if tries_again and (crossing := dtensors.able_to_cross(flat)):
        pieces = cut(gm, flat, find_limits(flat, examples, crossing), boundaries)
    if pieces:
        texts: dict[Hashable, str] = {}
        blocks = [_piece_block(flat, piece, examples, texts) for piece in pieces]
        return _CutGraph(gm, flat, [*zip(pieces, blocks)])
    if must_cut:
        return None
    if options.reuse_blocks and (apart := foreach.by_tensor(gm, flat)) is not None:
        graph = _cut_graph(apart, examples, options)
        if graph is not None and len(graph.pieces) > 1:
            return graph
    block = _whole_block(gm, flat, examples, boundaries)
    return _CutGraph(gm, flat, [(block.piece, block)])


def _piece_block(
    flat: FlatGraph, piece: Piece, examples: Sequence[object], texts: dict[Hashable, str]
) -> Block | None:
    if flat.order.rows[piece.start].target is call_layer:
        return None
    if piece.block not in texts:
        ending = f"piece {piece.wiring.hex()} {piece.outputs} {piece.detached} {piece.turned}"
        parts = [flat.rows_text(piece.start, piece.end), *piece.boundary.texts, ending]
        texts[piece.block] = "\n".join(parts)
    return Block(
        flat,
        piece,
        texts[piece.block],
        may_share=True,
        is_whole=False,
        examples=functools.partial(extract.piece_examples, flat, piece, examples),
        graph=functools.partial(extract.piece_module, flat, piece),
        frozen=piece.boundary.frozen,
    )


def _whole_block(
    gm: GraphModule, flat: FlatGraph, examples: Sequence[object], boundaries: Boundaries
) -> Block:
    """The graph goes on as it came: AOTAutograd guards some inputs by Dynamo's sources."""
    piece = whole(flat, boundaries)
    constants = [leaf for leaf, value in flat.attributes.items() if isinstance(value, torch.Tensor)]
    parts = [flat.whole_text(), *piece.boundary.texts, *map(flat.attribute_text, constants)]
    return Block(
        flat,
        piece,
        "\n".join([*parts, f"whole {flat.order.input_count}"]),
        may_share=not constants,
        is_whole=True,
        examples=lambda: examples,
        graph=lambda: gm,
        frozen=boundaries.frozen,
    )


class _Builder:
    """Lists the uses of a graph's blocks, with those of its templates in the place of each call."""

    def __init__(self, wiring: Wiring, options: Options) -> None:
        self.wiring = wiring
        self.blocks: dict[Block, int] = {}
        self.layers: list[str | None] = []
        self._options = options
        self._templates: dict[Hashable, tuple[_CutGraph, list[Operand]]] = {}

    def add(self, graph: _CutGraph, inputs: Sequence[Operand], layer: str | None) -> list[Operand]:
        """Add the uses of one run of a graph, and give its results."""
        values = GraphValues(self.wiring, graph.flat, inputs)
        (returned,) = graph.gm.graph.output_node().args
        outputs: Sequence[object] = returned if isinstance(returned, tuple | list) else [returned]
        for piece, block in graph.pieces:
            if block is None:
                values.define(piece, self._add_layer(graph.flat, piece, values))
                continue
            number = self.blocks.setdefault(block, len(self.blocks))
            self.layers.append(layer)
            if block.is_whole:
                return [*self.wiring.use(number, inputs, len(outputs))]
            values.define(piece, self.wiring.use(number, values.read_by(piece), len(piece.outputs)))
        return values.results(outputs)

    def _add_layer(self, flat: FlatGraph, piece: Piece, values: GraphValues) -> list[Operand]:
        rows = flat.order.rows[piece.start : piece.end]
        call, modes = layer_call(rows[0]), flat.order.modes_at(piece.start)
        picked: list[int] = [row.args[1] for row in rows[1:]]  # type: ignore[misc]
        reached = {picked[row - 1] for row in piece.outputs if row not in piece.detached}
        needing = (getattr(x, "requires_grad", False) for x in example_of(rows[0]))
        detached = frozenset(at for at, needs in enumerate(needing) if needs and at not in reached)
        given: Sequence[Node] = rows[0].args  # type: ignore[assignment]
        turned = {flat.order.rows[x - len(flat.order.leaves)] for x in piece.boundary.turned}
        positions = enumerate(given[1:], len(call.template.paths))
        around = extract.Surroundings(
            modes,
            detached,
            turned_inputs=frozenset(at for at, node in positions if node in turned),
            turned_results=frozenset(picked[row - 1] for row in piece.turned),
        )
        if (key := (call.template, around)) not in self._templates:
            sizes = extract.sizes_for(call.template, flat)
            gm = extract.layer_module(call.template, sizes, flat.order.modes[0][1], around)
            inputs = gm.graph.find_nodes(op="placeholder")
            examples = [nodes.real_object(example_of(node)) for node in inputs]
            graph = _cut_graph(gm, examples, self._options)
            assert graph is not None
            self._templates[key] = graph, [*map(self.wiring.size, sizes)]
        graph, size_operands = self._templates[key]
        layer, *operands = map(values.of_node, given)
        assert isinstance(layer, Given)
        own = [self.wiring.hold(Held(layer.position, path)) for path in call.template.paths]
        results = self.add(graph, [*own, *operands, *size_operands], call.name)
        return [results[picked[row - 1]] for row in piece.outputs]
