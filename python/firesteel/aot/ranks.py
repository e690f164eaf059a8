"""Programs that the ranks of a sharded job compile once between them.

Tracing a DTensor builds in the rank's coordinate wherever an op asks for it, so each rank traces
for itself. What comes out is a plain ATen graph, and ranks with equal graphs share its program.
"""

import logging
import operator
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from .. import cache
from .._compat.distributed.sharded import is_dtensor, is_group_or_mesh
from .._compat.ops.operators import operator_path
from .._compat.tensors.examples import storage_of
from ..cache.key import DiskKey
from ..context.job import SITE, Job
from ..runtime import Program, load
from . import entries
from .backlog import Backlog

log = logging.getLogger(__name__)

_MAX_CONSTANT_ELEMENTS = 1 << 16
_BY_REPR = (int, float, complex, str, type(None))
_BY_NAME = (torch.device, torch.dtype, torch.layout, torch.memory_format)


def is_sharded(gm: GraphModule, example_inputs: Sequence[Any]) -> bool:
    values = (node.meta.get("example_value") for node in gm.graph.nodes)
    return any(map(is_dtensor, example_inputs)) or any(map(is_dtensor, values))


class SharedPrograms:
    """Finds or compiles the programs of one block. Their keys have the parts of the block's."""

    def __init__(self, block_key: DiskKey, backlog: Backlog) -> None:
        self.compiled_any = False
        self._parts, self._backlog = block_key.parts, backlog

    def program(
        self, graph: GraphModule, job: Job, compile_graph: Callable[[GraphModule, Job], Program]
    ) -> Program:
        key = self._key(graph, job)
        if key is not None:
            self._backlog.take_turn(key.name)
        program = None if key is None else _stored(key)
        if program is None:
            self.compiled_any = True
            program = compile_graph(graph, job)
            if key is not None:
                entries.store(key, entries.pickled(key, program))
        return program

    def _key(self, graph: GraphModule, job: Job) -> DiskKey | None:
        try:
            text = f"{job.role} {sorted(job.donated)} {sorted(job.weights)}\n{graph_text(graph)}"
        except Indescribable as reason:
            log.debug("ranks cannot share a graph that has %s", reason)
            return None
        return DiskKey(text.encode(errors="surrogatepass"), self._parts)


def _stored(key: DiskKey) -> Program | None:
    for payload in cache.open_store().read(key.name):
        try:
            program: Program = pickle.loads(payload)
            load(program)
        except Exception:
            log.debug("passing over cache entry %s", key, exc_info=True)
            continue
        return program
    return None


class Indescribable(Exception):
    pass


def graph_text(graph: GraphModule) -> str:
    """Equal only for graphs that compute the same. Symbolic sizes have no text."""
    storages: dict[int | None, int] = {}

    def text(value: Any) -> str:
        if isinstance(value, Node):
            return f"%{value.name}"
        if isinstance(value, (*_BY_REPR, *_BY_NAME)):
            return repr(value)
        if isinstance(value, (list, tuple)):
            return f"[{', '.join(map(text, value))}]"
        if isinstance(value, dict):
            return text([*value.items()])
        if isinstance(value, torch.Tensor) and (storage := storage_of(value)) is not None:
            layout = value.dtype, value.device, value.shape, value.stride(), value.storage_offset()
            flags = value.is_conj(), value.is_neg(), value.requires_grad
            return f"tensor{text((*layout, *flags, storages.setdefault(storage, len(storages))))}"
        raise Indescribable(f"a {type(value).__name__}")

    def target_text(node: Node) -> str:
        if node.op == "get_attr":
            constant = operator.attrgetter(str(node.target))(graph)
            if type(constant) is not torch.Tensor or constant.numel() > _MAX_CONSTANT_ELEMENTS:
                raise Indescribable(f"the constant {node.target}")
            return f"{text(constant)} {constant.tolist()}"
        if node.op != "call_function" or node.target is operator.getitem:
            return ""
        if (path := operator_path(node.target)) is None:
            raise Indescribable(f"a call of {node.target}")
        return ".".join(path)

    lines = []
    for node in graph.graph.nodes:
        example = node.meta.get("val")
        if node.op == "placeholder" and is_group_or_mesh(example):
            example = "an object that each call is given"
        site = (node.meta.get("custom") or {}).get(SITE)
        facts = text((node, node.op, node.args, node.kwargs, example, site))
        lines.append(f"{target_text(node)} {facts}")
    return "\n".join(lines)
