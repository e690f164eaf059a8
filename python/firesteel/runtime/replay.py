"""Runs a launcher as a CUDA graph, from the second time that it is called in the same way.

A graph holds addresses. Weights, and inputs that are written to, are used where they are, so their
addresses choose the recording: one program has a recording for each layer that it serves. Other
inputs are copied in.
"""

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import Parameter

from .._compat.gpu import cuda_graphs
from .._compat.runtime import is_unallocated_zeros, mark_boxed
from .lanes import Lane, Pool, Recorded, Shelf, lane_of
from .recording import ALIGNMENT, Recording, staging_for, storage_address
from .tensors import require_memory

log = logging.getLogger(__name__)

Boxed = Callable[[list[Any]], Sequence[Any]]

# Of one launcher in one pool. Past either limit, new kinds of call run normally.
MOST_RECORDINGS = 512
MOST_SHAPES = 64
_MOST_REMEMBERED = 4096


@dataclass(frozen=True, slots=True)
class Capture:
    """What compiling found out about running a program as a CUDA graph."""

    obstacle: str | None = None  # Why it cannot be, as a clause: "it reads a tensor's value".
    device: torch.device | None = None
    # Positions of the inputs that it writes to, and of those that it may read beyond.
    written: frozenset[int] = frozenset()
    addressed: frozenset[int] = frozenset()
    donated: frozenset[int] = frozenset()  # It may overwrite these, and nobody will look.
    # These have the same type, sizes and strides at every call.
    fixed: frozenset[int] = frozenset()


class ReplayKey(NamedTuple):
    """What calls must have in common to share a recording."""

    form: Hashable
    addresses: tuple[int, ...]  # Of the inputs that are used where they lie.
    copied: tuple[int, ...]  # The positions of the others.


class BaseReplayer(ABC, Generic[Recorded]):
    """A boxed callable, as `run` is. It sorts calls into kinds, and keeps their recordings."""

    def __init__(self, run: Boxed, capture: Capture) -> None:
        assert capture.device is not None
        mark_boxed(self)
        self._run, self._device, self._capture = run, capture.device, capture
        self._pinned = capture.written | capture.addressed
        # The inputs of which only the address can change, and the others. A first call tells.
        self._split: tuple[list[int], list[int]] | None = None
        self._lanes: dict[int, Lane] = {}
        self._warm: set[Hashable] = set()
        self._once_recorded: set[ReplayKey] = set()
        self._has_failed = False
        # Why a call last ran normally, other than to warm up.
        self.obstacle: str | None = None

    @abstractmethod
    def _replay(self, args: list[Any], kind: ReplayKey, lane: Lane) -> Sequence[Any] | None:
        """The call's results, or None if it has to run normally."""

    @abstractmethod
    def _record(self, args: list[Any], pool: Pool, staging: Mapping[int, Tensor]) -> Recorded: ...

    def _run_normally(self, args: list[Any], kind: ReplayKey | None) -> Sequence[Any]:
        return self._run(args)

    def __call__(self, args: list[Any]) -> Sequence[Any]:
        # Inside another capture, ours or the user's, the launches become part of that.
        if self._has_failed or cuda_graphs.is_capturing(self._device):
            return self._run(args)
        stream = cuda_graphs.current_stream(self._device)
        with cuda_graphs.LOCK:
            if (lane := self._lanes.get(stream)) is None:
                lane = self._lanes[stream] = lane_of(self._device, stream)
            if kind := self._kind_of(args, lane, stream):
                # Any other input has moved if it was freed, so that the call runs normally.
                require_memory(*[args[at] for at in kind.copied])
            if kind and (results := self._replay(args, kind, lane)) is not None:
                args.clear()
                return results
        return self._run_normally(args, kind)

    def _kind_of(self, args: list[Any], lane: Lane, stream: int) -> ReplayKey | None:
        steady, others = self._split or self._split_inputs(args)
        forms: list[Hashable] = [stream, torch.is_inference_mode_enabled()]
        addresses, copied = [args[at].data_ptr() for at in steady], []
        pinned = {
            storage_address(args[at])
            for at in others
            if at in self._pinned and self._suits(args[at])
        }
        for at in others:
            x = args[at]
            if x is None or type(x) in (int, bool, float):
                forms.append(repr(x) if type(x) is float else x)
                continue
            if not self._suits(x):
                self._note(f"its input {at} is not a plain tensor on {self._device}")
                return None
            storage = storage_address(x)
            if _stays_put(x):
                lane.weights.add(storage)
            if storage in lane.weights or storage in pinned or not x.numel():
                addresses.append(x.data_ptr())
                forms.append((x.shape, x.stride(), x.dtype))
            else:
                copied.append(at)
                forms.append((x.shape, x.stride(), x.dtype, x.data_ptr() % ALIGNMENT))
        return ReplayKey(tuple(forms), tuple(addresses), tuple(copied))

    def _split_inputs(self, args: list[Any]) -> tuple[list[int], list[int]]:
        steady = {
            at
            for at in self._capture.fixed
            if self._suits(args[at]) and (at in self._pinned or _stays_put(args[at]))
        }
        self._split = sorted(steady), [at for at in range(len(args)) if at not in steady]
        return self._split

    def _recording_for(
        self, args: list[Any], kind: ReplayKey, lane: Lane, pool: Pool
    ) -> Recorded | None:
        if (recording := self._shelf(pool).recordings.get(kind)) is not None:
            return recording
        if not self._has_warmed_up(kind, lane):
            return None
        # Only a new kind of call starts a pool afresh, so that this comes to an end.
        if kind not in self._once_recorded and pool.is_wasteful:
            pool.renew()
        shelf = self._shelf(pool)
        if len(shelf.recordings) >= MOST_RECORDINGS or len(self._once_recorded) >= _MOST_REMEMBERED:
            self._note(f"its weights or updated inputs have lain at {MOST_RECORDINGS} addresses")
            return None
        if kind.form not in shelf.staging and len(shelf.staging) >= MOST_SHAPES:
            self._note(f"it has been recorded for {MOST_SHAPES} shapes")
            return None
        try:
            if kind.form not in shelf.staging:
                shelf.staging[kind.form] = {at: staging_for(args[at]) for at in kind.copied}
            recording = self._record(args, pool, shelf.staging[kind.form])
        except RuntimeError as error:
            # No kernel has run. If the fault is the call's own, the normal run raises it again.
            self._has_failed = True
            pool.renew()
            self._note(f"capturing it failed: {error}", logging.WARNING)
            return None
        self._once_recorded.add(kind)
        shelf.recordings[kind] = recording
        return recording

    def _shelf(self, pool: Pool) -> Shelf[Recorded]:
        if (shelf := pool.shelves.get(self)) is None:
            shelf = pool.shelves[self] = Shelf()
        return cast(Shelf[Recorded], shelf)

    def _has_warmed_up(self, kind: ReplayKey, lane: Lane) -> bool:
        """A first call loads kernels, and makes the libraries' handles, which each thread has."""
        if (visit := (kind, threading.get_ident())) in self._warm:
            return True
        if len(self._warm) >= _MOST_REMEMBERED:
            self._warm.clear()
            lane.weights.clear()
        self._warm.add(visit)
        return False

    def _suits(self, x: object) -> bool:
        return (
            isinstance(x, Tensor)
            and type(x) in (Tensor, Parameter)
            and x.device == self._device
            and x.layout is torch.strided
            and not (x.is_neg() or is_unallocated_zeros(x))
        )

    def _note(self, obstacle: str, level: int = logging.INFO) -> None:
        if obstacle != self.obstacle:
            log.log(level, "a compiled graph runs without a CUDA graph, because %s", obstacle)
        self.obstacle = obstacle


class Replayer(BaseReplayer[Recording]):
    """Replays a call that autograd does not record."""

    def _replay(self, args: list[Any], kind: ReplayKey, lane: Lane) -> Sequence[Any] | None:
        recording = self._recording_for(args, kind, lane, lane.scratch)
        return None if recording is None else recording.replay(args)

    def _record(self, args: list[Any], pool: Pool, staging: Mapping[int, Tensor]) -> Recording:
        return Recording(pool.capturer, self._run, args, staging, self._capture.donated)


def _stays_put(x: Tensor) -> bool:
    return type(x) is Parameter or cuda_graphs.is_marked_static(x)
