"""Compiled programs and their loader. Nothing here imports a stage of the compiler."""

from .loading import load, load_replayed
from .program import Program

__all__ = ["Program", "load", "load_replayed"]
