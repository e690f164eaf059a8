"""Writes the text of each stage under FIRESTEEL_DUMP_DIR, in a folder for each graph."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

from torch.fx import GraphModule

from ..errors import CompileError
from ..runtime import Program
from ..runtime.listing import format_program
from .plan import Plan


class Dump:
    def __init__(self, role: str) -> None:
        self._folder = None
        if setting := os.environ.get("FIRESTEEL_DUMP_DIR"):
            root = os.path.expanduser(setting)
            try:
                os.makedirs(root, exist_ok=True)
                # The number sorts graphs in order; the random ending keeps processes apart.
                prefix = f"{len(os.listdir(root)):03}-{role}-"
                self._folder = Path(tempfile.mkdtemp(prefix=prefix, dir=root))
            except OSError as error:
                raise CompileError(
                    f"firesteel cannot make a folder in {root!r} ({error.strerror}). "
                    "Set FIRESTEEL_DUMP_DIR to a folder that can be written, or unset it."
                ) from None

    @property
    def is_on(self) -> bool:
        return self._folder is not None

    def graph(self, gm: GraphModule) -> None:
        if self._folder:
            text = gm.print_readable(print_output=False, include_stride=True, expanded_def=True)
            _write(self._folder / "1-aten.py", text)

    def plan(self, stage: str, plan: Plan) -> None:
        if self._folder:
            from .text import format_plan

            _write(self._folder / f"{stage}.txt", format_plan(plan))

    def code(self, kernels: Mapping[str, str], program: Program) -> None:
        if self._folder:
            for name, text in kernels.items():
                _write(self._folder / f"4-{name}.txt", text)
            _write(self._folder / "5-program.txt", format_program(program))


def _write(path: Path, text: str) -> None:
    # The text names the user's files, whose names need not be UTF-8.
    path.write_text(text, encoding="utf-8", errors="backslashreplace")
