"""Giving Dynamo a frame's code as if it had traced it, and saying when that may be done."""

import dataclasses
import json
import logging
import types
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch._dynamo import config, convert_frame, guards, utils
from torch._dynamo.bytecode_transformation import unique_id
from torch._dynamo.cache_size import exceeds_recompile_limit
from torch._dynamo.output_graph import get_builtins_dict
from torch._dynamo.resume_execution import ContinueExecutionCache
from torch._dynamo.source import GlobalSource
from torch._dynamo.types import GuardedCode, wrap_guarded_code
from torch._functorch._aot_autograd.utils import top_saved_tensors_hooks
from torch._guards import ChainedSource
from torch._guards import Source as Source
from torch._logging._internal import log_state
from torch.fx.experimental import _config as sizes_config

from .frames import PendingFrame, Verdict
from .guards import MADE_IN_FRAME

# Settings with these in their names say where to log, or when to stop compiling.
_NO_BEARING = ("_dir", "log_file", "recompile_limit", "cache_size_limit", "repro_")
# Tracing puts this mark on a module's tensors. It only tells CUDA graphs not to copy them.
_STAYS_PUT = "_dynamo_static_input_type"
_DYNAMO_LOGS = frozenset(
    {"bytecode", "graph", "graph_breaks", "graph_code", "graph_sizes", "guards", "verbose_guards"}
    | {"recompiles", "recompiles_verbose", "side_effects", "trace_bytecode", "trace_source"}
)


def reason_to_trace(frame: PendingFrame) -> str | None:
    """Say why a frame has to be traced whatever is stored, and is not to be stored."""
    given, hooks = frame.arguments, frame.arguments["hooks"]
    if given["export"] or given["package"] is not None or config.enable_compiler_collectives:
        return "it is exported, precompiled, or compiled by all ranks in step"
    is_logged = not _DYNAMO_LOGS.isdisjoint(log_state.artifact_names)
    is_logged |= logging.getLogger("torch._dynamo").isEnabledFor(logging.INFO)
    if is_logged or convert_frame._bytecode_hooks or hooks.guard_export_fn or hooks.guard_filter_fn:
        return "a log or a hook is to see Dynamo's work"
    if given["cache_entry"] is not None and config.error_on_recompile:
        return "error_on_recompile is set"
    if exceeds_recompile_limit(given["cache_size"], given["compile_id"])[0]:
        return "it has reached the recompile limit"
    is_transformed = torch._C._functorch.peek_interpreter_stack() is not None
    if is_transformed or torch.autograd.forward_ad._current_level >= 0:
        return "it runs inside a function transform"
    if torch._C._len_torch_function_stack() or torch.fx.traceback.current_meta.get("custom"):
        return "a torch function mode or an annotation is active"
    return None


def tracing_state(frame: PendingFrame) -> dict[str, object]:
    """Read what decides a trace beside the frame's own objects and the parts of every key."""
    switches = json.loads(convert_frame.initial_global_state.__getstate__())  # type: ignore[arg-type]
    del switches["num_threads"]
    settings = {
        f"{prefix}.{name}": value
        for prefix, module in (
            ("dynamo", config),
            ("sizes", sizes_config),
            ("compiler", torch.compiler.config),
        )
        for name, value in module._get_dict().items()
        if not any(part in name for part in _NO_BEARING)
    }
    return {
        **settings,
        "switches": switches,
        "fullgraph": (frame.arguments["one_graph"], utils._get_error_on_graph_break()),
        "dynamic": frame.dynamic,
        "ddp": frame.is_split_for_ddp,
        "has_saved_tensor_hooks": top_saved_tensors_hooks() is not None,
    }


class Sources:
    """Finds the objects that sources name."""

    def __init__(self, frame_locals: Mapping[str, object], names: Mapping[str, object]) -> None:
        self._scope = {"G": names, "L": frame_locals}
        self._helpers = dict(guards._get_closure_vars())
        self._cache: Any = weakref.WeakKeyDictionary()

    def value(self, source: Source) -> Any:
        return source.get_value(self._scope, self._helpers, self._cache)


def links_of(source: Source) -> list[Source]:
    """List the sources on the way from a local or a global to this one, if a guard can follow."""
    chain = [source]
    while isinstance(chain[-1], ChainedSource):
        chain.append(chain[-1].base)
    try:
        is_followable = chain[-1].name and chain[-1].guard_source not in MADE_IN_FRAME
    except NotImplementedError:  # A cell has no name. Its contents have a source of their own.
        return []
    return chain[::-1] if is_followable else []


def global_named(source: object) -> str | None:
    return source.global_name if type(source) is GlobalSource else None


def is_alias(name: str) -> bool:
    """Whether this is a global under which Dynamo has imported a module."""
    return name.startswith("__import_")


def aliases_in(sources: Iterable[Source], frame: PendingFrame) -> dict[str, str]:
    """Name the module behind each alias of Dynamo's that one of the sources starts from."""
    names = {global_named(source) or "" for source in sources}
    aliases = sorted(filter(is_alias, names))
    return {x: frame.globals[x].__name__ for x in aliases}  # type: ignore[attr-defined]


def global_source(name: str) -> Source:
    return GlobalSource(name)


def source_parts(source: Any) -> tuple[type, tuple[object, ...]]:
    """Give a source as `__reduce__` should. Before torch 2.12, that of some cannot be called."""
    return type(source), tuple(
        getattr(source, x.name) for x in dataclasses.fields(source) if x.init
    )


def fresh_names(names: Iterable[str]) -> dict[str, str]:
    """Give each of another process's globals a name that Dynamo will not use in this one."""
    return {name: unique_id(f"{name}_loaded") for name in names}


def builtins_of(frame: PendingFrame) -> dict[str, object]:
    return get_builtins_dict(frame.globals)


def resumed_code(frame: PendingFrame, arguments: tuple[Any, ...]) -> types.CodeType:
    """Have Dynamo make the code that follows a graph break, since it keeps notes on that."""
    return ContinueExecutionCache.lookup(frame.code, *arguments)


def shielded(run: Callable[..., object], disables_subclasses: bool) -> Callable[..., object]:
    """Wrap a compiled graph as Dynamo does."""

    def run_on_plain_tensors(*args: object) -> object:
        with torch._C.DisableTorchFunctionSubclass():
            return run(*args)

    return torch._dynamo.disable(run_on_plain_tensors if disables_subclasses else run)


class Installation:
    """Adds globals for a frame's code. They last as long as that, once it is accepted."""

    def __init__(self, frame: PendingFrame) -> None:
        self._frame = frame
        self._cleanups: list[utils.CleanupHook] = []

    def __enter__(self) -> "Installation":
        return self

    def add(self, name: str, value: object) -> None:
        self._cleanups.append(utils.CleanupHook.create(self._frame.globals, name, value))

    def accept(self, bytecode: types.CodeType, guard_manager: Any) -> Verdict:
        utils.CleanupManager.instance[bytecode], self._cleanups = self._cleanups, []
        utils.orig_code_map[bytecode] = self._frame.code
        convert_frame.output_codes.add(bytecode)
        number = self._frame.arguments["compile_id"]
        label = f"Torch-Compiled Region: {number}"
        return wrap_guarded_code(GuardedCode(bytecode, guard_manager, number, label))

    def __exit__(self, *_: object) -> None:
        for cleanup in self._cleanups:
            cleanup()


def tensor_facts(tensor: torch.Tensor) -> tuple[object, ...]:
    """Give all that a guard compares of a tensor but its class, sizes and strides."""
    names = sorted(
        name for name in vars(tensor) if name.startswith("_dynamo") and name != _STAYS_PUT
    )
    marks = [(name, vars(tensor)[name]) for name in names]
    keys = torch._C._dispatch_keys(tensor).raw_repr()
    return tensor.dtype, tensor.device, tensor.requires_grad, tensor.is_leaf, keys, marks


def stays_put(tensor: torch.Tensor) -> bool:
    return _STAYS_PUT in vars(tensor)


def mark_as_staying_put(tensor: torch.Tensor) -> None:
    vars(tensor).setdefault(_STAYS_PUT, "unguarded")
