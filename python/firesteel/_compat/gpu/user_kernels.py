"""How a traced graph describes the launch of a user's Triton kernel."""

import pickle
from typing import TYPE_CHECKING, Any, NoReturn

from torch._higher_order_ops.triton_kernel_wrap import (
    kernel_side_table,
    triton_kernel_wrapper_mutation,
)

if TYPE_CHECKING:
    from triton.runtime import KernelInterface


class _LaunchThroughTorch:
    """Takes the keywords of the functional form, less those about copies, and writes in place."""

    def __call__(self, **keywords: Any) -> None:
        triton_kernel_wrapper_mutation(**keywords)

    def __reduce__(self) -> NoReturn:
        raise pickle.PicklingError("it names a kernel by a number that only this process knows")


launch_through_torch = _LaunchThroughTorch()


def kernel_and_constants(
    kernel_index: int, constants_index: int
) -> tuple["KernelInterface", dict[str, object]]:
    """Look a launch up in torch's table, which lasts only until this process clears it."""
    constants = kernel_side_table.get_constant_args(constants_index)
    return kernel_side_table.get_kernel(kernel_index), dict(constants)
