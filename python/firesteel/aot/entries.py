"""A compiled block as an entry in the disk cache."""

import io
import logging
import os
import pickle
import pkgutil
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .. import cache
from .._compat.aot.aot_autograd import Record
from .._compat.global_state import ranks_compile_in_step
from .._compat.tensors.examples import belongs_to_a_trace
from ..cache.key import DiskKey, Keyed, disk_key
from ..context.options import Options
from .guards import Guards

log = logging.getLogger(__name__)


def block_key(
    gm: torch.fx.GraphModule, example_inputs: Sequence[Any], key: bytes | None, options: Options
) -> DiskKey | None:
    """Make a block's key on disk. None for a block that is neither looked up nor stored."""
    if key is None:
        log.debug("no disk cache: the block depends on what no other process can name")
        return None
    # A hit would run no stage, and so dump nothing.
    if os.environ.get("FIRESTEEL_DUMP_DIR"):
        log.debug("no disk cache: FIRESTEEL_DUMP_DIR is set")
        return None
    if ranks_compile_in_step():
        log.debug("no disk cache: the ranks compile in step")
        return None
    # A graph may make tensors on a device that none of its inputs is on.
    examples = [*example_inputs, *(node.meta.get("example_value") for node in gm.graph.nodes)]
    device_types = {x.device.type for x in examples if isinstance(x, torch.Tensor)}
    if options.target == "triton":
        device_types.add("cuda")  # Triton's version counts even where it only interprets.
    return disk_key(Keyed.BLOCK_ON_DISK, key, device_types, options)


def matching(key: DiskKey, example_inputs: Sequence[Any]) -> Iterator[tuple[Guards, Record]]:
    """The stored blocks whose guards hold for these inputs."""
    for payload in cache.open_store().read(key.name):
        stream = io.BytesIO(payload)
        try:
            guards = pickle.load(stream)
            record = pickle.load(stream) if guards.hold_for(example_inputs) else None
        except Exception:
            # It may name a class or an operator that this process lacks.
            log.debug("passing over cache entry %s", key, exc_info=True)
            continue
        if record is not None:
            yield guards, record


def store(key: DiskKey, *parts: object) -> None:
    """Each part is a pickle of its own, so that guards are checked without reading the programs."""
    stream = io.BytesIO()
    try:
        for part in parts:
            _Pickler(stream).dump(part)
    except Exception:
        # Users' objects refuse to be pickled with exceptions of every type.
        log.info("block %s cannot be stored", key, exc_info=True)
        return
    cache.open_store().write(key.name, stream.getvalue(), key.label)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if belongs_to_a_trace(value):
            raise pickle.PicklingError(f"a {type(value).__name__} means nothing outside its trace")
        if isinstance(value, (torch.memory_format, torch.qscheme)):
            # Left alone, pickle finds these through whichever module happens to import torch.
            return pkgutil.resolve_name, (str(value).replace(".", ":"),)
        return NotImplemented
