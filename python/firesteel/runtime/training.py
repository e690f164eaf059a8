"""A differentiable call as two CUDA graphs, with its saved activations left where they are made.

Capturing the forward call builds an autograd graph, which is kept: backward is captured by walking
it. Autograd sees a replay as one node, which holds the activations' pool until it has run.
"""

import threading
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge, saved_tensors_hooks

from .._compat.gpu import cuda_graphs
from .._compat.runtime import backward_keeps_graph
from .lanes import Lane, Pool
from .recording import Recording, TensorView, seen_through, storage_address, window_on
from .replay import BaseReplayer, Boxed, Capture, Replayer, ReplayKey


class _Thread(threading.local):
    overwrites_saved = False


_thread = _Thread()


def saved_tensors_are_needed_again() -> bool:
    """While backward runs: whether a later one may read its saved tensors."""
    return backward_keeps_graph() and not _thread.overwrites_saved


class _Saved:
    """Stands for the tensors that a captured forward call saves, and keeps none allocated."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # By storage: where each input that is used in place starts, and its position.
        self.starts: dict[int, list[tuple[int, int]]] = {}
        # The positions of the inputs that backward reads, and, while it runs, those inputs.
        self.positions: list[int] = []
        self.inputs: Sequence[Tensor] = ()
        # Held until the capture ends, so that nothing else takes their memory.
        self.activations: list[Tensor] = []

    def pack(self, x: Tensor) -> Tensor | TensorView:
        if x.device != self._device or not x.numel():
            return x.detach()
        if candidates := self.starts.get(storage_address(x)):
            start, at = max([c for c in candidates if c[0] <= x.data_ptr()] or candidates)
            if at not in self.positions:
                self.positions.append(at)
            return window_on(self.positions.index(at), start, x)
        self.activations.append(x.detach())
        return cuda_graphs.borrowed(x)

    def unpack(self, packed: Tensor | TensorView) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        return seen_through(packed, self.inputs[packed.source])


class _Tape:
    """The autograd graph of a captured forward call."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.saved = _Saved(device)
        self.saves_activations = False
        self.inputs: dict[int, GradientEdge] = {}
        self.outputs: dict[int, GradientEdge] = {}

    def forward(
        self, run: Boxed, args: Sequence[Any], staged: Mapping[int, Tensor], inputs: list[Any]
    ) -> Sequence[Any]:
        """`inputs` lie where the graph will read `args`."""
        saved = self.saved
        for at, x in enumerate(inputs):
            if isinstance(x, Tensor):
                inputs[at] = cuda_graphs.borrowed(x).requires_grad_(args[at].requires_grad)
                if at not in staged and x.numel():
                    saved.starts.setdefault(storage_address(x), []).append((x.data_ptr(), at))
        with saved_tensors_hooks(saved.pack, saved.unpack):
            results = run(list(inputs))
        self.saves_activations = bool(saved.activations)
        saved.activations.clear()
        self.inputs, self.outputs = _edges(inputs), _edges(results)
        return results

    def backward(self, args: list[Any]) -> Sequence[Any]:
        """Takes whether it will run again, the outputs' gradients and the saved inputs."""
        runs_again, *tensors = args
        pairs = [pair for pair in zip(self.outputs.values(), tensors) if pair[1] is not None]
        self.saved.inputs = tensors[len(self.outputs) :]
        # Outside a capture, a gradient that took an activation's place would not be copied out.
        _thread.overwrites_saved = not runs_again and cuda_graphs.is_capturing(self._device)
        try:
            return torch.autograd.grad(
                [edge for edge, _ in pairs],
                list(self.inputs.values()),
                [gradient for _, gradient in pairs],
                retain_graph=True,
                allow_unused=True,
            )
        finally:
            self.saved.inputs, _thread.overwrites_saved = (), False


def _edges(values: Sequence[object]) -> dict[int, GradientEdge]:
    return {
        at: get_gradient_edge(x)
        for at, x in enumerate(values)
        if isinstance(x, Tensor) and x.requires_grad
    }


class _BackwardReplayer(Replayer):
    def _has_warmed_up(self, kind: ReplayKey, lane: Lane) -> bool:
        return True  # Forward is recorded only once a backward has run normally.


class _TapedRecording:
    def __init__(
        self,
        run: Boxed,
        args: list[Any],
        pool: Pool,
        staging: Mapping[int, Tensor],
        on: torch.device,
    ) -> None:
        self.tape = tape = _Tape(on)
        self.forward = Recording(
            pool.capturer, partial(tape.forward, run, args, staging), args, staging, ()
        )
        first = 1 + len(tape.outputs)
        saved = frozenset(range(first, first + len(tape.saved.positions)))
        self.backward = _BackwardReplayer(
            tape.backward, Capture(None, on, addressed=saved, fixed=saved)
        )


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recording: _TapedRecording, pool: Pool, *args: Any) -> tuple[Any, ...]:
        tape, results = recording.tape, recording.forward.replay(args)
        ctx.recording, ctx.count = recording, len(args)
        ctx.set_materialize_grads(False)
        # Autograd lets go of the lease when it would have freed the activations.
        lease = pool.lease() if tape.saves_activations else None
        ctx.save_for_backward(lease, *[args[at] for at in tape.saved.positions])
        constant = [x for at, x in enumerate(results) if at not in tape.outputs]
        ctx.mark_non_differentiable(*[x for x in constant if isinstance(x, Tensor)])
        return tuple(results)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("firesteel cannot replay a CUDA graph with create_graph=True.")
        recording: _TapedRecording = ctx.recording
        _, *saved = ctx.saved_tensors
        given = [gradients[at] for at in recording.tape.outputs]
        found: dict[int, Tensor | None] = {}
        if any(gradient is not None for gradient in given):
            results = recording.backward([backward_keeps_graph(), *given, *saved])
            found = dict(zip(recording.tape.inputs, results))
        return None, None, *map(found.get, range(ctx.count))


class TrainingReplayer(BaseReplayer[_TapedRecording]):
    """Replays a call that autograd records. `run` returns no view of an input or of a result."""

    def __init__(self, run: Boxed, capture: Capture) -> None:
        super().__init__(run, capture)
        self._went_backward: set[Hashable] = set()

    def _replay(self, args: list[Any], kind: ReplayKey, lane: Lane) -> Sequence[Any] | None:
        is_ready = self._has_warmed_up(kind, lane) and kind.form in self._went_backward
        # The user's hooks, as for checkpointing or offloading, have to see the activations.
        if not is_ready or cuda_graphs.saved_tensors_are_hooked():
            return None
        pool = lane.free_pool()
        recording = self._recording_for(args, kind, lane, pool)
        return None if recording is None else _Replay.apply(recording, pool, *args)

    def _record(
        self, args: list[Any], pool: Pool, staging: Mapping[int, Tensor]
    ) -> _TapedRecording:
        return _TapedRecording(self._run, args, pool, staging, self._device)

    def _run_normally(self, args: list[Any], kind: ReplayKey | None) -> Sequence[Any]:
        results = self._run(args)
        if kind and kind.form not in (seen := self._went_backward):
            for node in {x.grad_fn for x in results if isinstance(x, Tensor) and x.grad_fn}:
                node.register_hook(lambda *_, form=kind.form: seen.add(form))
        return results
