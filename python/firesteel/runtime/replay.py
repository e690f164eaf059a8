"""Runs a launcher as a CUDA graph, from the second time that it is called in the same way.

A graph holds addresses. Weights, and inputs that are written to, are used where they are, so their
addresses choose the recording: one program has a recording for each layer that it serves. Other
inputs are copied in.
"""

import logging
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from .._compat import cuda_graphs
from .._compat.runtime import is_unallocated_zeros
from .recording import ALIGNMENT, Recording, staging_for, storage_address

log = logging.getLogger(__name__)

# Of one launcher. Past either limit, new kinds of call run normally.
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


class _Lane:
    """What the graphs that replay on one stream share. They never overlap in time."""

    def __init__(self, device: torch.device) -> None:
        self.capturer = cuda_graphs.Capturer(device)
        self.lock = threading.RLock()
        # Backward gets plain views of the weights, and knows them by these storages.
        self.weights: set[int] = set()


_lanes: "weakref.WeakValueDictionary[Hashable, _Lane]" = weakref.WeakValueDictionary()


class Replayer:
    """A boxed callable, as `run` is."""

    def __init__(self, run: Callable[[list[Any]], Sequence[Any]], capture: Capture) -> None:
        assert capture.device is not None
        self._boxed_call = True
        self._run, self._device = run, capture.device
        self._donated = capture.donated
        self._pinned = capture.written | capture.addressed
        self._lanes: dict[int, _Lane] = {}
        self._warm: set[Hashable] = set()
        self._recordings: dict[Hashable, Recording] = {}
        self._staging: dict[Hashable, dict[int, Tensor]] = {}
        self._has_failed = False
        # Why a call last ran normally, other than to warm up.
        self.obstacle: str | None = None

    def __call__(self, args: list[Any]) -> Sequence[Any]:
        # Inside another capture, ours or the user's, the launches become part of that.
        if self._has_failed or cuda_graphs.is_capturing(self._device):
            return self._run(args)
        stream = cuda_graphs.current_stream(self._device)
        if (lane := self._lanes.get(stream)) is None:
            key = self._device, stream
            lane = self._lanes[stream] = _lanes.get(key) or _Lane(self._device)
            _lanes[key] = lane
        with lane.lock:
            if recording := self._recording_for(args, lane, stream):
                results = recording.replay(args)
                args.clear()
                return results
        return self._run(args)

    def _recording_for(self, args: list[Any], lane: _Lane, stream: int) -> Recording | None:
        forms: list[Hashable] = [stream, torch.is_inference_mode_enabled()]
        addresses, copied = [], []
        pinned = {storage_address(args[at]) for at in self._pinned if self._suits(args[at])}
        for at, x in enumerate(args):
            if x is None or type(x) in (int, bool, float):
                forms.append(repr(x) if type(x) is float else x)
                continue
            if not self._suits(x):
                self._note(f"its input {at} is not a plain tensor on {self._device}")
                return None
            storage = storage_address(x)
            if type(x) is Parameter or cuda_graphs.is_marked_static(x):
                lane.weights.add(storage)
            if storage in lane.weights or storage in pinned or not x.numel():
                addresses.append(x.data_ptr())
                forms.append((x.shape, x.stride(), x.dtype))
            else:
                copied.append(at)
                forms.append((x.shape, x.stride(), x.dtype, x.data_ptr() % ALIGNMENT))
        form = tuple(forms)
        key = form, tuple(addresses)
        if recording := self._recordings.get(key):
            return recording
        # A first call loads kernels, and makes the libraries' handles, which each thread has.
        if (visit := (key, threading.get_ident())) not in self._warm:
            if len(self._warm) >= _MOST_REMEMBERED:
                self._warm.clear()
                lane.weights.clear()
            self._warm.add(visit)
            return None
        if len(self._recordings) >= MOST_RECORDINGS:
            self._note(f"its weights or updated inputs have lain at {MOST_RECORDINGS} addresses")
            return None
        if form not in self._staging and len(self._staging) >= MOST_SHAPES:
            self._note(f"it has been recorded for {MOST_SHAPES} shapes")
            return None
        try:
            if form not in self._staging:
                self._staging[form] = {at: staging_for(args[at]) for at in copied}
            recording = Recording(
                lane.capturer, self._run, args, self._staging[form], self._donated
            )
        except RuntimeError as error:
            # No kernel has run. If the fault is the call's own, the normal run raises it again.
            self._has_failed = True
            self._recordings.clear()
            self._staging.clear()
            self._note(f"capturing it failed: {error}", logging.WARNING)
            return None
        self._recordings[key] = recording
        return recording

    def _suits(self, x: Any) -> bool:
        return (
            type(x) in (Tensor, Parameter)
            and x.device == self._device
            and x.layout is torch.strided
            and not (x.is_neg() or is_unallocated_zeros(x))
        )

    def _note(self, obstacle: str, level: int = logging.INFO) -> None:
        if obstacle != self.obstacle:
            log.log(level, "a compiled graph runs without a CUDA graph, because %s", obstacle)
        self.obstacle = obstacle
