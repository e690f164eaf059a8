"""Code generation: a kernel for each device, and the launcher that runs a plan.

Each target is a package with `compile_kernels(requests, options) -> list[Generated]`.
"""
