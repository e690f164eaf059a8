"""Reading and writing through views, on storages whose contents never change."""

import math

import torch

from .._compat.tensors.dispatch import pristine_state
from .layout import LazyLayout, layout_of
from .nodes import Cast, Update, Window, primitive
from .run import run
from .state import lock
from .trace import Cell, Failed, Pending, Tape


class Alias:
    """Where a lazy tensor lies in its storage."""

    __slots__ = ("basis", "cell", "is_reinterpreted", "layout", "row")

    def __init__(
        self, cell: Cell, layout: LazyLayout, basis: Pending | None = None, row: int = 0
    ) -> None:
        self.cell, self.layout = cell, layout
        # `row` is its value for as long as the storage's is `basis`.
        self.basis, self.row = basis, row
        # Such a view has no place in a trace, so ops on it run eagerly.
        self.is_reinterpreted = (
            layout.dtype is not cell.layout.dtype or layout.is_conj or layout.is_neg
        )


def whole_of(cell: Cell, trace: Tape) -> Pending:
    contents = cell.contents
    if type(contents) is Pending and contents.trace is trace:
        return contents
    data = contents if type(contents) is torch.Tensor else data_of(cell)
    return trace.enter(data, cell.layout) if cell.home is None else _snapshot(cell, trace)


def _snapshot(cell: Cell, trace: Tape) -> Pending:
    """Enter a copy of lent memory, which may change before the trace runs."""
    is_lent = cell.is_lent()
    if cell.snapshot is not None and cell.snapshot.trace is trace and not is_lent:
        return cell.snapshot
    trace.held_bytes += cell.contents.nbytes
    entered = trace.enter(frozen_data_of(cell), cell.layout)
    cell.snapshot = None if is_lent else entered
    return entered


def read(alias: Alias, trace: Tape) -> int:
    cell = alias.cell
    whole = cell.contents
    if type(whole) is not Pending or whole.trace is not trace:
        whole = whole_of(cell, trace)
    if alias.layout is cell.layout:
        return whole.row
    if alias.basis is not whole:
        alias.basis, alias.row = (
            whole,
            trace.push(primitive(Window, alias.layout), (whole.row,)),
        )
    return alias.row


def write(alias: Alias, trace: Tape, row: int, layout: LazyLayout, is_view: bool = False) -> None:
    """Record a write of `row`, whose `layout` broadcasts and converts to the target's."""
    cell, target = alias.cell, alias.layout
    if target is cell.layout:
        if is_view or layout is not target:
            row = trace.push(primitive(Cast, target), (row,))
        trace.assign(cell, row)
    elif target.end:
        if (layout.shape, layout.dtype, layout.device) != (
            target.shape,
            target.dtype,
            target.device,
        ):
            row = trace.push(primitive(Cast, _contiguous(target)), (row,))
        trace.assign(cell, trace.push(primitive(Update, target), (whole_of(cell, trace).row, row)))


def _contiguous(layout: LazyLayout) -> LazyLayout:
    strides = [math.prod(layout.shape[dim + 1 :]) for dim in range(len(layout.shape))]
    return layout.restrided(layout.shape, strides, 0)


def data_of(cell: Cell) -> torch.Tensor:
    """Get a storage's contents, computed if need be. Only its home may be written to."""
    with lock:
        if type(cell.contents) is Pending:
            run(cell.contents.trace)
        if type(cell.contents) is Failed:
            raise RuntimeError(f"This lazy tensor has no value: {cell.contents.message}")
        return cell.contents


def frozen_data_of(cell: Cell) -> torch.Tensor:
    """Get a storage's contents as a tensor that will never change."""
    data = data_of(cell)
    return data if cell.home is None else cell.layout.over(data.untyped_storage().clone())


def real(alias: Alias) -> torch.Tensor:
    """Make a plain tensor on the storage's contents."""
    return alias.layout.over(data_of(alias.cell).untyped_storage())


def owning(tensor: torch.Tensor) -> Alias:
    """Take over the storage of a plain tensor that nobody else holds."""
    layout, storage = layout_of(tensor), tensor.untyped_storage()
    fills_storage = layout.is_dense and layout.end * tensor.itemsize == storage.nbytes()
    if fills_storage and not (layout.is_conj or layout.is_neg):
        return Alias(Cell(layout, layout.over(storage)), layout)
    flat = layout.restrided((storage.nbytes() // tensor.itemsize,), (1,), 0)
    return Alias(Cell(flat, flat.over(storage)), layout)


def copied(tensor: torch.Tensor, keep_gaps: bool) -> Alias:
    """Copy a plain tensor, with its strides unless they leave gaps that need not be kept."""
    layout = layout_of(tensor)
    if layout.is_conj or layout.is_neg or not layout.end:
        with pristine_state():
            return owning(tensor.clone())
    span = layout.end - layout.offset
    if not layout.overlaps and (span == tensor.numel() or not keep_gaps):
        copy = tensor.detach().clone()
        layout = layout_of(copy)
        return Alias(Cell(layout, copy), layout)
    memory = layout.restrided((span,), (1,), layout.offset).over(tensor.untyped_storage()).clone()
    return owning(memory.as_strided(layout.shape, layout.strides))
