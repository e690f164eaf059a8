"""How a traced graph describes the launch of a user's Triton kernel."""

from typing import TYPE_CHECKING

from torch._higher_order_ops.triton_kernel_wrap import (
    kernel_side_table,
    triton_kernel_wrapper_mutation,
)

if TYPE_CHECKING:
    from triton.runtime import KernelInterface

# Takes the keywords of the functional form, less those about copies, and writes in place.
launch_through_torch = triton_kernel_wrapper_mutation


def kernel_and_constants(
    kernel_index: int, constants_index: int
) -> tuple["KernelInterface", dict[str, object]]:
    """Look a launch up in torch's table, which lasts only until this process clears it."""
    constants = kernel_side_table.get_constant_args(constants_index)
    return kernel_side_table.get_kernel(kernel_index), dict(constants)
