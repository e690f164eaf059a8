"""Code generation: a kernel for each device, and the launcher that runs a plan."""
