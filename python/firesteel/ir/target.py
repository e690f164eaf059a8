"""What every stage may ask of a target, what goes into one, and what comes out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Literal, NamedTuple

import torch

from ..context.options import Options
from ..runtime.program import CompiledKernel
from .kernel import Index, Kernel
from .plan import Call, Contraction, Plan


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
    takes_addresses: bool  # Or else tensors, which have to be laid out as planned.


# Kernels by their content, so that equal ones compile once. None where a library's is quicker.
KernelTable = dict[Hashable, Generated | None]


class Appetite(NamedTuple):
    """How a row that is too long for one worker is shared out."""

    tasks: int  # Enough pieces of work to share out evenly.
    smallest_task: int  # In points.
    columns: int  # Neighbouring rows that one task takes together, when they are side by side.
    # Whether a variance or a softmax's sum is put together from those of the chunks, and a kernel
    # that needs the total does that itself, to spare a launch.
    merges_chunks: bool
    splits_scans: bool  # That reads each row twice.
    launch: int = 0  # The points that a task gets through in the time of one more launch.


# How a frozen weight is packed: in panels of so many filters, or as oneDNN likes.
Packing = int | Literal["onednn"]
# Says whether a device's kernels are a certain target's.
Serves = Callable[[torch.device], bool]


class Target(ABC):
    """A way to run kernels. Stages ask it what it can do, and never which one it is."""

    appetite: Appetite
    # Its kernels take the addresses of their buffers, and not tensors.
    takes_addresses = False
    # Points that collide go to atomics, or else have to take turns, which is slow.
    scatters_with_atomics = False
    # Neighbouring points share a draw of random bits, so a formula for one of them is cheap.
    fuses_random_bits = False
    # A mask on each vector of a row costs more than writing the row's ends apart.
    pads_by_rows = False
    # Its kernels can keep sums of columns in registers from row to row, and store them as totals.
    sums_across_rows = False
    # A sum of `fma(a, b, -0.0)` takes one instruction for each term.
    fuses_dot_products = False
    # Its library's matmul is much quicker if rows are whole vectors.
    pads_matmuls = False
    # With fewer rows at a time, a matmul waits for its other operand to come from memory.
    fewest_chunk_rows = 128
    # How much of a matmul takes as long as reading a byte.
    flops_per_byte = 8

    def __init__(self, options: Options) -> None:
        self.options = options

    @abstractmethod
    def compile_kernels(self, requests: Sequence[KernelRequest]) -> list[Generated]: ...

    def attends(self, dtype: torch.dtype, is_backward: bool) -> bool:
        """Whether it has a kernel for `flex_attention` in this type."""
        return False

    def attends_plainly(self) -> bool:
        """Whether it has a kernel for `PlainAttention` in float32."""
        return False

    def widens_matmul(self, dtype: torch.dtype, rows: int) -> bool:
        """Whether a matmul is quicker in float32, with conversions around it."""
        return False

    def int4_kernel(self, scale_type: torch.dtype) -> CompiledKernel | None:
        """Gives its matmul for int4 weights as ATen packs them on the CPU, if it has one."""
        return None

    def int8_kernel(self, rows: int) -> CompiledKernel | None:
        """Gives its matmul of int8 by int8, if it has one that is quicker than the library's."""
        return None

    def sort_kernel(self) -> CompiledKernel | None:
        """Gives its sort for rows of float32, if it has one."""
        return None

    def convolves(self, weight: Sequence[int], groups: int) -> bool:
        """Whether its own kernel takes channels-last float32 convolutions with such a weight."""
        return False

    def weight_gradient_kernel(self, weight: Sequence[int]) -> CompiledKernel | None:
        """Gives its kernel for the gradient of such a convolution's weight, if it has one."""
        return None

    def panel_width(self, weight: Sequence[int], groups: int) -> int | None:
        """Says how many filters its own kernel reads side by side, if this weight can lie so."""
        return None

    def matmul_panel_width(self, columns: int) -> int | None:
        """Says the same for the columns of a matmul's float32 weight."""
        return None

    def has_kernel_for(self, plan: Plan, step: Contraction) -> bool:
        """Whether it can run a contraction with its formulas and epilogue, and may gain by that."""
        return False

    def own_contraction(self, plan: Plan, step: Contraction, compiled: KernelTable) -> Call | None:
        """Builds the launch of its own kernel. None leaves the sums to the library."""
        return None

    def own_pair(
        self, plan: Plan, first: Contraction, second: Contraction, compiled: KernelTable
    ) -> Call | None:
        """Builds one launch for two neighbouring contractions, if that is quicker than two."""
        return None

    def with_own_kernels(self, plan: Plan, compiled: KernelTable, serves: Serves) -> Plan:
        """Replaces steps of the scheduled plan where this target has a better kernel."""
        return plan


# Gives the target for the tensors on a device.
Targets = Callable[[torch.device], Target]
