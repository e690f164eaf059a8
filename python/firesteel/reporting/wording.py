"""Numbers and module paths in the short form that both the text and the page use."""

import itertools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from .findings import BlockFinding, Collective, Line, ModuleCost, Moment, Saved, Sharding

WHOLE = "(all)"
_FRAME = re.compile(r'File "([^"]*)", line (\d+), in [^)]*')
_INDEX = re.compile(r"(?<![^.])[0-9]{1,9}(?![^.])")


def _scaled(number: float, units: tuple[str, ...], base: int) -> str:
    for unit in units:
        if number < 999.5 or unit == units[-1]:
            break
        number /= base
    return f"{number:.3g} {unit}".strip() if number < 999.5 else f"{number:.0f} {unit}"


def count(number: float) -> str:
    return _scaled(number, ("", "k", "M", "G", "T", "P"), 1000)


def size(number: float) -> str:
    return _scaled(number, ("B", "KiB", "MiB", "GiB", "TiB"), 1024)


def duration(seconds: float) -> str:
    return _scaled(seconds * 1e6, ("µs", "ms", "s"), 1000)


def direction(is_backward: bool) -> str:
    return "backward" if is_backward else "forward"


def line(where: Line) -> str:
    return f"{os.path.basename(where.file)}:{where.number}"


def ops(names: Iterable[str]) -> str:
    short = Counter(name.removeprefix("aten.").removesuffix(".default") for name in names)
    return ", ".join(name if n == 1 else f"{name} x{n}" for name, n in short.items())


def paths(modules: Iterable[str]) -> str:
    """Write `layers.{0-5,7}.mlp` for the modules that differ only in their first index."""
    families: dict[tuple[str, str], set[int]] = defaultdict(set)
    for path in modules:
        if index := _INDEX.search(path):
            families[path[: index.start()], path[index.end() :]].add(int(index[0]))
        else:
            families.setdefault((path or "(top level)", ""), set())
    return ", ".join(f"{head}{_ranges(found)}{tail}" for (head, tail), found in families.items())


def _ranges(numbers: set[int]) -> str:
    runs = itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    ends = [[number for _, number in run] for _, run in runs]
    text = ",".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in ends)
    return f"{{{text}}}" if len(numbers) > 1 else text


def difference(block: BlockFinding) -> str:
    if block.like is None:
        return ""
    text = _FRAME.sub(lambda frame: line(Line(frame[1], int(frame[2]), "")), block.difference or "")
    return f"Of blocks {block.like} and {block.number}, {text}"


class ModuleFamily(NamedTuple):
    """The modules whose paths differ only in their indices."""

    path: str
    members: list[str]
    cost: ModuleCost

    @property
    def depth(self) -> int:
        return self.path.count(".") + bool(self.path)


def families(modules: Mapping[str, ModuleCost]) -> list[ModuleFamily]:
    """Group modules in the order of a tree. An index repeats only in a list of like modules."""
    children: dict[str, list[str]] = defaultdict(list)
    for path in filter(None, modules):
        children[path.rpartition(".")[0]].append(path)
    found = []
    waiting = [("", [""])]
    while waiting:
        label, members = waiting.pop()
        found.append(ModuleFamily(label, members, total := ModuleCost()))
        groups: dict[str, list[str]] = defaultdict(list)
        for member in members:
            total.add(modules[member])
            shapes = {
                child: tuple(below.rpartition(".")[2] for below in children[child])
                for child in children[member]
            }
            has_likes = Counter(shapes.values())
            for child, shape in shapes.items():
                name = child.rpartition(".")[2]
                repeats = name.isdecimal() and has_likes[shape] > (1 if shape else 8)
                groups["*" if repeats else name].append(child)
        waiting += [(f"{label}.{n}" if label else n, g) for n, g in reversed(groups.items())]
    return found


def collectives(calls: Iterable[Collective]) -> dict[tuple[str, int, bool, str], list[str]]:
    """Group the module of each call by op, size, direction and whether it was asked for."""
    grouped = defaultdict(list)
    for call in calls:
        asked = "yes" if call.is_asked_for else "no"
        grouped[call.op, call.bytes, call.is_backward, asked].append(call.module)
    return grouped


class MemoryRow(NamedTuple):
    modules: str
    amount: int  # Bytes or FLOPs.
    ops: str  # Those of one of the modules.


def by_module(items: Iterable[tuple[str, str, int]]) -> list[MemoryRow]:
    """Sum (module, op, amount), largest first. Like layers with the same ops share a row."""
    own: dict[str, list[tuple[str, int]]] = defaultdict(list)
    for module, op, amount in items:
        own[module].append((op, amount))
    alike: dict[tuple[str, str], list[str]] = defaultdict(list)
    for module, found in own.items():
        alike[_INDEX.sub("*", module), ops(op for op, _ in found)].append(module)
    rows = [
        MemoryRow(paths(members), sum(n for module in members for _, n in own[module]), listed)
        for (_, listed), members in alike.items()
    ]
    return sorted(rows, key=lambda row: -row.amount)


def saved(tensors: Iterable[Saved]) -> list[MemoryRow]:
    return by_module(
        (x.module, f"{ops([x.op])} {x.dtype}{list(x.shape)}", x.bytes) for x in tensors
    )


def shards(sharding: Sharding) -> list[str]:
    return [
        f"rank {rank}: {list(shape)} at {list(offset)}"
        for rank, (shape, offset) in sharding.shards.items()
    ]


def peaks(memory: Sequence[Moment], most: int) -> list[Moment]:
    """Pick the highest moment of each of at most `most` stretches."""
    stretches = itertools.groupby(enumerate(memory), lambda pair: pair[0] * most // len(memory))
    return [
        max((moment for _, moment in stretch), key=lambda m: m.bytes) for _, stretch in stretches
    ]
