"""What `torch.compile(f, backend="firesteel")` calls."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from typing import Any

import torch

from ._compat.dynamo.ahead_of_time import is_ahead_of_time
from ._compat.dynamo.frames import PendingFrame, Verdict
from ._compat.inductor import translated
from .aot.ahead_of_time import StorableCall
from .aot.call import described_by
from .context.counters import Stats
from .context.options import Options
from .context.session import Session
from .frames.serving import serve
from .regions.sharing import LayerSharing, OwnBackend


class Backend(OwnBackend):
    """The entry point. Dynamo calls it with each graph that it captures."""

    def __init__(self) -> None:
        super().__init__()
        self.__name__ = self.compiler_name = "firesteel"
        self.session = Session()

    def __reduce__(self) -> str:
        """Have a copy or a pickle of a compiled model refer to this process's backend."""
        return "backend"

    def serve_for(self, handler: LayerSharing, frame: PendingFrame) -> Verdict:
        options = _options(frame.mode, frame.options)
        trace = functools.partial(frame.trace, handler if options.reuse_blocks else None)
        return serve(frame, trace, handler.interrupts, options, self.session)

    def __call__(
        self,
        gm: torch.fx.GraphModule,
        example_inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, object] | None = None,
        name: str | None = None,
    ) -> Callable[..., Any]:
        parsed = _options(mode, options)
        with self.session.recorder.phase("other"):
            with self.session.recorder.phase("import"):
                from .driver import compile_call
            run, compiled = compile_call(gm, example_inputs, parsed, self.session)
            return (
                StorableCall(run, compiled) if is_ahead_of_time() else described_by(run, compiled)
            )

    def reset(self) -> None:
        """Drop the compiled code held in memory. `torch.compiler.reset()` calls this."""
        self.session.blocks.clear()
        self.session.kernels.clear()


def _options(mode: str | None, options: Mapping[str, object] | None) -> Options:
    return Options.parse(*translated(mode, options, {field.name for field in fields(Options)}))


backend = Backend()


def stats() -> Stats:
    """What firesteel has compiled since `reset()`, and how long that took."""
    return backend.session.recorder.snapshot()


def reset() -> None:
    """Clear the counters and the in-memory caches. The disk cache stays."""
    backend.session.clear()
