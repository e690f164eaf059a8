"""Which loop of a kernel runs across vector lanes, how widely, and in what tiles."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from ..._core.index import Expr, evaluate, stride, variables
from ...ir.kernel import ACCESSES, Index, Instr, Kernel, binding_of, mask_of
from ...ir.ops import OPS
from ...ir.rows import dependencies
from .isa import Cpu
from .memory import DENSE_STRIDE
from .switches import switches_of

_FREE = frozenset({"const", "scalar", "bind", "bitcast"})
_HORIZONTAL = 12  # The cost of folding a vector's lanes into one.
_CACHED_BYTES = 1 << 19  # Less than this is quick to walk in any order.
_MOST_TRANSPOSED = 8
SMALL = 4096  # A kernel of this many points is over before more code could pay for itself.


class Transposition(NamedTuple):
    """The loads that are contiguous, either way, along another loop than the vector's."""

    across: Expr
    loads: tuple[int, ...]


def cost_of(instr: Instr) -> int:
    return OPS[instr.op].cost if instr.op in OPS else int(instr.op not in _FREE)


def fitted(width: int, extent: Index) -> int:
    """Narrows a width to what the loop needs."""
    return min(width, 1 << (extent - 1).bit_length()) if isinstance(extent, int) else width


def is_serial(body: Sequence[Instr], positions: Iterable[int]) -> bool:
    """Whether each point of a sweep must be complete before the next begins."""
    instrs = [body[at] for at in positions]
    targets = [instr.attr.buffer for instr in instrs if instr.op == "scatter"]
    scans = [instr for instr in instrs if instr.op == "scan"]
    return len(set(targets)) < len(targets) or not all(_regroups(body, scan) for scan in scans)


def _regroups(body: Sequence[Instr], scan: Instr) -> bool:
    """Whether its steps may be taken in groups: it is exact, or adds with 29 bits to spare."""
    if not scan.dtype.is_floating_point:
        return True
    operand = body[scan.args[0]]
    is_widened = operand.op == "cast" and body[operand.args[0]].dtype is torch.float32
    return scan.attr == "add" and scan.dtype is torch.float64 and is_widened


class Strategy:
    """How a kernel is laid out. Hints steer its choices, each of which is right for all sizes."""

    def __init__(self, kernel: Kernel, hints: Mapping[str, int], cpu: Cpu) -> None:
        self.kernel, self.cpu = kernel, cpu
        self.loops = dependencies(kernel)
        self._switches = switches_of(kernel)
        self._scans = any(instr.op == "scan" for instr in kernel.body)
        self.extents = {loop: max(1, evaluate(loop.extent, hints)) for loop in kernel.loops}
        self._points = math.prod(self.extents.values())
        self._rows = math.prod(self.extents[loop] for loop in kernel.outer)
        is_static = all(isinstance(loop.extent, int) for loop in kernel.loops)
        self._is_small = is_static and self._points <= SMALL
        stored = [instr.attr.index for instr in kernel.body if instr.op == "store"]
        dense = [v for v in kernel.outer[:-1] if any(stride(index, v) == 1 for index in stored)]
        candidates = [*kernel.inner[-1:], *kernel.outer[-1:], *dense]
        if kernel.outer[1:] and self.extents[kernel.outer[-1]] < cpu.lanes:
            candidates.append(kernel.outer[-2])
        totals = {candidate: self._total(candidate) for candidate in candidates}
        # The last inner loop (row mode), an outer one (column mode), or None if there is no loop.
        self.vector = min(totals, key=totals.__getitem__, default=None)
        # Of one vector of points, in simple instructions.
        self.cost = max(1, round(min(totals.values(), default=0) * cpu.lanes / self._points))
        self.transposition = None if self.vector is None else self._transposition(self.vector)

    def width(self, positions: Sequence[int]) -> int:
        """Picks the lanes of a step.

        More hide latency, until registers and compile time run short.
        """
        vector, lanes = self.vector, self.cpu.lanes
        assert vector is not None
        varying = [at for at in positions if vector in self.loops[at]]
        instrs = [self.kernel.body[at] for at in varying]
        if vector in self.kernel.inner and is_serial(self.kernel.body, positions):
            return 1
        turned = self.transposition.loads if self.transposition else ()
        # The widest step that masks leave whole, and whether that spares all of them.
        cuts = [switch.at for at, switch in self._switches.items() if switch.var == vector]
        whole = math.gcd(4 * lanes, *cuts)
        whole, by_lane = (whole, not cuts) if whole >= lanes else (4 * lanes, True)
        size = sum(1 if at in turned else self._size(at, vector, by_lane) for at in varying)
        carried = sum(self.kernel.body[at].op in ("reduce", "scan") for at in positions)
        vectors = 1 if size > 120 else 2 if size > 48 or (size < 8 and not carried) else 4
        if self._is_small or (self._scans and vector in self.kernel.inner):
            vectors = 1
        elif any(instr.dtype.itemsize == 8 for instr in instrs):
            vectors = max(1, vectors // 2)
        if not carried and sum(instr.op in ACCESSES for instr in instrs) >= 4:
            # With many streams from memory, longer steps measured up to 20% slower.
            vectors = min(vectors, 32 // lanes)
        while vectors > 1 and (
            2 * vectors * carried > self.cpu.registers
            or vectors * lanes > min(whole, self.extents[vector])
        ):
            vectors //= 2
        return fitted(vectors * lanes, vector.extent)

    def tiles_columns(self) -> bool:
        """Whether walking down one vector of columns at a time would jump through memory."""
        kernel, vector = self.kernel, self.vector
        if vector is None or vector in kernel.inner or not kernel.inner:
            return False
        down = [
            instr
            for instr, loops in zip(kernel.body, self.loops)
            if instr.op in ACCESSES and vector in loops and not loops.isdisjoint(kernel.inner)
        ]
        height = self._points // self._rows
        swept = sum(instr.dtype.itemsize for instr in down) * height * self.extents[vector]
        is_wide = self.extents[vector] > 4 * self.cpu.lanes
        return is_wide and self.extents[kernel.inner[0]] >= 32 and swept > _CACHED_BYTES

    def repeats_columns(self) -> Expr | None:
        """Finds a loop around the vector's that a map kernel's costly values do not change with."""
        others = [loop for loop in self.kernel.outer if loop != self.vector]
        if self.kernel.inner or not others or self.extents[others[-1]] < 4:
            return None
        same = [
            instr
            for instr, loops in zip(self.kernel.body, self.loops)
            if self.vector in loops and others[-1] not in loops and instr.op not in ACCESSES
        ]
        return others[-1] if sum(map(cost_of, same)) >= 12 else None

    def prefetches_rows(self) -> bool:
        """Whether rows come from far memory, and the next one would stay in the cache."""
        is_short = 32 * self._points // self._rows < _CACHED_BYTES
        return self.vector in self.kernel.inner and is_short and self._points > _CACHED_BYTES

    def prefetches_tiles(self) -> bool:
        """Whether tiles come from far memory. The hardware cannot follow their short rows."""
        return 4 * self._points > _CACHED_BYTES

    def step(self, index: Index, vector: Expr) -> Index | None:
        binds = [at for v in variables(index) if (at := binding_of(v)) is not None]
        return None if any(vector in self.loops[at] for at in binds) else stride(index, vector)

    def _total(self, vector: Expr) -> float:
        """Counts the instructions that the whole kernel runs if `vector` is the vector's var."""
        kernel, extent = self.kernel, self.extents[vector]
        along_rows = vector in kernel.inner
        one_by_one = along_rows and is_serial(kernel.body, range(len(kernel.body)))
        lanes = 1 if one_by_one else min(self.cpu.lanes, extent)
        vectors_per_point = math.ceil(extent / lanes) / extent
        turned = transposition.loads if (transposition := self._transposition(vector)) else ()
        total = 0.0
        for at, (instr, loops) in enumerate(zip(kernel.body, self.loops)):
            cost = cost_of(instr)
            if instr.op in ACCESSES and vector in loops:
                cost = 6 if at in turned else self._access(instr, vector, lanes)
            elif instr.op == "scan" and along_rows:
                cost *= 2 * lanes.bit_length() - 1
            if instr.op == "reduce":
                total += self._points * vectors_per_point + along_rows * self._rows * _HORIZONTAL
            elif not loops.isdisjoint(kernel.inner):
                total += cost * self._points * vectors_per_point
            else:
                total += cost * self._rows * (1 if along_rows else vectors_per_point)
        return total

    def _access(self, instr: Instr, vector: Expr, lanes: int) -> int:
        step = self.step(instr.attr.index, vector)
        if step == 1 or (instr.op == "load" and step == 0):
            return 2
        if instr.op == "load" and isinstance(step, int) and abs(step) <= DENSE_STRIDE:
            return 5
        # A scan down many rows at once would keep as many lines in the cache for each buffer.
        return (6 if self._scans and vector in self.kernel.outer else 3) * lanes

    def _size(self, at: int, vector: Expr, masks_lanes: bool) -> int:
        """Estimates an instruction's machine instructions for each vector."""
        instr = self.kernel.body[at]
        if instr.op not in ACCESSES:
            return 8 * cost_of(instr) if cost_of(instr) > 8 else min(1, cost_of(instr))
        cost = self._access(instr, vector, self.cpu.lanes)
        mask = mask_of(instr)
        is_masked = masks_lanes and mask is not None and vector in self.loops[mask]
        if cost > 5 or (is_masked and not self.cpu.masks(instr.dtype.itemsize)):
            return 128
        return cost - 1

    def _transposition(self, vector: Expr) -> Transposition | None:
        kernel = self.kernel
        if kernel.inner or self.extents[vector] < 8:
            return None
        written = {instr.attr.buffer for instr in kernel.body if instr.op == "store"}
        found: dict[Expr, list[int]] = {}
        for at, instr in enumerate(kernel.body):
            if instr.op != "load" or instr.args or instr.attr.buffer in written:
                continue
            index, group = instr.attr.index, 16 // instr.dtype.itemsize
            if self.extents[vector] < group or self._access(instr, vector, 8) <= 5:
                continue
            if stride(index, vector) is not None and variables(index) <= set(kernel.outer):
                for across in _contiguous(index, kernel.outer):
                    if self.extents[across] >= group:
                        found.setdefault(across, []).append(at)
        if not found:
            return None
        across = max(found, key=lambda var: len(found[var]))
        return Transposition(across, tuple(found[across][:_MOST_TRANSPOSED]))


def _contiguous(index: Index, loops: Sequence[Expr]) -> list[Expr]:
    return [loop for loop in loops if stride(index, loop) in (1, -1)]
