"""Compile time, run time, memory and accuracy, beside eager and Inductor: `python -m benches`."""
