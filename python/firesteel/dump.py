"""Writes the text of each stage under FIRESTEEL_DUMP_DIR, in a folder for each graph."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

from torch.fx import GraphModule

from .ir.plan import Plan
from .runtime import Program


class Dump:
    def __init__(self, role: str) -> None:
        self._folder = None
        if setting := os.environ.get("FIRESTEEL_DUMP_DIR"):
            root = Path(setting).expanduser()
            root.mkdir(parents=True, exist_ok=True)
            # The number sorts graphs in order; the random ending keeps processes apart.
            prefix = f"{len(os.listdir(root)):03}-{role}-"
            self._folder = Path(tempfile.mkdtemp(prefix=prefix, dir=root))

    def graph(self, gm: GraphModule) -> None:
        if self._folder:
            text = gm.print_readable(print_output=False, include_stride=True, expanded_def=True)
            (self._folder / "1-aten.py").write_text(text, encoding="utf-8")

    def plan(self, stage: str, plan: Plan) -> None:
        if self._folder:
            from .ir.text import format_plan

            (self._folder / f"{stage}.txt").write_text(format_plan(plan), encoding="utf-8")

    def code(self, kernels: Mapping[str, str], program: Program) -> None:
        if self._folder:
            for name, text in kernels.items():
                (self._folder / f"4-{name}.txt").write_text(text, encoding="utf-8")
            (self._folder / "5-launcher.py").write_text(program.source, encoding="utf-8")
