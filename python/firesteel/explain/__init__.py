"""`firesteel.explain(f, *args, **kwargs)`: a report on what the compiler does with one call."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .report import Report
from .trial import explain

__all__ = ["Report", "explain"]


class _Callable(ModuleType):
    """Importing this package binds `firesteel.explain` to it, so it stands for the function."""

    def __call__(self, f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
        return explain(f, *args, **kwargs)


sys.modules[__name__].__class__ = _Callable
