"""What goes into a target, and what comes out."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..runtime.program import CompiledKernel
from .kernel import Index, Kernel


class Request(NamedTuple):
    name: str  # An ASCII identifier.
    # Scheduled: loops are ordered and merged, and none has the constant extent 0 or 1. Names are
    # canonical: buffers p0.., symbols n0.., scalars x0.., outer loops i0.., inner loops j0...
    kernel: Kernel
    hints: Mapping[str, int]  # A typical value of each symbol.


class Generated(NamedTuple):
    kernel: CompiledKernel  # Takes the arguments of `ir.kernel.signature`.
    text: str  # The generated code, for people.


class Launch(NamedTuple):
    name: str
    kernel: CompiledKernel
    buffers: Sequence[str]
    numbers: Sequence[Index | str]
