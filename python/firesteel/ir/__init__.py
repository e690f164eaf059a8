"""The loop IR: kernels of immutable SSA instructions, and the plan that orders them."""
