"""One captured call, and the copies that carry its inputs in and its outputs out.

Nothing that a caller gets lies in a graph's memory. So no replay can overwrite it, and all graphs
on a stream share their memory, whatever order they run in.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat.gpu import cuda_graphs
from .._compat.runtime import reinterpret
from .tensors import span_of

# Kernels are chosen by how their pointers lie modulo this: ours by 16 bytes, and cuDNN's by 32.
ALIGNMENT = 32


def staging_for(tensor: Tensor) -> Tensor:
    """Flat memory for a copy of the tensor, gaps and all, that is aligned as it is."""
    skipped = tensor.data_ptr() % ALIGNMENT // tensor.element_size()
    memory = torch.empty(skipped + span_of(tensor), dtype=tensor.dtype, device=tensor.device)
    return reinterpret(memory, (span_of(tensor),), (1,), skipped)


def storage_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class TensorView(NamedTuple):
    """A tensor, as a view of one of the call's: its inputs, then its fresh memory."""

    source: int
    dtype: torch.dtype
    layout: tuple[tuple[int, ...], tuple[int, ...], int] | None  # None for the tensor itself.


class Recording:
    def __init__(
        self,
        capturer: cuda_graphs.Capturer,
        run: Callable[[list[Any]], Sequence[Any]],
        args: Sequence[Any],
        staging: Mapping[int, Tensor],
        donated: Collection[int],
    ) -> None:
        """The inputs at the positions in `staging` are copied there. The rest must not move."""
        inputs = [
            reinterpret(staging[at], tuple(x.shape), x.stride(), 0) if at in staging else x
            for at, x in enumerate(args)
        ]
        self._launch, outputs = capturer.capture(lambda: run(list(inputs)))
        self._staging = staging
        self._produced: list[Tensor] = []
        self._windows: list[TensorView] = []
        # For each output, its place among the windows, or None and the constant that it is.
        self._outputs: list[tuple[int | None, Any]] = []
        # A result that has taken the place of a copied input is not in the caller's tensor.
        kept = [None if at in donated and at in staging else x for at, x in enumerate(inputs)]
        self._describe(kept, outputs)
        self._copies_in = _by_type(staging)
        self._copies_out = _by_type(dict(enumerate(self._produced)))

    def replay(self, args: Sequence[Any]) -> list[Any]:
        for group in self._copies_in:
            targets = [self._staging[at] for at in group]
            sources = [reinterpret(args[at], (len(t),), (1,), 0) for at, t in zip(group, targets)]
            cuda_graphs.copy_each(targets, sources)
        self._launch()
        fresh = [torch.empty_like(memory) for memory in self._produced]
        for group in self._copies_out:
            cuda_graphs.copy_each([fresh[i] for i in group], [self._produced[i] for i in group])
        tensors = [*args, *fresh]
        views = [seen_through(window, tensors[window.source]) for window in self._windows]
        return [value if at is None else views[at] for at, value in self._outputs]

    def _describe(self, inputs: list[Any], outputs: Sequence[Any]) -> None:
        given = [(at, x) for at, x in enumerate(inputs) if isinstance(x, Tensor)]
        itself = {id(x): at for at, x in given}
        # By storage: which of the call's tensors starts where in it.
        owners = {storage_address(x): (at, x.data_ptr()) for at, x in given if x.numel()}
        places: dict[int, int] = {}
        for x in outputs:
            if not isinstance(x, Tensor) or x.device.type != cuda_graphs.DEVICE_TYPE:
                self._outputs.append((None, x))
                continue
            if id(x) not in places:
                places[id(x)] = len(self._windows)
                if id(x) in itself:
                    self._windows.append(TensorView(itself[id(x)], x.dtype, None))
                else:
                    self._windows.append(self._window(x, owners, len(inputs)))
            self._outputs.append((places[id(x)], None))

    def _window(
        self, x: Tensor, owners: dict[int, tuple[int, int]], input_count: int
    ) -> TensorView:
        address = storage_address(x)
        if address not in owners or not x.numel():
            # Freed, the memory stays in the graph's pool, and is read before the next replay.
            self._produced.append(cuda_graphs.borrowed_memory(x) if x.numel() else x.new_empty(0))
            source = input_count + len(self._produced) - 1
            if not x.numel():
                return TensorView(source, x.dtype, (tuple(x.shape), x.stride(), 0))
            owners[address] = source, address
        return window_on(*owners[address], x)


def window_on(source: int, start: int, x: Tensor) -> TensorView:
    """`x` as a view of the source, whose first element lies at the address `start`."""
    offset = (x.data_ptr() - start) // x.element_size()
    return TensorView(source, x.dtype, (tuple(x.shape), x.stride(), offset))


def seen_through(window: TensorView, tensor: Tensor) -> Tensor:
    if window.layout is None:
        return tensor
    if tensor.dtype is window.dtype:
        return reinterpret(tensor, *window.layout)
    sizes, strides, offset = window.layout
    offset += int(tensor.storage_offset()) * tensor.element_size() // window.dtype.itemsize
    empty = torch.empty(0, dtype=window.dtype, device=tensor.device)
    return empty.set_(tensor.untyped_storage(), offset, sizes, strides)


def _by_type(tensors: Mapping[int, Tensor]) -> Collection[list[int]]:
    groups = defaultdict(list)
    for at, tensor in tensors.items():
        if tensor.numel():
            groups[tensor.dtype].append(at)
    return list(groups.values())
