"""Loads and stores of a vector's lanes. A lane that is dead or masked off touches no buffer.

Where the CPU has no masked form of an access, such a lane's pointer is swapped for one to a block
of zeros or to a spare slot, which takes no branch.
"""

from collections.abc import Callable

import torch

from ...ir.kernel import Index
from .indices import Indices, fits_32_bits, terms_of
from .writer import ELEMENTS, SIZES, Val, Writer, constant, sequence, type_of

# Up to this stride, loading the gaps as well and shuffling beats loading each lane.
DENSE_STRIDE = 2
_SPARE = "[1024 x i8]"  # Holds the widest access.


def in_memory(dtype: torch.dtype) -> str:
    return "i8" if dtype is torch.bool else ELEMENTS[dtype]


def live_mask(indices: Indices) -> Val | None:
    _, width, live, _ = indices.lanes
    if isinstance(live, Val):
        return indices.w.binary("icmp slt", sequence(range(width), "i32"), live)
    return None if live is None else sequence([int(lane < live) for lane in range(width)], "i1")


def _load_masked(w: Writer, pointer: Val, element: str, mask: Val, changes: bool) -> Val:
    zeros = Val("zeroinitializer", element, mask.lanes)
    name = f"llvm.masked.load.{zeros.mangled}.p0"
    start = w.declare(name, zeros.type, ["ptr", mask.type, zeros.type])
    text = f"{start}(ptr align 1 {pointer.ref}, {mask}, {zeros})"
    if changes:
        return w.here(text, element, mask.lanes)
    return w.pure(text, element, mask.lanes, max(pointer.depth, mask.depth, w.floor))


def _store_masked(w: Writer, pointer: Val, value: Val, mask: Val) -> None:
    name = f"llvm.masked.store.{value.mangled}.p0"
    start = w.declare(name, "void", [value.type, "ptr", mask.type])
    w.line(f"  {start}({value}, ptr align 1 {pointer.ref}, {mask})")


class LaneAccess:
    """The elements of one buffer that the lanes access."""

    def __init__(
        self, indices: Indices, base: Val, dtype: torch.dtype, index: Index, mask: Val | None
    ) -> None:
        self.w: Writer = indices.w
        self.indices, self.base, self.index = indices, base, index
        self.is_bool, self.element = dtype is torch.bool, in_memory(dtype)
        self.step = indices.step(index)
        _, self.width, live, _ = indices.lanes
        self.count = live if isinstance(live, int) else self.width  # The lanes that may be live.
        # One mask is for the whole vector, and the other for each lane.
        self.gate = mask if mask is not None and mask.lanes == 1 else None
        self.mask = None if self.gate is not None else mask
        if isinstance(live, Val) and (tail := live_mask(indices)) is not None:
            self.mask = tail if self.mask is None else self.w.binary("and", self.mask, tail)
        # AVX2 masks nothing narrower than 32 bits, but a tail is whole pairs and its last element.
        is_paired = self.element == "i16" and not self.w.cpu.masks(2) and self.w.cpu.masks(4)
        is_plain = mask is None and self.step == 1
        self._paired_tail = live if isinstance(live, Val) and is_paired and is_plain else None
        self._is_masked_by_lane = mask is not None and mask.lanes > 1

    def load(self, changes: bool = False) -> Val:
        """Loads the lanes. `changes` says that the kernel has written here, so it cannot move."""
        if changes:
            self.base = self.w.pinned(self.base)
        value = self._load(changes)
        return self.w.binary("icmp ne", value, 0) if self.is_bool else value

    def store(self, value: Val, in_place: bool = False) -> None:
        """Stores the lanes. `in_place` says that the kernel has loaded them too."""
        w = self.w
        value = w.convert("zext", value, "i8") if self.is_bool else value
        if self.step == 0 and value.lanes == 1 and not self._is_masked_by_lane:
            w.store(self._gated(self._first(), self._sink), value)
            return
        value = w.splat(value, self.width)
        if self.step != 1:
            self._store_each(value)
        elif self._paired_tail is not None:
            pairs, last = self._pairs_and_last(self._paired_tail)
            _store_masked(w, self._first(), w.regrouped(value, "i32"), pairs)
            w.store(w.offset(self._first(), "i16", last), w.lane(value, last))
        elif (mask := self._lane_mask()) is None:
            # Or LLVM would mask out the lanes that keep their value, at ten times the cost on AMD.
            is_volatile = in_place and self.width > 1
            w.store(
                self._gated(self._first(), self._sink), w.part(value, 0, self.count), is_volatile
            )
        elif not self._is_masked_by_lane:
            self._store_some(value, mask)
        else:
            # Masked stores are slow, and most masks are the same in all lanes.
            whole = w.every(mask)
            w.store(w.select(whole, self._first(), self._sink()), value)
            with w.when(w.binary("xor", whole, w.some(mask)), rarely=True):
                self._store_some(w.pinned(value), w.pinned(mask))

    def combine(self, value: Val, combined: Callable[[Val, Val], Val]) -> None:
        """Replaces each element by `combined(element, value)`, lane after lane."""
        w = self.w
        if self.step == 1:
            self.store(combined(self.load(changes=True), value))
            return
        for lane, pointer in enumerate(self._pointers(self._sink)):
            old = w.load(pointer, self.element)
            old = w.binary("icmp ne", old, 0) if self.is_bool else old
            new = combined(old, w.lane(value, lane))
            w.store(pointer, w.convert("zext", new, "i8") if self.is_bool else new)

    def _load(self, changes: bool) -> Val:
        w, step = self.w, self.step
        if step == 0:
            gate = self.gate
            if self._is_masked_by_lane and (mask := self._lane_mask()) is not None:
                pointer = w.select(w.some(mask), self._first(), self._zeros())
                return w.select(mask, self._read(pointer, 1, changes), 0)
            pointer = (
                self._first() if gate is None else w.select(gate, self._first(), self._zeros())
            )
            return self._read(pointer, 1, changes)
        if not isinstance(step, int) or abs(step) > DENSE_STRIDE:
            return self._gather(changes)
        if self._paired_tail is not None:
            pairs, last = self._pairs_and_last(self._paired_tail)
            most = w.regrouped(_load_masked(w, self._first(), "i32", pairs, changes), "i16")
            odd = self._read(w.offset(self._first(), "i16", last), 1, changes)
            return w.select(
                w.shuffle(pairs, None, [at // 2 for at in range(self.width)]), most, odd
            )
        # The span runs from the lowest lane's element to the highest's.
        mask = self._lane_mask()
        count = self.count if mask is None else self.width
        lowest = min(0, step * (count - 1))
        pointer = w.offset(self._first(), self.element, lowest)
        places = [step * lane - lowest for lane in range(count)]
        if mask is None:
            return self._read_span(self._gated(pointer, self._zeros), places, changes)
        if w.cpu.masks(SIZES[self.element]):
            return self._read_span_masked(pointer, places, mask, changes)
        if not self._is_masked_by_lane:
            return self._gather(changes)
        whole = w.every(mask)
        usual = self._read_span(w.select(whole, pointer, self._zeros()), places, changes)
        return w.unless(w.binary("xor", whole, w.some(mask)), usual, self._gather_here)

    def _pairs_and_last(self, live: Val) -> tuple[Val, Val]:
        w = self.w
        pairs = w.binary("icmp slt", sequence(range(1, self.width, 2), "i32"), live)
        return pairs, w.binary("sub", w.intrinsic("smin", live, constant(self.width, "i32")), 1)

    def _read(self, pointer: Val, lanes: int, changes: bool) -> Val:
        if changes:
            return self.w.load(pointer, self.element, lanes)
        text = f"load {type_of(self.element, lanes)}, {pointer}, align {SIZES[self.element]}"
        return self.w.pure(text, self.element, lanes, max(pointer.depth, self.w.floor))

    def _read_span(self, pointer: Val, places: list[int], changes: bool) -> Val:
        w, span = self.w, max(places) + 1
        if span <= self.width:
            value = w.padded(self._read(pointer, span, changes), self.width)
            if self.step == 1:
                return value
            return w.shuffle(value, None, places + [self.width] * (self.width - len(places)))
        # Two vectors that overlap, so that the second ends at the last element.
        skip = span - self.width
        low = self._read(pointer, self.width, changes)
        high = self._read(w.offset(pointer, self.element, skip), self.width, changes)
        picks = [at if at < self.width else at - skip + self.width for at in places]
        return w.shuffle(low, high, picks + [0] * (self.width - len(places)))

    def _read_span_masked(self, pointer: Val, places: list[int], mask: Val, changes: bool) -> Val:
        w = self.w
        span, mask = 1 << max(places).bit_length(), self._opaque(mask)
        if self.step != 1:
            owners = {place: lane for lane, place in enumerate(places)}
            mask = w.shuffle(mask, None, [owners.get(at, self.width) for at in range(span)])
        value = _load_masked(w, pointer, self.element, mask, changes)
        return value if self.step == 1 else w.shuffle(value, None, places)

    def _gather(self, changes: bool) -> Val:
        values = [self._read(pointer, 1, changes) for pointer in self._pointers(self._zeros)]
        return self.w.joined(values + [constant(0, self.element)] * (self.width - self.count))

    def _gather_here(self) -> Val:
        self.base = self.w.pinned(self.base)
        return self._gather(changes=True)

    def _store_each(self, value: Val) -> None:
        for lane, pointer in enumerate(self._pointers(self._sink)):
            self.w.store(pointer, self.w.lane(value, lane))

    def _store_some(self, value: Val, mask: Val) -> None:
        if self.w.cpu.masks(SIZES[self.element]):
            _store_masked(self.w, self._first(), value, self._opaque(mask))
        else:
            self.base = self.w.pinned(self.base)
            self._store_each(value)

    def _opaque(self, mask: Val) -> Val:
        """Hides a mask's value. LLVM's x86 back end can drop one that it finds constant late."""
        w, var = self.w, self.indices.lanes.var
        if mask.is_constant or var is None or not self.indices.named[var.name].is_constant:
            return mask
        unknown = w.pure(f"load volatile i8, {self._zeros()}", "i8", 1, 0)
        return w.binary("xor", mask, w.binary("icmp ne", unknown, 0))

    def _first(self) -> Val:
        return self.indices.pointer(self.base, self.element, terms_of(self.index))

    def _gated(self, pointer: Val, elsewhere: Callable[[], Val]) -> Val:
        return pointer if self.gate is None else self.w.select(self.gate, pointer, elsewhere())

    def _lane_mask(self) -> Val | None:
        """Joins all that switches lanes off. None if nothing but the gate and the count does."""
        mask = self.mask
        if mask is None:
            return None
        for other in (self.gate, live_mask(self.indices) if self.count < self.width else None):
            mask = mask if other is None else self.w.binary("and", mask, other)
        return mask

    def _pointers(self, elsewhere: Callable[[], Val]) -> list[Val]:
        """Computes a pointer for each lane that may be live."""
        w, indices, mask = self.w, self.indices, self._lane_mask()
        if self.step is not None and mask is None:
            first, step = self._first(), self.step
            offsets = [indices.first(step * lane) for lane in range(self.count)]
            return [self._gated(w.offset(first, self.element, at), elsewhere) for at in offsets]
        terms = terms_of(self.index)
        start = indices.pointer(
            self.base, self.element, [t for t in terms if not indices.varies(t)]
        )
        rest = sum(term for term in terms if indices.varies(term))
        spread = w.splat(indices.each(rest, "i32" if fits_32_bits(rest) else "i64"), self.width)
        if mask is None:
            offsets = [w.lane(spread, lane) for lane in range(self.count)]
            return [self._gated(w.offset(start, self.element, at), elsewhere) for at in offsets]
        pointers = w.select(mask, w.offset(start, self.element, spread), elsewhere())
        return [w.lane(pointers, lane) for lane in range(self.count)]

    def _zeros(self) -> Val:
        self.w.globals["zeros"] = f"@zeros = private constant {_SPARE} zeroinitializer, align 64"
        return Val("@zeros", "ptr")

    def _sink(self) -> Val:
        return self.w.alloca(f"[{self.width} x {self.element}]")
