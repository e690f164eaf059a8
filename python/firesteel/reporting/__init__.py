"""`firesteel.explain(f, *args, **kwargs)`: a report on what the compiler does with one call."""

from .trial import explain

__all__ = ["explain"]
