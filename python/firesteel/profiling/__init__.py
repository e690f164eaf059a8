"""Tells the profiler and `explain` which line and module each running kernel belongs to."""
