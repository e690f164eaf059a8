"""LLVM IR as text. Pure instructions are written once, in the outermost scope that can hold them.

That does the work of LLVM's hoisting and value numbering at a fraction of their cost.
"""

import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from ...ir.dtypes import Number
from .isa import Cpu

# The narrow floats are only ever moved, so they travel as their bits.
ELEMENTS = {
    torch.bool: "i1",
    torch.uint8: "i8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "i16",
    torch.bfloat16: "i16",
    torch.float32: "float",
    torch.float64: "double",
}
SIZES = {"i1": 1, "i8": 1, "i16": 2, "i32": 4, "i64": 8, "float": 4, "double": 8, "ptr": 8}
_MANGLED = {"float": "f32", "double": "f64", "ptr": "p0"}
_RARELY = ', !prof !{!"branch_weights", i32 1, i32 200}'


class Val(NamedTuple):
    ref: str
    element: str
    lanes: int = 1
    depth: int = 0  # Of the scope that defines it.

    @property
    def type(self) -> str:
        return type_of(self.element, self.lanes)

    @property
    def is_constant(self) -> bool:
        return self.ref[0] not in "%@"

    @property
    def mangled(self) -> str:
        """Its type, as the names of intrinsics spell it."""
        element = _MANGLED.get(self.element, self.element)
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    def __str__(self) -> str:
        return f"{type_of(self.element, self.lanes)} {self.ref}"


def type_of(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def constant(number: Number, element: str = "i64", lanes: int = 1) -> Val:
    if element in ("float", "double"):
        text = "0x" + struct.pack(">d", number).hex()
    else:
        text = str(int(number) & 1 if element == "i1" else int(number))
    return Val(text if lanes == 1 else f"splat ({element} {text})", element, lanes)


def sequence(numbers: Iterable[int], element: str) -> Val:
    items = [f"{element} {number}" for number in numbers]
    return Val(f"<{', '.join(items)}>", element, len(items))


class _Scope:
    __slots__ = ("floor", "known", "lines")

    def __init__(self, floor: int) -> None:
        self.lines: list[str] = []
        self.known: dict[str, Val] = {}
        self.floor = floor  # Loads rise no higher than this depth.


class Writer:
    def __init__(self, cpu: Cpu) -> None:
        self.cpu = cpu
        self.globals: dict[str, str] = {}
        self._allocas: list[str] = []
        self._scopes = [_Scope(0)]
        self._count = 0

    @property
    def depth(self) -> int:
        return len(self._scopes) - 1

    @property
    def floor(self) -> int:
        return self._scopes[-1].floor

    def text(self) -> str:
        return "\n".join(self._allocas + self._scopes[0].lines)

    def fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}.{self._count}"

    def line(self, text: str) -> None:
        self._scopes[-1].lines.append(text)

    def pure(self, text: str, element: str, lanes: int, depth: int) -> Val:
        """Writes an instruction that may run earlier; `depth` is the deepest of its operands'."""
        scope = self._scopes[depth]
        value = scope.known.get(text)
        if value is None:
            self._count += 1
            value = scope.known[text] = Val(f"%t{self._count}", element, lanes, depth)
            scope.lines.append(f"  {value.ref} = {text}")
        return value

    def here(self, text: str, element: str, lanes: int = 1) -> Val:
        """Writes an instruction that stays where it is written."""
        self._count += 1
        self.line(f"  %t{self._count} = {text}")
        return Val(f"%t{self._count}", element, lanes, self.depth)

    def pinned(self, value: Val) -> Val:
        """Returns the same value, but what uses it stays inside the present scope."""
        return value._replace(depth=self.depth)

    # Instructions. A scalar beside a vector is broadcast.

    def splat(self, value: Val, lanes: int) -> Val:
        if value.lanes == lanes:
            return value
        if value.is_constant:
            return Val(f"splat ({value})", value.element, lanes, value.depth)
        kind = type_of(value.element, lanes)
        shape = (value.element, lanes, value.depth)
        first = self.pure(f"insertelement {kind} poison, {value}, i32 0", *shape)
        picks = f"<{lanes} x i32> zeroinitializer"
        return self.pure(f"shufflevector {first}, {kind} poison, {picks}", *shape)

    def binary(self, op: str, a: Val, b: Val | Number) -> Val:
        if not isinstance(b, Val):
            b = constant(b, a.element, a.lanes)
        elif a.lanes != b.lanes:
            lanes = max(a.lanes, b.lanes)
            a, b = self.splat(a, lanes), self.splat(b, lanes)
        element = "i1" if op[1:4] == "cmp" else a.element
        return self.pure(f"{op} {a}, {b.ref}", element, a.lanes, max(a.depth, b.depth))

    def unary(self, op: str, x: Val) -> Val:
        return self.pure(f"{op} {x}", x.element, x.lanes, x.depth)

    def convert(self, op: str, x: Val, element: str) -> Val:
        if x.element == element:
            return x
        return self.pure(f"{op} {x} to {type_of(element, x.lanes)}", element, x.lanes, x.depth)

    def select(self, mask: Val, a: Val, b: Val | Number) -> Val:
        if not isinstance(b, Val):
            b = constant(b, a.element)
        lanes = max(mask.lanes, a.lanes, b.lanes)
        # On a scalar condition LLVM would branch, or move the choice through memory.
        mask, a, b = self.splat(mask, lanes), self.splat(a, lanes), self.splat(b, lanes)
        depth = max(mask.depth, a.depth, b.depth)
        return self.pure(f"select {mask}, {a}, {b}", a.element, lanes, depth)

    def declare(self, name: str, result: str, parameters: Iterable[str]) -> str:
        """Returns the start of a call."""
        if name not in self.globals:
            self.globals[name] = f"declare {result} @{name}({', '.join(parameters)}) nounwind"
        return f"call {result} @{name}"

    def call(self, name: str, *args: Val) -> Val:
        """Calls a pure function whose result has the type of its first argument."""
        first = args[0]
        start = self.declare(name, first.type, [arg.type for arg in args])
        depth = max([arg.depth for arg in args])
        return self.pure(f"{start}({', '.join(map(str, args))})", first.element, first.lanes, depth)

    def intrinsic(self, name: str, *args: Val) -> Val:
        lanes = max([arg.lanes for arg in args])
        spread = [self.splat(arg, lanes) for arg in args]
        return self.call(f"llvm.{name}.{spread[0].mangled}", *spread)

    def shuffle(self, a: Val, b: Val | None, picks: Iterable[int]) -> Val:
        chosen = sequence(picks, "i32")
        if b is None:
            b = Val("zeroinitializer", a.element, a.lanes)
        text = f"shufflevector {a}, {b}, {chosen}"
        return self.pure(text, a.element, chosen.lanes, max(a.depth, b.depth))

    def lane(self, x: Val, lane: int | Val) -> Val:
        if x.lanes == 1:
            return x
        at = lane if isinstance(lane, Val) else constant(lane, "i32")
        return self.pure(f"extractelement {x}, {at}", x.element, 1, max(x.depth, at.depth))

    def regrouped(self, x: Val, element: str) -> Val:
        """Returns the same bits, in lanes of another size."""
        lanes = x.lanes * SIZES[x.element] // SIZES[element]
        return self.pure(f"bitcast {x} to {type_of(element, lanes)}", element, lanes, x.depth)

    def part(self, x: Val, start: int, lanes: int) -> Val:
        if lanes == x.lanes:
            return x
        if lanes == 1:
            return self.lane(x, start)
        return self.shuffle(x, None, range(start, start + lanes))

    def padded(self, x: Val, lanes: int, fill: Number = 0) -> Val:
        """Puts `x` in the first lanes of a longer vector."""
        if x.lanes == lanes:
            return x
        if x.lanes == 1:
            text = f"insertelement {constant(fill, x.element, lanes)}, {x}, i32 0"
            return self.pure(text, x.element, lanes, x.depth)
        rest = constant(fill, x.element, x.lanes)
        return self.shuffle(x, rest, [min(lane, x.lanes) for lane in range(lanes)])

    def joined(self, parts: list[Val]) -> Val:
        """Builds one vector from scalars, or from a power of two of equal vectors."""
        if len(parts) > 1 and parts[0].lanes == 1:
            whole = Val("poison", parts[0].element, len(parts))
            for lane, x in enumerate(parts):
                text = f"insertelement {whole}, {x}, i32 {lane}"
                whole = self.pure(text, x.element, whole.lanes, max(whole.depth, x.depth))
            return whole
        while len(parts) > 1:
            pairs = zip(parts[::2], parts[1::2])
            parts = [self.shuffle(a, b, range(2 * a.lanes)) for a, b in pairs]
        return parts[0]

    def every(self, mask: Val) -> Val:
        return self._across("and", mask)

    def some(self, mask: Val) -> Val:
        return self._across("or", mask)

    def _across(self, op: str, mask: Val) -> Val:
        if mask.lanes == 1:
            return mask
        start = self.declare(f"llvm.vector.reduce.{op}.{mask.mangled}", "i1", [mask.type])
        return self.pure(f"{start}({mask})", "i1", 1, mask.depth)

    # Memory that changes while the kernel runs.

    def offset(self, pointer: Val, element: str, index: Val | int) -> Val:
        if not isinstance(index, Val):
            index = constant(index)
        if index.ref == "0":
            return pointer._replace(depth=max(pointer.depth, index.depth))
        text = f"getelementptr {element}, {pointer}, {index}"
        lanes, depth = max(pointer.lanes, index.lanes), max(pointer.depth, index.depth)
        return self.pure(text, "ptr", lanes, depth)

    def alloca(self, kind: str) -> Val:
        name = self.fresh("%slot")
        self._allocas.append(f"  {name} = alloca {kind}, align 64")
        return Val(name, "ptr")

    def load(self, pointer: Val, element: str, lanes: int = 1) -> Val:
        text = f"load {type_of(element, lanes)}, {pointer}, align {SIZES[element]}"
        return self.here(text, element, lanes)

    def store(self, pointer: Val, value: Val, is_volatile: bool = False) -> None:
        self.line(
            f"  store {'volatile ' * is_volatile}{value}, {pointer}, align {SIZES[value.element]}"
        )

    # Control flow.

    @contextmanager
    def _scope(self, head: str, holds_loads: bool = False) -> Iterator[None]:
        self._scopes.append(_Scope(self.depth + 1 if holds_loads else self.floor))
        yield
        inside = self._scopes.pop()
        self._scopes[-1].lines += [head, *inside.lines]

    @contextmanager
    def loop(self, start: Val, stop: Val, step: int = 1, runs: bool = False) -> Iterator[Val]:
        """Counts from `start` while below `stop`. `runs` promises at least one turn."""
        if start.is_constant and stop.is_constant and int(start.ref) < int(stop.ref):
            runs = True
            if int(start.ref) + step >= int(stop.ref):
                yield self.pinned(start)
                return
        name = self.fresh("loop")
        enter = f"  br label %{name}"
        if not runs:
            test = self.binary("icmp slt", start, stop)
            enter = f"  br {test}, label %{name}, label %{name}.end"
        head = (
            f"  br label %{name}.pre\n{name}.pre:\n{enter}\n{name}:\n"
            f"  %{name}.i = phi i64 [{start.ref}, %{name}.pre], [%{name}.next, %{name}.latch]"
        )
        with self._scope(head):
            yield Val(f"%{name}.i", "i64", 1, self.depth)
        self.line(
            f"  br label %{name}.latch\n{name}.latch:\n"
            f"  %{name}.next = add nsw i64 %{name}.i, {step}\n"
            f"  %{name}.more = icmp slt i64 %{name}.next, {stop.ref}\n"
            f"  br i1 %{name}.more, label %{name}, label %{name}.end\n{name}.end:"
        )

    @contextmanager
    def when(self, condition: Val, rarely: bool = False) -> Iterator[None]:
        name = self.fresh("if")
        weights = _RARELY if rarely else ""
        head = f"  br {condition}, label %{name}, label %{name}.end{weights}\n{name}:"
        with self._scope(head, holds_loads=True):
            yield
        self.line(f"  br label %{name}.end\n{name}.end:")

    def unless(self, condition: Val, usual: Val, instead: Callable[[], Val]) -> Val:
        """Gives `usual`, but in the rare case of `condition` what `instead` writes."""
        slot = self.alloca(usual.type)
        self.store(slot, usual)
        with self.when(condition, rarely=True):
            self.store(slot, instead())
        return self.load(slot, usual.element, usual.lanes)

    def return_if(self, condition: Val, result: Callable[[], Val]) -> None:
        name = self.fresh("exit")
        with self._scope(f"  br {condition}, label %{name}, label %{name}.not\n{name}:"):
            self.line(f"  ret {result()}")
        self.line(f"{name}.not:")
