"""`make gpu-check`: the GPU tests and the benchmark, with nothing built or installed."""
