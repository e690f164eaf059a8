"""What `explain` returns: findings that print and save themselves."""

import os
from pathlib import Path

from .findings import Findings


class Report(Findings):
    __slots__ = ()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one HTML page, which needs no other file and no network."""
        from .page import render

        Path(path).write_text(render(self), encoding="utf-8", errors="replace")

    def __repr__(self) -> str:
        from .text import render

        return render(self)
