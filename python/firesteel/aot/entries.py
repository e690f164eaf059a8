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
from .._compat.aot_autograd import Record
from .._compat.examples import belongs_to_a_trace
from ..cache.key import entry_key
from ..options import Options
from .ambient import portable_ambient_key
from .guards import Guards

log = logging.getLogger(__name__)


def disk_key(
    gm: torch.fx.GraphModule, example_inputs: Sequence[Any], key: bytes | None, options: Options
) -> bytes | None:
    """None for a block that is neither looked up nor stored."""
    # A hit would run no stage, and so dump nothing.
    if key is None or os.environ.get("FIRESTEEL_DUMP_DIR"):
        return None
    # A graph may make tensors on a device that none of its inputs is on.
    examples = [*example_inputs, *(node.meta.get("example_value") for node in gm.graph.nodes)]
    device_types = {x.device.type for x in examples if isinstance(x, torch.Tensor)}
    if options.target == "triton":
        device_types.add("cuda")  # Triton's version counts even where it only interprets.
    ambient = portable_ambient_key(options, device_types)
    return None if ambient is None else entry_key(key, ambient, device_types)


def matching(key: bytes, example_inputs: Sequence[Any]) -> Iterator[tuple[Guards, Record]]:
    """The stored blocks whose guards hold for these inputs."""
    for payload in cache.open_store().read(key):
        stream = io.BytesIO(payload)
        try:
            guards = pickle.load(stream)
            record = pickle.load(stream) if guards.hold_for(example_inputs) else None
        except Exception:
            # It may name a class or an operator that this process lacks.
            log.debug("passing over cache entry %s", key.hex(), exc_info=True)
            continue
        if record is not None:
            yield guards, record


def store(key: bytes, *parts: object) -> None:
    """Each part is a pickle of its own, so that guards are checked without reading the programs."""
    stream = io.BytesIO()
    try:
        for part in parts:
            _Pickler(stream).dump(part)
    except Exception:
        # Users' objects refuse to be pickled with exceptions of every type.
        log.info("block %s cannot be stored", key.hex(), exc_info=True)
        return
    cache.open_store().write(key, stream.getvalue())


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if belongs_to_a_trace(value):
            raise pickle.PicklingError(f"a {type(value).__name__} means nothing outside its trace")
        if isinstance(value, (torch.memory_format, torch.qscheme)):
            # Left alone, pickle finds these through whichever module happens to import torch.
            return pkgutil.resolve_name, (str(value).replace(".", ":"),)
        return NotImplemented
