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

    def start(
        self, text: str, block: Block, examples: Sequence[object], backlog: aot.Backlog
    ) -> aot.StartedBlock: ...


def compile_blocks(blocks: Sequence[Block], table: BlockTable) -> list[aot.CompiledBlock]:
    """Give the compiled code for each block. Those that share code get the same object."""
    floats = Floats(blocks)
    known = {id(block.flat): KnownNumbers(block.flat) for block in blocks}
    # Checking guards is slow, and most layers have the very same symbols.
    admitted: dict[Hashable, aot.StartedBlock] = {}
    texts: set[str] = set()
    found = []
    with aot.Backlog() as backlog:

        def find_or_start(text: str, block: Block) -> aot.StartedBlock:
            if text in texts:
                backlog.finish()  # Only then can the earlier one be found.
            texts.add(text)
            examples = block.examples()
            compiled = table.find(text, examples) if block.may_share else None
            return aot.ready(compiled) if compiled else table.start(text, block, examples, backlog)

        for block in filter(floats.is_worth_compiling, blocks):
            text = block.text + known[id(block.flat)].text(block.piece)
            use = (text, *block.piece.boundary.sizes)
            with floats.compiling(block):
                if not block.may_share:
                    found.append(find_or_start(text, block))
                    continue
                if use not in admitted:
                    admitted[use] = find_or_start(text, block)
                found.append(admitted[use])
        backlog.finish()
    floats.finish()
    return [started() for started in found]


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

    def start(
        self, text: str, block: Block, examples: Sequence[object], backlog: aot.Backlog
    ) -> aot.StartedBlock:
        key = (
            None if LOCAL in text else hashlib.sha256(text.encode(errors="surrogatepass")).digest()
        )
        with _numbered(sites_of(block)):
            started = aot.start_block(
                block.graph(), examples, key, self._options, self._session, backlog, block.frozen
            )
        if block.may_share:
            variants = self._home(text).setdefault((text, self._ambient), [])
            backlog.add(lambda: variants.append(started()))
        self._session.recorder.add(unique_blocks=1)
        return started

    def _home(self, text: str) -> dict[Hashable, list[aot.CompiledBlock]]:
        """An address means nothing once the graph that held the object is gone."""
        return self._of_this_graph if LOCAL in text else self._session.blocks


class OtherBackend:
    """Hands each block to a backend of the user's."""

    def __init__(self, backend: Callable[[GraphModule, list[object]], Run]) -> None:
        self._backend = backend

    def find(self, text: str, examples: Sequence[object]) -> None:
        return None

    def start(
        self, text: str, block: Block, examples: Sequence[object], backlog: aot.Backlog
    ) -> aot.StartedBlock:
        call = self._backend(block.graph(), [*examples])
        return aot.ready(aot.CompiledBlock(call, None, (), None))
