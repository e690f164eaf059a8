"""Compiled programs and their loader. Nothing here imports a stage of the compiler."""

from .program import Program, load, load_replayed

__all__ = ["Program", "load", "load_replayed"]
