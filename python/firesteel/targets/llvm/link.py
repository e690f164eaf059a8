"""Turns an ELF object into one block of bytes that runs wherever it is mapped at a page's start.

LLVM's own loader would bring all of LLVM into a warm start, and it maps code and constants apart,
which aborts the process when they land more than 2 GiB from each other.
"""

import struct
from typing import NamedTuple

from ...errors import CompileError

_SYMBOLS, _RELOCATIONS = 2, 4  # Section types.
_ALLOCATED, _EXECUTABLE = 2, 4  # Section flags.
# A jump to the address in the 8 bytes that follow.
_X86_STUB = bytes.fromhex("ff2502000000cccc")  # jmp [rip + 2]
_ARM_STUB = struct.pack("<II", 0x58000050, 0xD61F0200)  # ldr x16, 8; br x16

_X86_RELATIVE = (2, 4)  # PC32, PLT32
_ARM_PAGE, _ARM_BRANCHES = 275, (282, 283)  # ADR_PREL_PG_HI21; JUMP26, CALL26
# ADD_ABS_LO12_NC and LDST*_ABS_LO12_NC, with the shift for the size of the access.
_ARM_WITHIN_PAGE = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}


class Image(NamedTuple):
    code: bytes  # Starts with the object's one function.
    imports: tuple[tuple[str, int], ...]  # Each function that it calls, and where its address goes.


class _Section(NamedTuple):
    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


def link(elf: bytes, is_arm: bool) -> Image:
    (table,), (count,) = struct.unpack_from("<Q", elf, 0x28), struct.unpack_from("<H", elf, 0x3C)
    headers = struct.iter_unpack("<IIQQQQIIQQ", elf[table : table + 64 * count])
    sections = [_Section(*header) for header in headers]
    contents = [elf[section.offset : section.offset + section.size] for section in sections]
    image = bytearray()

    def append(data: bytes, alignment: int) -> int:
        image.extend(bytes(-len(image) % max(alignment, 1)) + data)
        return len(image) - len(data)

    loaded = [at for at, section in enumerate(sections) if section.flags & _ALLOCATED]
    loaded.sort(key=lambda at: not sections[at].flags & _EXECUTABLE)
    starts = {at: append(contents[at], sections[at].alignment) for at in loaded}

    symbols = next(at for at, section in enumerate(sections) if section.type == _SYMBOLS)
    names, addresses, imports = contents[sections[symbols].link], [], []
    for name, _, _, home, value, _ in struct.iter_unpack("<IBBHQQ", contents[symbols]):
        if name and not home:
            stub = append((_ARM_STUB if is_arm else _X86_STUB) + bytes(8), 16)
            imports.append((names[name : names.index(0, name)].decode(), stub + 8))
            addresses.append(stub)
        else:
            addresses.append(starts.get(home, 0) + value)

    for section, content in zip(sections, contents):
        if section.type == _RELOCATIONS:
            for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", content):
                place = starts[section.info] + offset
                (word,) = struct.unpack_from("<I", image, place)
                word |= _field(kind, addresses[symbol] + addend, place)
                struct.pack_into("<I", image, place, word)
    return Image(bytes(image), tuple(imports))


def jump_to(function: str) -> Image:
    """Makes x86 code that leaves all to another function."""
    return Image(_X86_STUB + bytes(8), ((function, len(_X86_STUB)),))


def _field(kind: int, target: int, place: int) -> int:
    """Computes the bits that make the instruction at `place` refer to `target`."""
    if kind in _X86_RELATIVE:
        return (target - place) & 0xFFFFFFFF
    if kind in _ARM_BRANCHES:
        return ((target - place) >> 2) & 0x3FFFFFF
    if kind == _ARM_PAGE:
        pages = (target >> 12) - (place >> 12)
        return (pages & 3) << 29 | ((pages >> 2) & 0x7FFFF) << 5
    if kind in _ARM_WITHIN_PAGE:
        return ((target & 0xFFF) >> _ARM_WITHIN_PAGE[kind]) << 10
    raise CompileError(f"firesteel cannot link a kernel with an ELF relocation of type {kind}.")
