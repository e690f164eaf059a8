"""Code generation: a kernel for each device, and the program that runs a plan."""
