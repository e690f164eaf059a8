"""From a graph to its compiled blocks."""

import hashlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule

from .. import aot
from ..cache.key import Keyed, memory_key
from ..context.options import Options
from ..context.session import Session
from ..runtime.watching import FindWatcher
from . import dtensors
from .boundary import Boundaries
from .cuda_graph import replayed_whole
from .describe import LOCAL
from .extract import piece_examples, piece_module
from .flat import FlatGraph, flatten
from .floats import Floats
from .instances import Instance, record_operations
from .known import KnownNumbers
from .link import link, link_whole
from .order import arrange
from .overlaps import guarding_overlaps, written_storages
from .pieces import Piece, cut, whole
from .places import Places, numbered, sites_of
from .safety import find_limits
from .streams import compile_on_one_stream


@dataclass(frozen=True, slots=True)
class _Compiled:
    run: Callable[..., Any]
    flat: FlatGraph
    pieces: list[Piece]
    blocks: list[aot.CompiledBlock]


def compile_graph(
    gm: GraphModule, example_inputs: Sequence[Any], options: Options, session: Session
) -> Callable[..., Any]:
    def compile_kernels() -> Callable[..., Any]:
        if session.observer is None:
            return _compile(gm, example_inputs, options, session).run
        run, instances = compile_with_instances(gm, example_inputs, options, session)
        session.observer.cut(instances)
        return run

    return compile_on_one_stream(gm, compile_kernels)


def compile_with_instances(
    gm: GraphModule, example_inputs: Sequence[Any], options: Options, session: Session
) -> tuple[Callable[..., Any], list[tuple[Instance, aot.CompiledBlock]]]:
    compiled = _compile(gm, example_inputs, options, session)
    flat, numbers = compiled.flat, dict[int, int]()
    every_node = flat.order.leaves + flat.order.rows
    instances = []
    for piece, block in zip(compiled.pieces, compiled.blocks):
        rows = slice(piece.start, piece.end)
        texts = [flat.texts[label] for label in flat.labels[rows]]
        module, operations = record_operations(flat.order.rows[rows], texts)
        inputs = tuple(
            zip([every_node[value].name for value in piece.inputs], piece.boundary.texts)
        )
        number = numbers.setdefault(id(block), len(numbers))
        instance = Instance(number, module, operations, inputs, piece.outputs, piece.wiring)
        instances.append((instance, block))
    return compiled.run, instances


def _compile(
    gm: GraphModule, example_inputs: Sequence[Any], options: Options, session: Session
) -> _Compiled:
    with session.recorder.phase("blocks"):
        flat = flatten(gm, arrange(gm))
        limits = find_limits(flat, example_inputs)
        freeze = options.freeze and not torch.is_grad_enabled()
        boundaries = Boundaries(flat, limits, example_inputs, freeze)
        pieces = cut(gm, flat, limits, boundaries) if options.reuse_blocks else []
        table = _BlockTable(options, session)
        if options.reuse_blocks and not pieces and (crossing := dtensors.able_to_cross(flat)):
            pieces = cut(gm, flat, find_limits(flat, example_inputs, crossing), boundaries)
        blocks = _compile_pieces(flat, pieces, example_inputs, table)
        observer = session.observer
        always = observer is not None or options.check_kernels

        def watcher(piece: Piece) -> FindWatcher:
            find = Places(sites_of(flat, piece)).current
            return find if observer is None else lambda: observer.watcher(find())

        if pieces and dtensors.gradients_fit(flat, pieces, blocks):
            run = link(gm, flat, pieces, blocks, [*map(watcher, pieces)], always)
        else:
            pieces = [whole(flat, boundaries)]
            blocks = [_compile_whole(gm, flat, pieces[0], example_inputs, boundaries.frozen, table)]
            run = link_whole(blocks[0], watcher(pieces[0]), always)
        if options.uses_cuda_graphs and not always:
            run = replayed_whole(run, flat, pieces, blocks)
        run = guarding_overlaps(run, flat, written_storages(flat))
    session.recorder.add(blocks=len(blocks))
    return _Compiled(run, flat, pieces, blocks)


def _compile_pieces(
    flat: FlatGraph, pieces: list[Piece], example_inputs: Sequence[Any], table: "_BlockTable"
) -> list[aot.CompiledBlock]:
    floats, known = Floats(flat, pieces), KnownNumbers(flat)
    texts: dict[Hashable, str] = {}
    # Checking guards is slow, and most layers have the very same symbols.
    admitted: dict[Hashable, aot.CompiledBlock | None] = {}
    blocks = []
    for piece in filter(floats.is_worth_compiling, pieces):
        if piece.block not in texts:
            parts = [flat.rows_text(piece.start, piece.end), *piece.boundary.texts]
            texts[piece.block] = "\n".join([*parts, f"piece {piece.wiring.hex()} {piece.outputs}"])
        text = texts[piece.block] + known.text(piece)
        examples = piece_examples(flat, piece, example_inputs)
        use = (text, *piece.boundary.sizes)
        with floats.compiling(piece):
            block = admitted[use] = admitted.get(use) or table.find(text, examples)
            if block is None:
                with numbered(sites_of(flat, piece)):
                    module = piece_module(flat, piece)
                    block = table.compile(text, module, examples, piece.boundary.frozen)
            blocks.append(block)
    floats.finish()
    return blocks


def _compile_whole(
    gm: GraphModule,
    flat: FlatGraph,
    piece: Piece,
    example_inputs: Sequence[Any],
    frozen: frozenset[int],
    table: "_BlockTable",
) -> aot.CompiledBlock:
    """The graph goes on as it came: AOTAutograd guards some inputs by Dynamo's sources."""
    constants = [leaf for leaf, value in flat.attributes.items() if isinstance(value, torch.Tensor)]
    parts = [flat.whole_text(), *piece.boundary.texts, *map(flat.attribute_text, constants)]
    text = "\n".join([*parts, f"whole {flat.order.input_count}"]) + KnownNumbers(flat).text(piece)
    # The compiled code keeps hold of this very graph's tensors.
    may_share = not constants
    block = table.find(text, example_inputs) if may_share else None
    if block is not None:
        return block
    with numbered(sites_of(flat, piece)):
        return table.compile(text, gm, example_inputs, frozen, may_share)


class _BlockTable:
    """Compiled blocks by their whole text, so that a match is a comparison and not just a hash."""

    def __init__(self, options: Options, session: Session) -> None:
        self._options = options
        self._session = session
        # Asking each tensor for its device would take longer than all the rest.
        accelerator = torch.accelerator.current_accelerator()
        device_types = [accelerator.type if accelerator else "cuda"]
        self._ambient = memory_key(Keyed.BLOCK_IN_MEMORY, device_types, options)
        self._of_this_graph: dict[Hashable, list[aot.CompiledBlock]] = {}

    def find(self, text: str, examples: Sequence[Any]) -> aot.CompiledBlock | None:
        variants = self._home(text).get((text, self._ambient), ())
        return next((block for block in variants if block.admits(examples)), None)

    def compile(
        self,
        text: str,
        gm: GraphModule,
        examples: Sequence[Any],
        frozen: frozenset[int],
        may_share: bool = True,
    ) -> aot.CompiledBlock:
        key = (
            None if LOCAL in text else hashlib.sha256(text.encode(errors="surrogatepass")).digest()
        )
        block = aot.compile_block(gm, examples, key, self._options, self._session, frozen)
        if may_share:
            self._home(text).setdefault((text, self._ambient), []).append(block)
        self._session.recorder.add(unique_blocks=1)
        return block

    def _home(self, text: str) -> dict[Hashable, list[aot.CompiledBlock]]:
        """An address means nothing once the graph that held the object is gone."""
        return self._of_this_graph if LOCAL in text else self._session.blocks
