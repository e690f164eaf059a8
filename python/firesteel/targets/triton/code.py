"""Lines of Triton, and the shape of each value in them: a scalar, or a size for every axis."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ..._core.index import Expr, variables
from ...ir.kernel import Index
from .indexing import spell_atom, spell_index
from .spelling import combiner, helpers_for

Shape = tuple[int, ...]


class Term(NamedTuple):
    text: str
    shape: Shape = ()

    def spread(self, shape: Shape) -> "Term":
        return (
            self if self.shape == shape else Term(f"tl.broadcast_to({self.text}, {shape})", shape)
        )


def joint(*shapes: Shape) -> Shape:
    return tuple(map(max, zip(*filter(None, shapes))))


class SourceLines:
    def __init__(self, wide: bool) -> None:
        self.wide = wide
        self.integer = "tl.int64" if wide else "tl.int32"
        # The vars and the parts of indices that are in scope.
        self.indices: dict[Expr, Term] = {}
        # For each axis that overhangs its extent, by its place in a shape.
        self.masks: dict[int, Term] = {}
        self._lines: list[str] = []
        self._combiners: dict[str, str] = {}
        self._depth = 1
        self._temporaries = 0

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text + "\n")

    def let(self, text: str, shape: Shape, name: str = "") -> Term:
        if not name:
            name = f"t{self._temporaries}"
            self._temporaries += 1
        self.line(f"{name} = {text}")
        return Term(name, shape)

    @contextlib.contextmanager
    def loop(self, head: str) -> Iterator[None]:
        indices, masks = dict(self.indices), dict(self.masks)
        self.line(head)
        self._depth += 1
        yield
        self._depth -= 1
        self.indices, self.masks = indices, masks

    def index(self, index: Index) -> Term:
        shapes = [self.indices[variable].shape for variable in variables(index)]
        return Term(spell_index(index, self._named), joint(*shapes))

    def _named(self, atom: Expr) -> str:
        if atom.kind == "symbol":
            return atom.name
        if atom not in self.indices:
            shapes = [self.indices[variable].shape for variable in variables(atom)]
            self.indices[atom] = self.let(
                spell_atom(atom, self._named, self.integer), joint(*shapes)
            )
        return self.indices[atom].text

    def mask(self, shape: Shape, condition: Term | None = None) -> str | None:
        """Spells what is true in the lanes that are points of the kernel and meet the condition."""
        parts = [mask.text for at, mask in self.masks.items() if shape and shape[at] > 1]
        return " & ".join(parts + ([condition.text] if condition else [])) or None

    def combiner(self, op: str, dtype: torch.dtype) -> str:
        name, self._combiners[name] = combiner(op, dtype)
        return name

    def text(self, name: str, parameters: list[str]) -> str:
        body = "".join(self._lines) or "    pass\n"
        combiners = list(self._combiners.values())
        entry = f"@triton.jit\ndef {name}({', '.join(parameters)}):\n{body}"
        return "\n\n".join([*helpers_for("".join([*combiners, body])), *combiners, entry])
