"""The targets, and which serves a device. Each imports its code generator when first asked."""

from collections.abc import Sequence

import torch

from ..context.options import Options
from ..errors import CompileError
from ..ir.kernel import Kernel
from ..ir.plan import Plan
from ..ir.target import Appetite, Generated, KernelRequest, KernelTable, Target, Targets


class Llvm(Target):
    appetite = Appetite(16, 1 << 15, 512, merges_variances=False, splits_scans=False)

    def compile_kernels(
        self, requests: Sequence[KernelRequest], options: Options
    ) -> list[Generated]:
        from . import llvm

        for device in {request.kernel.device for request in requests} - {torch.device("cpu")}:
            raise CompileError(f"firesteel's llvm target runs on the CPU, not on {device}.")
        return llvm.compile_kernels(requests, options)

    def with_own_kernels(self, plan: Plan, options: Options, compiled: KernelTable) -> Plan:
        from .llvm.matmul import use_own_matmul

        return plan if options.check_kernels else use_own_matmul(plan)


class Triton(Target):
    appetite = Appetite(1024, 1 << 12, 32, merges_variances=True, splits_scans=True)
    scatters_with_atomics = has_flex_attention = fuses_random_bits = True
    pads_matmuls = True
    fewest_chunk_rows, flops_per_byte = 512, 200

    def compile_kernels(
        self, requests: Sequence[KernelRequest], options: Options
    ) -> list[Generated]:
        from . import triton

        return triton.compile_kernels(requests, options)

    def with_own_kernels(self, plan: Plan, options: Options, compiled: KernelTable) -> Plan:
        from .triton.own_kernels import with_own_kernels

        target_of = targets_for(options)
        return with_own_kernels(plan, options, compiled, self, lambda on: target_of(on) is self)


class Interpreter(Target):
    """Runs each kernel in the IR's interpreter, to tell a pass's fault from a code generator's."""

    appetite = Llvm.appetite

    def compile_kernels(
        self, requests: Sequence[KernelRequest], options: Options
    ) -> list[Generated]:
        from . import reference

        return reference.compile_kernels(requests, options)


TARGETS: dict[str, Target] = {"llvm": Llvm(), "triton": Triton(), "interpreter": Interpreter()}


def targets_for(options: Options) -> Targets:
    if options.target != "auto":
        return lambda device: TARGETS[options.target]
    return lambda device: TARGETS["triton" if device.type == "cuda" else "llvm"]


def with_own_kernels(plan: Plan, options: Options, compiled: KernelTable) -> Plan:
    """Gives each target that the plan uses its turn."""
    # An input or a call's result, such as attention's seed, may lie where nothing is computed.
    devices = dict.fromkeys(b.device for b in plan.buffers.values() if b.source == "temporary")
    devices |= {step.device: None for step in plan.steps if isinstance(step, Kernel)}
    for target in dict.fromkeys(map(targets_for(options), devices)):
        plan = target.with_own_kernels(plan, options, compiled)
    return plan
