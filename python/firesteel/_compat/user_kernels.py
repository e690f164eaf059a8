"""Launching a user's Triton kernel the way that a traced graph describes it."""

from torch._higher_order_ops.triton_kernel_wrap import triton_kernel_wrapper_mutation

# Takes the keywords of the functional form, less `tensors_to_clone`, and writes in place.
launch_user_kernel = triton_kernel_wrapper_mutation
