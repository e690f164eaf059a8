"""Compiled programs and their loader. Nothing here imports a stage of the compiler."""

from .program import Program, load

__all__ = ["Program", "load"]
