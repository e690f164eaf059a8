"""What every stage may ask of a target, what goes into one, and what comes out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import torch

from ..context.options import Options
from ..runtime.program import CompiledKernel
from .kernel import Index, Kernel
from .plan import Plan


class KernelRequest(NamedTuple):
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


# Kernels by their content, so that equal ones compile once. None where a library's is quicker.
KernelTable = dict[Hashable, Generated | None]


class Appetite(NamedTuple):
    """How a row that is too long for one worker is shared out."""

    tasks: int  # Enough pieces of work to share out evenly.
    smallest_task: int  # In points.
    columns: int  # Neighbouring rows that one task takes together, when they are side by side.
    merges_variances: bool  # Whether a variance is put together from those of the chunks.
    splits_scans: bool  # That reads each row twice.


class Target(ABC):
    """A way to run kernels. Stages ask it what it can do, and never which one it is."""

    appetite: Appetite
    # Points that collide go to atomics, or else have to take turns, which is slow.
    scatters_with_atomics = False
    has_flex_attention = False
    # Neighbouring points share a draw of random bits, so a formula for one of them is cheap.
    fuses_random_bits = False
    # Its library's matmul is much quicker if rows are whole vectors.
    pads_matmuls = False
    # With fewer rows at a time, a matmul waits for its other operand to come from memory.
    fewest_chunk_rows = 128
    # How much of a matmul takes as long as reading a byte.
    flops_per_byte = 8

    @abstractmethod
    def compile_kernels(
        self, requests: Sequence[KernelRequest], options: Options
    ) -> list[Generated]: ...

    def with_own_kernels(self, plan: Plan, options: Options, compiled: KernelTable) -> Plan:
        """The scheduled plan, with steps replaced where this target has a better kernel."""
        return plan


# Gives the target for the tensors on a device.
Targets = Callable[[torch.device], Target]
