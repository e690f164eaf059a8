"""A compiled block as an entry in the disk cache."""

import io
import logging
import os
import pickle
import pkgutil
import sys
from collections.abc import Iterator, Sequence
from types import FunctionType
from typing import Any

import torch

from .. import cache
from .._compat.aot.aot_autograd import Record
from .._compat.global_state import ranks_compile_in_step
from .._compat.ops.operators import operator_path
from .._compat.tensors.examples import belongs_to_a_trace
from ..cache.key import DiskKey, Keyed, disk_key
from ..context.options import Options
from ..context.session import Session
from .guards import Guards

log = logging.getLogger(__name__)


def reason_against_the_cache(options: Options, session: Session) -> str | None:
    """Say why nothing is to be looked up or stored, whatever is compiled."""
    # A hit would show an observer nothing, and checked kernels hold IR, which is not stored.
    if session.observer is not None or options.check_kernels:
        return "the compile is watched"
    # A hit would run no stage, and so dump nothing.
    if os.environ.get("FIRESTEEL_DUMP_DIR"):
        return "FIRESTEEL_DUMP_DIR is set"
    return "the ranks compile in step" if ranks_compile_in_step() else None


def block_key(
    gm: torch.fx.GraphModule, example_inputs: Sequence[object], key: bytes | None, options: Options
) -> DiskKey | None:
    """Make a block's key on disk. None for a block that is neither looked up nor stored."""
    if key is None:
        log.debug("no disk cache: the block depends on what no other process can name")
        return None
    # A graph may make tensors on a device that none of its inputs is on.
    examples = [*example_inputs, *(node.meta.get("example_value") for node in gm.graph.nodes)]
    device_types = {x.device.type for x in examples if isinstance(x, torch.Tensor)}
    if options.target == "triton":
        device_types.add("cuda")  # Triton's version counts even where it only interprets.
    return disk_key(Keyed.BLOCK_ON_DISK, key, device_types, options)


def matching(
    key: DiskKey, example_inputs: Sequence[object]
) -> Iterator[tuple[Guards, Record, bytes]]:
    """Yield the stored blocks whose guards hold for these inputs, each with its record's bytes."""
    for payload in cache.open_store().read(key.name):
        stream = io.BytesIO(payload)
        try:
            guards = pickle.load(stream)
            rest = stream.read()
            record = pickle.loads(rest) if guards.hold_for(example_inputs) else None
        except Exception:
            # It may name a class or an operator that this process lacks.
            log.debug("passing over cache entry %s", key, exc_info=True)
            continue
        if record is not None:
            yield guards, record, rest


def pickled(key: DiskKey, value: object) -> bytes | None:
    stream = io.BytesIO()
    try:
        Pickler(stream).dump(value)
    except Exception:
        # Users' objects refuse to be pickled with exceptions of every type.
        log.info("block %s cannot be stored", key, exc_info=True)
        return None
    return stream.getvalue()


def store(key: DiskKey, *parts: bytes | None) -> None:
    """Store pickles one after another, so that guards are checked without reading the programs."""
    if None not in parts:
        cache.open_store().write(key.name, b"".join(filter(None, parts)), key.label)


class Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if belongs_to_a_trace(value):
            raise pickle.PicklingError(f"a {type(value).__name__} means nothing outside its trace")
        if isinstance(value, (torch.memory_format, torch.qscheme)):
            # Left alone, pickle finds these through whichever module happens to import torch.
            return pkgutil.resolve_name, (str(value).replace(".", ":"),)
        if (path := operator_path(value)) is not None:
            return pkgutil.resolve_name, (f"torch:ops.{'.'.join(path)}",)
        # Some of torch's functions are made by a helper, and then given the name that they go by.
        if isinstance(value, FunctionType) and "<locals>" in value.__qualname__:
            module, name = value.__module__, value.__name__
            if getattr(sys.modules.get(module), name, None) is value:
                return pkgutil.resolve_name, (f"{module}:{name}",)
        return NotImplemented
