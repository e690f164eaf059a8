"""Reads a cubin: how many instructions a thread issues, how wide it loads, and what it spills."""

import contextlib
import functools
import operator
import re
import struct
import subprocess
import tempfile
from typing import NamedTuple

import triton

_LINE = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@(!?U?P\w+)\s+)?([\w.]+)\s*(.*?)\s*;")
_WIDTHS = {"U8": 8, "S8": 8, "U16": 16, "S16": 16, "64": 64, "128": 128}
_COMPARISONS = {x: getattr(operator, x.lower()) for x in ("LT", "LE", "GT", "GE", "EQ", "NE")}
_LONGEST_PATH = 1 << 18
_ZEROS = {"RZ": 0, "URZ": 0, "SRZ": 0, "PT": 1, "UPT": 1, "SR_TID.X": 0}


class Code(NamedTuple):
    instructions: int  # That one thread issues.
    load_bits: int  # The width of the loads that bring most of its bytes.
    spilled_bytes: int


class _Instruction(NamedTuple):
    guard: str
    op: str
    modifiers: list[str]
    operands: list[str]


def cuobjdump(cubin: bytes, *options: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, *options, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@functools.cache
def read(cubin: bytes, program: int) -> Code:
    """Follows the first thread of a program, in a kernel whose sizes are all fixed."""
    text = cuobjdump(cubin, "-sass", "-res-usage")
    listing = [
        _Instruction(guard, op.split(".")[0], op.split(".")[1:], re.split(r",\s*", operands))
        for _, guard, op, operands in _LINE.findall(text.replace(".reuse", ""))
    ]
    issued = _path(listing, program)
    loads = [
        next((_WIDTHS[x] for x in i.modifiers if x in _WIDTHS), 32) for i in issued if i.op == "LDG"
    ]
    widest = max(set(loads), key=lambda bits: (bits * loads.count(bits), bits), default=0)
    has_spills = any(i.op == "STL" for i in issued)
    return Code(len(issued), widest, has_spills * int(re.search(r"STACK:(\d+)", text)[1]))


def _path(listing: list[_Instruction], program: int) -> list[_Instruction]:
    """Runs the integer arithmetic that loops depend on.

    A branch on data is not taken, unless it skips a call or a loop: an assert, or a slow path.
    """
    known: dict[str, int] = {**_ZEROS, "SR_CTAID.X": program}
    issued, at = [], 0
    while len(issued) < _LONGEST_PATH:
        issued.append(instruction := listing[at])
        at += 1
        runs = _value(known, instruction.guard or "PT")
        if instruction.op == "EXIT" and (runs or (runs is None and _calls_at_once(listing[at:]))):
            return issued
        if instruction.op != "BRA":
            if runs != 0:
                _execute(known, instruction, is_certain=runs is not None)
            continue
        *conditions, address = instruction.operands
        runs = _value(known, conditions[0]) if conditions and runs else runs
        target = int(address, 16) // 16
        if runs is None and target < at:
            # Its counter began at what was not worked out. From zero, it is off by a step at most.
            guard = instruction.guard.lstrip("!")
            tests = [i for i in listing[target:at] if "ISETP" in i.op and i.operands[0] == guard]
            counter = next(i.operands[2] for i in reversed(tests) if "EX" not in i.modifiers)
            known[counter], runs = 0, 1
        if runs or (runs is None and _is_slow_path(listing, at, target)):
            at = target
    raise ValueError(f"the loop around {16 * at:#x} does not end")


def _is_slow_path(listing: list[_Instruction], start: int, end: int) -> bool:
    branches = [at for at in range(start, end) if listing[at].op == "BRA"]
    loops = any(int(listing[at].operands[-1], 16) < 16 * at for at in branches)
    return loops or _calls_at_once(listing[start:end])


def _calls_at_once(skipped: list[_Instruction]) -> bool:
    return next((i.op for i in skipped if i.op in ("CALL", "BRA", "EXIT")), None) == "CALL"


def _value(known: dict[str, int], operand: str) -> int | None:
    if re.fullmatch(r"-?0x[0-9a-f]+", operand):
        return _signed(int(operand, 16))
    if (value := known.get(operand.lstrip("-!~"))) is None:
        return None
    return {"-": -value, "!": int(not value), "~": ~value}.get(operand[0], value)


def _signed(number: int) -> int:
    return (number + (1 << 31)) % (1 << 32) - (1 << 31)


def _execute(known: dict[str, int], instruction: _Instruction, is_certain: bool) -> None:
    _, op, modifiers, operands = instruction
    # A predicate may follow the first result, or come before it.
    count = 1
    while count < min(len(operands), 3) and op not in ("MOV", "UMOV"):
        is_extra = re.fullmatch(r"U?P\w", operands[count]) and (count < 2 or "IADD3" in op)
        if not (is_extra or (count == 1 and op.endswith("LOP3") and "P" in operands[0])):
            break
        count += 1
    values = [_value(known, operand) for operand in operands[count:]]
    result = None
    if is_certain and op == "HFMA2" and operands[1:3] == ["-RZ", "RZ"]:
        # A move of a constant, spelt as two halves.
        with contextlib.suppress(ValueError):
            result = int.from_bytes(struct.pack(">ee", *map(float, operands[3:])))
    elif is_certain and op.endswith("ISETP") and "EX" in modifiers:
        result = values[-1]  # The high words of a 64-bit counter and its limit are equal.
    elif is_certain and None not in values:
        result = _result(op.removeprefix("U"), modifiers, values)
    for place in operands[:count]:
        if place not in _ZEROS:
            known.pop(place, None)
    if register := re.fullmatch(r"(U?R)(\d+)", operands[0]):
        width = 4 if "128" in modifiers else 2 if {"64", "WIDE"} & {*modifiers} else 1
        for extra in range(1, width):
            known.pop(f"{register[1]}{int(register[2]) + extra}", None)
    if result is not None and operands[0] not in _ZEROS:
        known[operands[0]] = _signed(result)


def _result(op: str, modifiers: list[str], values: list[int]) -> int | None:
    if {"X", "WIDE"} & {*modifiers}:
        return None
    if "U32" in modifiers:
        values = [value % (1 << 32) for value in values]
    match op, values:
        case "MOV" | "CS2R" | "S2R" | "S2UR" | "R2UR", [a]:
            return a
        case "IADD3" | "VIADD", _:
            return sum(values)
        case "IMAD", [a, b, c] if "HI" not in modifiers:
            return a * b + c
        case "LEA", [a, b, shift] if "HI" not in modifiers:
            return (a << shift) + b
        case "SHF", [a, shift, 0] if modifiers[0] == "L" and "HI" not in modifiers:
            return a << shift
        case "SHF", [0, shift, a] if modifiers[0] == "R" and "HI" in modifiers:
            return a >> shift
        case "SEL", [a, b, chosen]:
            return a if chosen else b
        case "VIMNMX", [a, b, least]:
            return min(a, b) if least else max(a, b)
        case "VIADDMNMX", [a, b, c, least]:
            return min(_signed(a + b), c) if least else max(_signed(a + b), c)
        case "ISETP", [a, b, other]:
            holds = _COMPARISONS[modifiers[0]](a, b)
            return int(holds and other if "AND" in modifiers else holds or other)
        case "PLOP3", [a, b, c, table, _]:
            return table >> (4 * a + 2 * b + c) & 1
    return None
