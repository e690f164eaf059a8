"""What `torch.compile(f, backend="firesteel")` calls."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ._compat.distributed import redistribution
from ._compat.dynamo.calls import OwnBackend, serve_call_handlers
from ._compat.dynamo.switches import switches_kept
from ._compat.global_state import guard_flushed_denormals
from ._compat.runtime import is_unallocated_zeros
from .context.collector import collection_postponed
from .context.counters import Stats
from .context.options import Options
from .context.session import Session


class Backend(OwnBackend):
    """The entry point. Dynamo calls it with each graph that it captures."""

    def __init__(self) -> None:
        self.__name__ = self.compiler_name = "firesteel"
        self.session = Session()
        serve_call_handlers()

    def __call__(
        self,
        gm: torch.fx.GraphModule,
        example_inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, object] | None = None,
        name: str | None = None,
    ) -> Callable[..., Any]:
        parsed = Options.parse(mode, options)
        recorder = self.session.recorder
        # A guard judges what runs. Tracing backward is not a run of it.
        with recorder.phase("other"), collection_postponed(), redistribution.listening(None):
            with recorder.phase("import"):
                from . import blocks
            with switches_kept(gm):
                compiled = blocks.compile_graph(gm, example_inputs, parsed, self.session)
        guard_flushed_denormals()
        recorder.add(graphs=1)
        return redistribution.announcing(gm, _allocating_zeros(compiled, example_inputs))

    def reset(self) -> None:
        """Drop the compiled code held in memory. `torch.compiler.reset()` calls this."""
        self.session.blocks.clear()
        self.session.kernels.clear()


def _allocating_zeros(compiled: Callable[..., Any], examples: Sequence[Any]) -> Callable[..., Any]:
    """Dynamo guards on which inputs have no memory, so other graphs pay nothing for this."""
    places = {at for at, x in enumerate(examples) if torch.is_tensor(x) and is_unallocated_zeros(x)}
    if not places:
        return compiled
    return lambda *args: compiled(*[x.clone() if at in places else x for at, x in enumerate(args)])


backend = Backend()


def stats() -> Stats:
    """What firesteel has compiled since `reset()`, and how long that took."""
    return backend.session.recorder.snapshot()


def reset() -> None:
    """Clear the counters and the in-memory caches. The disk cache stays."""
    backend.session.clear()
