"""Gathers the tensors that a file holds, each of them once."""

import ctypes
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from .._compat.tensors.examples import storage_of
from .._core.checksum import checksum
from ..errors import CompileError
from ..runtime.prologue import Recipe
from ..runtime.tensors import require_memory, span_of
from .binding import is_plain
from .container import ALIGNMENT, Blob
from .contents import DerivedWeight, StoredWeight, WeightNumber
from .packings import PACKINGS

Packing = tuple[str, tuple[object, ...]]

_PACKING_NAMES = {id(PACKINGS[name]): name for name in ("panels", "onednn")}


class WeightTable:
    def __init__(self) -> None:
        # After the first instruction set, a weight that is here in another layout is derived.
        self.derives = False
        self._entries: list[Tensor | DerivedWeight] = []
        self._by_memory: dict[Hashable, int] = {}
        # Of the tensors that freezing made: by their elements, and then by their layout.
        self._by_content: dict[Hashable, dict[Packing, int]] = {}
        self._by_recipe: dict[Hashable, list[WeightNumber]] = {}
        self._kept: list[Tensor] = []  # So that no other tensor gets their addresses.

    def own(self, tensor: Tensor, is_state: bool = False) -> WeightNumber:
        """Adds a tensor of the model's. Those that share memory will share it in the file."""
        if not is_plain(tensor) or tensor.device.type not in ("cpu", "cuda"):
            raise CompileError(
                "firesteel.save holds only dense CPU and CUDA tensors, and the model has a "
                f"{type(tensor).__name__} with {tensor.layout} on {tensor.device}."
            )
        if (key := _memory_key(tensor)) not in self._by_memory:
            require_memory(tensor)
            self._kept.append(tensor)
            tensor = tensor.detach().resolve_conj().resolve_neg()
            may_derive = self.derives and not is_state and span_of(tensor) == tensor.numel()
            is_packed = may_derive and _content(tensor) in self._by_content
            self._by_memory[key] = self._frozen(tensor, None) if is_packed else self._add(tensor)
        return WeightNumber(self._by_memory[key])

    def frozen(self, recipe: Recipe, weights: Sequence[Tensor]) -> list[WeightNumber]:
        """Computes a recipe's results, and adds them."""
        key = repr((recipe.instructions, recipe.results)), *map(_memory_key, weights)
        if key not in self._by_recipe:
            self._kept += weights
            instructions, packings = list(recipe.instructions), list[Packing | None]()
            for slot in recipe.results:
                target, args, _, _ = last = instructions[at := slot.number - len(weights)]
                name = _PACKING_NAMES.get(id(target))
                packings.append((name, args[1:]) if name else None)
                if name:
                    instructions[at] = last._replace(
                        target=Tensor.detach, args=args[:1], layout=None
                    )
            results = replace(recipe, instructions=tuple(instructions)).compute(weights)
            self._by_recipe[key] = [*map(WeightNumber, map(self._frozen, results, packings))]
        return self._by_recipe[key]

    def _frozen(self, tensor: Tensor, packing: Packing | None) -> int:
        layouts = self._by_content.setdefault(_content(tensor), {})
        wanted = packing or ("strides", tensor.stride())
        if wanted not in layouts:
            is_stored = wanted[0] == "panels" and _memory_key(tensor) in self._by_memory
            # oneDNN's own layouts differ among its versions, so no file holds one.
            if wanted[0] == "onednn" or is_stored or (self.derives and layouts):
                source = self._unpacked(tensor, layouts)
                layouts[wanted] = self._add(DerivedWeight(wanted[0], source, wanted[1]))
            else:
                laid = PACKINGS[packing[0]](tensor, *packing[1]) if packing else tensor
                layouts[wanted] = self._add(laid)
        return layouts[wanted]

    def _unpacked(self, tensor: Tensor, layouts: dict[Packing, int]) -> int:
        """Finds or adds an entry that has a tensor's elements in its shape."""
        if not layouts:
            stored = self._by_memory.get(_memory_key(tensor))
            layouts["strides", tensor.stride()] = self._add(tensor) if stored is None else stored
        (name, _), number = next(iter(layouts.items()))
        if name == "strides":
            return number
        return self._add(DerivedWeight("from_panels", number, (len(tensor),)))

    def _add(self, entry: Tensor | DerivedWeight) -> int:
        self._entries.append(entry)
        return len(self._entries) - 1

    def finish(
        self, keeps_storages: bool
    ) -> tuple[tuple[StoredWeight | DerivedWeight, ...], dict[str, Blob]]:
        """Makes the table and its blobs: one for each run of memory that tensors lie in."""
        table = {at: x for at, x in enumerate(self._entries) if isinstance(x, DerivedWeight)}
        stored: dict[int, StoredWeight] = {}
        tensors = {at: x for at, x in enumerate(self._entries) if isinstance(x, Tensor)}
        by_storage: dict[int | None, list[tuple[int, int, int]]] = defaultdict(list)
        for at, x in tensors.items():
            whole = 0, x.untyped_storage().nbytes()
            by_storage[storage_of(x)].append((*(whole if keeps_storages else _bytes_of(x)), at))
        blobs: dict[str, Blob] = {}
        for start, end, members in (run for spans in by_storage.values() for run in _runs(spans)):
            name = f"weights.{len(blobs)}"
            blobs[name] = _blob(tensors[members[0]], start, end)
            for at in members:
                x = tensors[at]
                offset = int(x.storage_offset()) - start // x.itemsize if x.numel() else 0
                layout = tuple(x.shape), x.stride(), offset
                stored[at] = StoredWeight(name, x.dtype, x.device.type, *layout)
        return tuple(stored.get(at) or table[at] for at in range(len(self._entries))), blobs


def _memory_key(x: Tensor) -> Hashable:
    return storage_of(x), x.storage_offset(), x.shape, x.stride(), x.dtype, x.is_conj(), x.is_neg()


def _content(tensor: Tensor) -> Hashable:
    dense = tensor.contiguous().cpu()
    return tensor.dtype, tensor.shape, checksum(_memory(dense.data_ptr(), dense.nbytes))


def _memory(address: int, length: int) -> memoryview:
    return memoryview((ctypes.c_uint8 * length).from_address(address)).cast("B")


def _bytes_of(x: Tensor) -> tuple[int, int]:
    start = int(x.storage_offset()) * x.itemsize
    return (start, start + span_of(x) * x.itemsize) if x.numel() else (0, 0)


def _runs(spans: list[tuple[int, int, int]]) -> list[tuple[int, int, list[int]]]:
    """Joins the ranges of bytes that overlap. Each run keeps its alignment."""
    runs: list[tuple[int, int, list[int]]] = []
    for start, end, member in sorted(spans):
        if runs and start < runs[-1][1]:
            runs[-1] = runs[-1][0], max(runs[-1][1], end), [*runs[-1][2], member]
        else:
            runs.append((start - start % ALIGNMENT, end, [member]))
    return runs


def _blob(tensor: Tensor, start: int, end: int) -> Blob:
    def content() -> bytes | memoryview:
        if start == end:
            return b""
        if tensor.is_cpu:
            return _memory(tensor.untyped_storage().data_ptr() + start, end - start)
        whole = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        copy = whole[start:end].cpu()
        return bytes(_memory(copy.data_ptr(), end - start))

    return Blob(end - start, content)
