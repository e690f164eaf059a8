"""Compiling each block of a partition, or finding it compiled."""

import hashlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import torch
from torch.fx import GraphModule, Node

from .. import aot
from ..cache.key import Keyed, memory_key
from ..context.job import SITE
from ..context.options import Options
from ..context.session import Session
from ..runtime.linked_loading import Run
from .describe import LOCAL
from .floats import Floats
from .known import KnownNumbers
from .partition import Block


class BlockTable(Protocol):
    def find(self, text: str, examples: Sequence[object]) -> aot.CompiledBlock | None: ...

    def compile(self, text: str, block: Block, examples: Sequence[object]) -> aot.CompiledBlock: ...


def compile_blocks(blocks: Sequence[Block], table: BlockTable) -> list[aot.CompiledBlock]:
    """Give the compiled code for each block. Those that share code get the same object."""
    floats = Floats(blocks)
    known = {id(block.flat): KnownNumbers(block.flat) for block in blocks}
    # Checking guards is slow, and most layers have the very same symbols.
    admitted: dict[Hashable, aot.CompiledBlock] = {}
    found = []
    for block in filter(floats.is_worth_compiling, blocks):
        text, examples = block.text + known[id(block.flat)].text(block.piece), block.examples()
        use = (text, *block.piece.boundary.sizes)
        with floats.compiling(block):
            compiled = (
                (admitted.get(use) or table.find(text, examples)) if block.may_share else None
            )
            if compiled is None:
                compiled = table.compile(text, block, examples)
            if block.may_share:
                admitted[use] = compiled
            found.append(compiled)
    floats.finish()
    return found


def sites_of(block: Block) -> list[Node]:
    """List its operations, then those of its subgraphs. They pair up between equal blocks."""
    flat, piece = block.flat, block.piece
    sites = flat.order.rows[piece.start : piece.end]
    for attribute in map(flat.attributes.get, piece.inputs if flat.attributes else ()):
        if isinstance(attribute, GraphModule):
            graphs = [m.graph for m in attribute.modules() if isinstance(m, GraphModule)]
            sites += [node for graph in graphs for node in graph.nodes if node.op[0] == "c"]
    return sites


@contextmanager
def _numbered(sites: Sequence[Node]) -> Iterator[None]:
    """Annotate the nodes while they are traced. Annotations are part of a block's key."""
    own = {node: node.meta.get("custom") for node in sites}
    for number, node in enumerate(sites):
        node.meta["custom"] = {**(own[node] or {}), SITE: number}
    try:
        yield
    finally:
        for node, annotations in own.items():
            if annotations is None:
                del node.meta["custom"]
            else:
                node.meta["custom"] = annotations


class OwnTable:
    """Keeps blocks by their whole text, so that a match is a comparison and not just a hash."""

    def __init__(self, options: Options, session: Session) -> None:
        self._options = options
        self._session = session
        # Asking each tensor for its device would take longer than all the rest.
        accelerator = torch.accelerator.current_accelerator()
        device_types = [accelerator.type if accelerator else "cuda"]
        self._ambient = memory_key(Keyed.BLOCK_IN_MEMORY, device_types, options)
        self._of_this_graph: dict[Hashable, list[aot.CompiledBlock]] = {}

    def find(self, text: str, examples: Sequence[object]) -> aot.CompiledBlock | None:
        variants = self._home(text).get((text, self._ambient), ())
        return next((block for block in variants if block.admits(examples)), None)

    def compile(self, text: str, block: Block, examples: Sequence[object]) -> aot.CompiledBlock:
        key = (
            None if LOCAL in text else hashlib.sha256(text.encode(errors="surrogatepass")).digest()
        )
        with _numbered(sites_of(block)):
            compiled = aot.compile_block(
                block.graph(), examples, key, self._options, self._session, block.frozen
            )
        if block.may_share:
            self._home(text).setdefault((text, self._ambient), []).append(compiled)
        self._session.recorder.add(unique_blocks=1)
        return compiled

    def _home(self, text: str) -> dict[Hashable, list[aot.CompiledBlock]]:
        """An address means nothing once the graph that held the object is gone."""
        return self._of_this_graph if LOCAL in text else self._session.blocks


class OtherBackend:
    """Hands each block to a backend of the user's."""

    def __init__(self, backend: Callable[[GraphModule, list[object]], Run]) -> None:
        self._backend = backend

    def find(self, text: str, examples: Sequence[object]) -> None:
        return None

    def compile(self, text: str, block: Block, examples: Sequence[object]) -> aot.CompiledBlock:
        return aot.CompiledBlock(self._backend(block.graph(), [*examples]), None, (), None)
