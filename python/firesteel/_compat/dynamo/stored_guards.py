"""A frame's guards as data, and Dynamo's guards built again from that and from live objects.

A builder takes what it expects from the live value. So a guard that is built again proves nothing
about the code, unless the value is known to be as it was when the frame was traced.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch._dynamo import convert_frame, guards
from torch._dynamo.output_graph import OutputGraphCommon, OutputGraphGuardsState
from torch._dynamo.source import ShapeEnvSource
from torch._guards import Guard, GuardsSet, Source
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils import _device

from ..idle_work import log_a_load
from .frames import PendingFrame
from .guards import Checks, checks_of, guard_denormals

# The kinds of guard that are not Dynamo's.
CHECKS, DENORMALS, UNKNOWN = "CHECKS", "DENORMALS", "UNKNOWN"

Dims = list[int | None]


class StoredGuard(NamedTuple):
    source: Source
    kind: str
    keywords: Mapping[str, Any]


class StoredGuards(NamedTuple):
    guards: list[StoredGuard]
    # Python expressions in `L` and `G`.
    on_sizes: list[str]
    # The sizes and strides of each tensor, with None for a dynamic one.
    layouts: dict[Source, tuple[Dims, Dims]]
    # The dicts whose order counts.
    ordered: list[Source]
    on_aliasing: list[Any]

    def checks(self) -> list[Checks]:
        return [guard.keywords["checks"] for guard in self.guards if guard.kind == CHECKS]


def stored_guards(graph: Any) -> StoredGuards:
    """Read the guards of an output graph, just after Dynamo has built them."""
    found, on_sizes, layouts = [], list[str](), {}
    for guard in graph.guards:
        stored = _stored(guard)
        if stored.kind == "SHAPE_ENV":
            on_sizes += guard.code_list or ()
            continue
        found.append(stored)
        if stored.kind == "TENSOR_MATCH" and stored.source in graph.input_source_to_sizes_strides:
            layout = graph.input_source_to_sizes_strides[stored.source]
            sizes, strides = (
                guards.convert_to_concrete_values(layout[x]) for x in ("size", "stride")
            )
            layouts[stored.source] = list(sizes), list(strides)
    ordered = list(graph.guard_on_key_order)
    return StoredGuards(found, on_sizes, layouts, ordered, list(graph.aotautograd_guards))


def _stored(guard: Guard) -> StoredGuard:
    source, create = guard.originating_source, guard.create_fn
    if (checks := checks_of(create)) is not None:
        return StoredGuard(source, CHECKS, {"checks": checks})
    if create is guard_denormals:
        return StoredGuard(source, DENORMALS, {})
    keywords: dict[str, Any] = {}
    while isinstance(create, functools.partial) and not create.args:
        keywords, create = create.keywords | keywords, create.func
    kind = getattr(create, "__name__", UNKNOWN)
    if getattr(guards.GuardBuilder, kind, None) is not create:
        return StoredGuard(source, f"{UNKNOWN} {kind}", {})
    keywords.pop("value", None)  # The tensor itself, which its source gives too.
    return StoredGuard(source, kind, keywords)


def built_guards(
    stored: StoredGuards, frame: PendingFrame, builtins_name: str | None
) -> Any | None:
    """Build what Dynamo checks before each call. None if it fails for this very frame."""
    rebuilt = GuardsSet()
    rebuilt.inner.update(Guard(guard.source, _builder(guard)) for guard in stored.guards)
    rebuilt.inner.add(Guard(ShapeEnvSource(), _size_builder(stored.on_sizes)))
    state = OutputGraphGuardsState(
        local_scope=frame.locals,
        global_scope=frame.globals,
        torch_function_mode_stack=[],
        guard_on_key_order=set(stored.ordered),
        input_source_to_sizes_strides={
            source: {"size": sizes, "stride": strides}
            for source, (sizes, strides) in stored.layouts.items()
        },
        dual_level=torch.autograd.forward_ad._current_level,
        functorch_layers=[],
        current_device=_device.CURRENT_DEVICE,
        global_state_guard=convert_frame.initial_global_state,  # type: ignore[arg-type]
        _guards=rebuilt,
        _aotautograd_guards=stored.on_aliasing,
        skip_guards_check=True,
        name_of_builtins_dict_key_in_fglobals=builtins_name,
    )
    given = frame.arguments
    # torch 2.11 has a chain of entries, and later ones a list.
    earlier = given["cache_entries"] if "cache_entries" in given else given["cache_entry"]
    graph = OutputGraphCommon(state)
    log_a_load()
    built = guards.CheckFunctionManager(frame.code, graph, earlier, given["hooks"].guard_fail_fn)
    return built.guard_manager if built.guard_manager.check(frame.locals) else None


def _builder(guard: StoredGuard) -> Callable[..., None]:
    if guard.kind == CHECKS:
        return guard.keywords["checks"].builder()
    if guard.kind == DENORMALS:
        return guard_denormals
    create = getattr(guards.GuardBuilder, guard.kind)
    return functools.partial(create, **guard.keywords) if guard.keywords else create


def _size_builder(expressions: list[str]) -> Callable[..., None]:
    def SHAPE_ENV(builder: Any, guard: Guard) -> None:
        if expressions:
            names = {**SYMPY_INTERP, **guards._get_closure_vars()}
            builder.add_python_lambda_leaf_guard_to_root(expressions, expressions, names)

    return SHAPE_ENV
