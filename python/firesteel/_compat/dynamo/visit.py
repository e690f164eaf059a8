"""Having Dynamo compile for a while, and leaving the user's compiled code as it was."""

import inspect
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any

import torch
from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list, reset_code
from torch._dynamo import config, convert_frame, pgo, utils

_MANY = 1024


@contextmanager
def visiting() -> Iterator[None]:
    """Sizes seen meanwhile make nothing dynamic, and code that had no compiled form gets none."""
    is_new: dict[int, tuple[CodeType, bool]] = {}

    def notice(code: CodeType, new_code: CodeType) -> None:
        is_new.setdefault(id(code), (code, not _debug_get_cache_entry_list(code)))

    hook = convert_frame.register_bytecode_hook(notice)
    sizes_seen, pgo._CODE_STATE = pgo._CODE_STATE, None
    limits = {"recompile_limit": _MANY, "accumulated_recompile_limit": _MANY}
    try:
        with config.patch(limits):
            yield
    finally:
        hook.remove()
        pgo._CODE_STATE = sizes_seen
        for code, had_no_entry in is_new.values():
            if had_no_entry:
                reset_code(code)


def compile_apart(f: Callable[..., Any], backend: Any) -> Callable[..., Any]:
    """For fixed sizes. Where torch can, the result does not count towards `f`'s recompile limit."""
    can_isolate = "isolate_recompiles" in inspect.signature(torch.compile).parameters
    keywords: dict[str, Any] = {"isolate_recompiles": True} if can_isolate else {}
    return torch.compile(f, backend=backend, dynamic=False, **keywords)


@contextmanager
def graph_breaks() -> Iterator[list[tuple[str, list[traceback.FrameSummary]]]]:
    """Afterwards, the list has the reason and the user's stack of each break."""
    found: list[tuple[str, list[traceback.FrameSummary]]] = []
    start = len(utils.graph_break_reasons)
    before = {kind: utils.counters[kind].copy() for kind in ("graph_break", "unimplemented")}
    yield found
    found += [(str(x.reason), list(x.user_stack)) for x in utils.graph_break_reasons[start:]]
    # A frame that Dynamo gives up on, as for a break in a loop, is only counted.
    known = {reason.strip().partition("\n")[0] for reason, _ in found}
    for kind, counts in before.items():
        for message in utils.counters[kind] - counts:
            if (headline := message.strip().partition("\n")[0]) not in known:
                known.add(headline)
                found.append((message, []))
