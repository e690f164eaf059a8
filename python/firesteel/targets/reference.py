"""A target that runs each kernel in the IR's interpreter, to tell a pass's bug from a target's."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..context.options import Options
from ..ir.interpret import run_kernel
from ..ir.kernel import Kernel
from ..ir.target import Generated, KernelRequest
from ..ir.text import format_kernel
from ..ir.verify import verify_kernel
from ..runtime.program import CompiledKernel


@dataclass(frozen=True)
class ReferenceKernel(CompiledKernel):
    kernel: Kernel

    def load(self) -> Callable[..., None]:
        return functools.partial(run_kernel, self.kernel)


def compile_kernels(requests: Sequence[KernelRequest], options: Options) -> list[Generated]:
    for request in requests:
        verify_kernel(request.kernel)
    return [Generated(ReferenceKernel(r.kernel), format_kernel(r.kernel)) for r in requests]
