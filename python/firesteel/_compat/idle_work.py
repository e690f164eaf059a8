"""Leaving out work of torch's whose result nobody reads. Together it is a tenth of a compile."""

import functools
import logging
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import CodeType
from typing import Any

import torch
from torch._dynamo import symbolic_convert
from torch._functorch import config

from .patches import Patch

_LOCAL_MAP = "torch.distributed.tensor.experimental._func_map"
_BASE = "firesteel_base"


def in_a_frame() -> list[AbstractContextManager[object]]:
    is_local_map = Patch.LOCAL_MAP_TEST.current()
    contexts = [
        Patch.LOCAL_MAP_TEST.to(
            staticmethod(lambda x: _LOCAL_MAP in sys.modules and is_local_map(x))
        ),
        Patch.PARAMETER_NAMES.to(_nothing),
        Patch.SHORT_FILE_NAME.to(functools.cache(Patch.SHORT_FILE_NAME.current())),
        Patch.SOURCE_VALUE.around(_value_of),
    ]
    logs = (symbolic_convert.trace_call_log, symbolic_convert.trace_source_log)
    if not any(log.isEnabledFor(logging.DEBUG) for log in logs):
        contexts.append(Patch.FUNCTION_NAME.to(_nothing))
    return contexts


def in_a_block(graphs_are_logged: bool) -> list[AbstractContextManager[object]]:
    contexts = [] if graphs_are_logged else [Patch.INFERENCE_GRAPH_TEXT.to(_nothing)]
    if not config.functionalize_rng_ops:
        contexts.append(Patch.RANDOM_STATE_TRACKER.to(nullcontext))
    return contexts


def log_a_load() -> None:
    """Torch builds the text of its first structured record before it learns that none is wanted."""
    torch._logging.trace_structured(
        "artifact",
        metadata_fn=lambda: {"name": "firesteel_frame_loaded", "encoding": "string"},
        payload_fn=lambda: "",
    )


def _nothing(*_: object) -> None:
    return None


def _value_of(
    original: Callable[..., object],
    source: Any,
    scope: dict[str, object],
    helpers: dict[str, object],
    known: dict[object, object],
    **more: object,
) -> object:
    if more or source in known:
        return original(source, scope, helpers, known, **more)
    helpers[_BASE] = source.base.get_value(scope, helpers, known)
    try:
        value = known[source] = eval(_step(source._name_template), scope, helpers)
    finally:
        del helpers[_BASE]
    return value


@functools.lru_cache(4096)
def _step(template: str) -> CodeType:
    return compile(template.format(_BASE), "<string>", "eval")
