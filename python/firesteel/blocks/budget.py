"""Chooses how much each use of a block keeps for backward, so that a whole call fits a budget."""

import dataclasses
import itertools
import logging
import math
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch.fx import GraphModule

from .._compat.dynamo.breaks import ends_at_a_break
from .._compat.dynamo.shape_guards import symbolic_scalars
from .._compat.tensors.examples import example_size
from ..aot import Backlog, CompiledBlock, StartedBlock
from ..aot.keeping.ways import BlockOptions, Kept, Ways
from ..context.options import Options
from ..context.session import Session
from ..errors import CompileError
from ..runtime.linked import Given, Made, Use
from .compiler import BlockTable, OwnTable, compile_blocks
from .partition import Block, Partition

log = logging.getLogger(__name__)

Count = int | torch.SymInt

# With dynamic sizes, a call may keep this many times more before it has to be compiled again.
_ROOM_TO_GROW = 1.5


def block_options(options: Options, price: float | None = None) -> Options:
    """Give the options under which blocks are compiled."""
    if options.memory_budget is None:
        return options
    return BlockOptions(
        **dataclasses.asdict(dataclasses.replace(options, memory_budget=None)), price=price
    )


def within_budget(
    gm: GraphModule,
    example_inputs: Sequence[object],
    partition: Partition,
    blocks: list[CompiledBlock],
    table: BlockTable,
    options: Options,
    session: Session,
) -> tuple[Partition, list[CompiledBlock]]:
    """Give each use the block that it should run. `table` has compiled `blocks`, with no price."""
    budget = options.memory_budget
    if budget is None or not any(block.ways for block in blocks):
        return partition, blocks
    if isinstance(budget, int) and ends_at_a_break(gm):
        log.warning("A graph break splits this call, and each graph gets the whole memory_budget.")
    ledger = _Ledger(partition, blocks, example_inputs)
    usual = ledger.total([0] * len(ledger.menus))
    limit = budget if isinstance(budget, int) else math.floor(budget * example_size(usual))
    may_grow = isinstance(budget, int) and isinstance(usual, torch.SymInt)
    tables = _TablesByPrice(table, options, session)
    while True:
        chosen = _choose(ledger, limit, may_grow)
        priced, compiled = partition, blocks
        if any(chosen):
            priced = _with_prices(partition, ledger.prices(chosen))
            compiled = compile_blocks(priced.blocks, tables)
            ledger.correct(chosen, [compiled[use.block] for use in priced.call.uses])
        total = ledger.total(chosen)
        if example_size(total) <= limit:
            break
    if isinstance(budget, int):
        bool(total <= limit)  # With dynamic sizes, this is a guard.
    log.debug("keeping %d bytes for backward, of %d", example_size(total), example_size(usual))
    return priced, compiled


class _Item(NamedTuple):
    """One way for one use."""

    price: float | None
    cost: float
    own: Count
    shared: dict[Hashable, Count]  # By operand.

    @property
    def size(self) -> int:
        return sum(map(example_size, (self.own, *self.shared.values())))


class _Ledger:
    """Adds up what the uses keep. A tensor that several keep counts once."""

    def __init__(
        self, partition: Partition, blocks: Sequence[CompiledBlock], inputs: Sequence[object]
    ) -> None:
        # The caller holds its own tensors in any case. An earlier graph's results do count.
        self._computed = {
            Given(at) for at, x in enumerate(inputs) if isinstance(x, torch.Tensor) and x.grad_fn
        }
        self._uses = partition.call.uses
        sizes = [symbolic_scalars(block.examples()) for block in partition.blocks]
        self._sizes = [sizes[use.block] for use in self._uses]
        self._made: dict[Hashable, Count] = {}
        self.menus: list[list[_Item]] = []
        for at, use in enumerate(self._uses):
            ways = blocks[use.block].ways
            for position, count in ways.output_bytes.items() if ways else ():
                self._made[use.outputs[position]] = count.at(self._sizes[at])
            menu = [self._item(at, *way) for way in ways.choices] if ways else []
            self.menus.append(menu or [self._usual(at, ways)])

    def prices(self, chosen: Sequence[int]) -> list[float | None]:
        return [menu[at].price for menu, at in zip(self.menus, chosen)]

    def total(self, chosen: Sequence[int]) -> Count:
        items = [menu[at] for menu, at in zip(self.menus, chosen)]
        shared = {operand: size for item in items for operand, size in item.shared.items()}
        return sum(item.own for item in items) + sum(shared.values())

    def correct(self, chosen: Sequence[int], blocks: Sequence[CompiledBlock]) -> None:
        """Put what these blocks turned out to keep in the place of the estimates."""
        for use, (menu, at, block) in enumerate(zip(self.menus, chosen, blocks)):
            if block.ways is not None:
                menu[at] = self._item(use, menu[at].price, menu[at].cost, block.ways.kept)

    def _usual(self, at: int, ways: Ways | None) -> _Item:
        return _Item(None, 0, 0, {}) if ways is None else self._item(at, None, 0, ways.kept)

    def _item(self, at: int, price: float | None, cost: float, kept: Kept) -> _Item:
        use, sizes = self._uses[at], self._sizes[at]
        shared: dict[Hashable, Count] = {
            use.outputs[position]: self._made[use.outputs[position]] for position in kept.outputs
        }
        for position, count in kept.inputs:
            operand = use.inputs[position]
            if isinstance(operand, Made) or operand in self._computed:
                shared[operand] = self._made.get(operand, count.at(sizes))
        return _Item(price, cost, kept.own.at(sizes), shared)


class _Tally:
    """The bytes that are kept, as uses change their ways one by one."""

    def __init__(self, menus: Sequence[Sequence[_Item]]) -> None:
        self.chosen = [0] * len(menus)
        self.size = 0
        self._menus = menus
        self._keepers: Counter[Hashable] = Counter()
        for menu in menus:
            self._count(menu[0], 1)

    def switch(self, use: int, to: int) -> int:
        self._count(self._menus[use][self.chosen[use]], -1)
        self._count(self._menus[use][to], 1)
        self.chosen[use] = to
        return self.size

    def _count(self, item: _Item, sign: int) -> None:
        self.size += sign * example_size(item.own)
        for operand, size in item.shared.items():
            before = bool(self._keepers[operand])
            self._keepers[operand] += sign
            self.size += (bool(self._keepers[operand]) - before) * example_size(size)


def _choose(ledger: _Ledger, limit: int, may_grow: bool) -> list[int]:
    """Take the steps that free memory most cheaply, those of earlier uses first, until it fits."""
    menus = ledger.menus
    steps = sorted(
        (slope, use, order, to)
        for use, menu in enumerate(menus)
        for order, (slope, to) in enumerate(_lower_hull(menu))
    )
    tally = _Tally(menus)
    sizes = [tally.size, *(tally.switch(use, to) for _, use, _, to in steps)]
    if (least := min(sizes)) > limit:
        share = math.ceil(1000 * least / sizes[0]) / 1000
        raise CompileError(
            f"firesteel cannot meet a memory_budget of {limit:,} bytes. The least that this call "
            f"can keep for backward is {least:,} bytes, or {share} of the {sizes[0]:,} that it "
            "keeps without a budget."
        )
    if may_grow and sizes[0] > limit:
        limit = max(int(limit / _ROOM_TO_GROW), least)
    taken = next(count for count, size in enumerate(sizes) if size <= limit)
    tally = _Tally(menus)
    for _, use, _, to in steps[:taken]:
        tally.switch(use, to)
    if taken:
        # The last step may free more than is needed.
        menu = menus[use := steps[taken - 1][1]]
        by_cost = sorted(range(len(menu)), key=lambda at: menu[at].cost)
        next(at for at in by_cost if tally.switch(use, at) <= limit)
    return tally.chosen


def _lower_hull(menu: Sequence[_Item]) -> list[tuple[float, int]]:
    """List the ways from the usual one to the smallest, each with what a freed byte costs."""
    sizes = [item.size for item in menu]
    hull: list[tuple[float, int]] = []
    at = 0
    while smaller := [to for to, size in enumerate(sizes) if size < sizes[at]]:
        slope, at = min(
            ((menu[to].cost - menu[at].cost) / (sizes[at] - sizes[to]), to) for to in smaller
        )
        hull.append((slope, at))
    slopes = itertools.accumulate((slope for slope, _ in hull), max)
    return [(slope, at) for slope, (_, at) in zip(slopes, hull)]


def _with_prices(partition: Partition, prices: Sequence[float | None]) -> Partition:
    """Give each block once for each of its prices, with that as the first line of its text."""
    numbers: dict[tuple[int, float | None], int] = {}
    uses: list[Use] = [
        use._replace(block=numbers.setdefault((use.block, price), len(numbers)))
        for use, price in zip(partition.call.uses, prices)
    ]
    blocks = tuple(
        dataclasses.replace(partition.blocks[at], text=f"{price!r}\n{partition.blocks[at].text}")
        for at, price in numbers
    )
    return partition._replace(blocks=blocks, call=partition.call._replace(uses=tuple(uses)))


class _TablesByPrice:
    def __init__(self, usual: BlockTable, options: Options, session: Session) -> None:
        self._tables = {"None": usual}
        self._options, self._session = options, session

    def find(self, text: str, examples: Sequence[object]) -> CompiledBlock | None:
        price, _, text = text.partition("\n")
        return self._table(price).find(text, examples)

    def start(
        self, text: str, block: Block, examples: Sequence[object], backlog: Backlog
    ) -> StartedBlock:
        price, _, text = text.partition("\n")
        return self._table(price).start(text, block, examples, backlog)

    def _table(self, price: str) -> BlockTable:
        if price not in self._tables:
            self._tables[price] = OwnTable(
                block_options(self._options, float(price)), self._session
            )
        return self._tables[price]
