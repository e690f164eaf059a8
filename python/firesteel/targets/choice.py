"""The targets, and which serves a device. Each imports its code generator when first asked."""

from collections.abc import Sequence

import torch

from .._compat.machine import library_multiplies_natively
from ..context.options import Options
from ..errors import CompileError
from ..ir.dtypes import NARROW_FLOATS, compute_type
from ..ir.kernel import Kernel
from ..ir.plan import Call, Contraction, Plan
from ..ir.target import Appetite, Generated, KernelRequest, KernelTable, Serves, Target, Targets
from ..runtime.program import CompiledKernel
from .contractions import choose_contraction_kernels

# With so few rows, a matmul waits for its weights, whatever instructions the library has.
_FEW_ROWS = 16


def _library_wins(dtype: torch.dtype, rows: int) -> bool:
    return rows > _FEW_ROWS and library_multiplies_natively(dtype)


class Llvm(Target):
    appetite = Appetite(16, 1 << 15, 512, merges_chunks=False, splits_scans=False)
    takes_addresses = pads_by_rows = fuses_dot_products = True

    def compile_kernels(self, requests: Sequence[KernelRequest]) -> list[Generated]:
        from . import llvm

        for device in {request.kernel.device for request in requests} - {torch.device("cpu")}:
            raise CompileError(f"firesteel's llvm target runs on the CPU, not on {device}.")
        return llvm.compile_kernels(requests, self.options)

    def attends(self, dtype: torch.dtype, is_backward: bool) -> bool:
        from .llvm.extension import has_extension_kernel

        return dtype is torch.float32 and not is_backward and has_extension_kernel()

    def attends_plainly(self) -> bool:
        return not self.options.check_kernels and self.attends(torch.float32, is_backward=False)

    def widens_matmul(self, dtype: torch.dtype, rows: int) -> bool:
        if dtype not in (*NARROW_FLOATS, torch.int8) or self.options.check_kernels:
            return False
        from .llvm.extension import has_extension_kernel

        # An int8 weight meets floats here, for which no CPU has an instruction.
        return has_extension_kernel() and (dtype is torch.int8 or not _library_wins(dtype, rows))

    def int4_kernel(self, scale_type: torch.dtype) -> CompiledKernel | None:
        from .llvm.prebuilt import int4_kernel

        return None if self.options.check_kernels else int4_kernel(scale_type)

    def int8_kernel(self, rows: int) -> CompiledKernel | None:
        from .llvm.prebuilt import int8_kernel

        is_left = self.options.check_kernels or _library_wins(torch.int8, rows)
        return None if is_left else int8_kernel()

    def sort_kernel(self) -> CompiledKernel | None:
        from .llvm.prebuilt import sort_kernel

        return None if self.options.check_kernels else sort_kernel()

    def convolves(self, weight: Sequence[int], groups: int) -> bool:
        from .llvm.matrices import convolves

        return not self.options.check_kernels and convolves(weight, groups)

    def weight_gradient_kernel(self, weight: Sequence[int]) -> CompiledKernel | None:
        from .llvm.prebuilt import weight_gradient_kernel

        return None if self.options.check_kernels else weight_gradient_kernel(weight)

    def panel_width(self, weight: Sequence[int], groups: int) -> int | None:
        from .llvm.panels import panel_width

        return None if self.options.check_kernels else panel_width(weight, groups)

    def matmul_panel_width(self, columns: int) -> int | None:
        from .llvm.panels import matmul_panel_width

        return None if self.options.check_kernels else matmul_panel_width(columns)

    def has_kernel_for(self, plan: Plan, step: Contraction) -> bool:
        from .llvm.contraction import fuses

        return not self.options.check_kernels and fuses(plan, step)

    def own_contraction(self, plan: Plan, step: Contraction, compiled: KernelTable) -> Call | None:
        from .llvm.contraction import own_call

        return None if self.options.check_kernels else own_call(plan, step, compiled)

    def own_pair(
        self, plan: Plan, first: Contraction, second: Contraction, compiled: KernelTable
    ) -> Call | None:
        from .llvm.pairs import paired_call

        return None if self.options.check_kernels else paired_call(plan, first, second, compiled)

    def with_own_kernels(self, plan: Plan, compiled: KernelTable, serves: Serves) -> Plan:
        from .llvm.attention import with_attention

        return with_attention(plan, compiled, serves)


class Triton(Target):
    appetite = Appetite(1024, 1 << 12, 32, merges_chunks=True, splits_scans=True, launch=1 << 15)
    scatters_with_atomics = fuses_random_bits = True
    pads_matmuls = sums_across_rows = fuses_dot_products = True
    fewest_chunk_rows, flops_per_byte = 512, 200

    def compile_kernels(self, requests: Sequence[KernelRequest]) -> list[Generated]:
        from . import triton

        return triton.compile_kernels(requests, self.options)

    def attends(self, dtype: torch.dtype, is_backward: bool) -> bool:
        return compute_type(dtype) is torch.float32

    def has_kernel_for(self, plan: Plan, step: Contraction) -> bool:
        if not self.options.mode.startswith("max-autotune") or self.options.check_kernels:
            return False
        from .triton.matmul_choice import is_candidate

        # Which matmul wins can change from run to run, and with it the order of sums.
        return not torch.are_deterministic_algorithms_enabled() and is_candidate(plan, step)

    def own_contraction(self, plan: Plan, step: Contraction, compiled: KernelTable) -> Call | None:
        if not self.has_kernel_for(plan, step):
            return None
        from .triton.matmul_choice import quickest_call

        return quickest_call(plan, step, Triton(Options()), compiled)

    def with_own_kernels(self, plan: Plan, compiled: KernelTable, serves: Serves) -> Plan:
        from .triton.own_kernels import with_own_kernels

        return with_own_kernels(plan, self.options, compiled, serves)


class Interpreter(Target):
    """Runs each kernel in the IR's interpreter, to tell a pass's fault from a code generator's."""

    appetite = Llvm.appetite

    def compile_kernels(self, requests: Sequence[KernelRequest]) -> list[Generated]:
        from . import reference

        return reference.compile_kernels(requests, self.options)

    def has_kernel_for(self, plan: Plan, step: Contraction) -> bool:
        return True

    def own_contraction(self, plan: Plan, step: Contraction, compiled: KernelTable) -> Call | None:
        from .reference_contraction import interpreted_call

        return interpreted_call(plan, step) if step.kernels else None


TARGETS: dict[str, type[Llvm | Triton | Interpreter]] = {
    "llvm": Llvm,
    "triton": Triton,
    "interpreter": Interpreter,
}


def targets_for(options: Options) -> Targets:
    targets: dict[str, Target] = {name: kind(options) for name, kind in TARGETS.items()}
    if options.target != "auto":
        return lambda device: targets[options.target]
    return lambda device: targets["triton" if device.type == "cuda" else "llvm"]


def with_own_kernels(plan: Plan, targets: Targets, compiled: KernelTable) -> Plan:
    """Chooses a kernel for each contraction, then gives each target that the plan uses its turn."""
    # An input or a call's result, such as attention's seed, may lie where nothing is computed.
    devices = dict.fromkeys(b.device for b in plan.buffers.values() if b.source == "temporary")
    devices |= {step.device: None for step in plan.steps if isinstance(step, Kernel)}
    plan = choose_contraction_kernels(plan, targets, compiled)
    for target in dict.fromkeys(map(targets, devices)):
        served = {device for device in devices if targets(device) is target}
        plan = target.with_own_kernels(plan, compiled, served.__contains__)
    return plan
