"""Tying the steps of a shared program to the lines and modules of one instance of its block.

A block's operations are numbered, and tracing hands each number on to the ATen nodes that the
operation causes, backward ones too. A program keeps only those numbers, so it may serve another
layer, or come from the cache after the source has moved.
"""

import functools
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from torch.fx import Node

from .._compat.runtime import is_profiling, profiler_range
from ..runtime import Program
from ..runtime.program import Step
from ..runtime.watching import KernelMismatch, Stepper
from .scope import ModuleStack, Scope, Scopes, within_layer

if TYPE_CHECKING:
    from ..graph.provenance import Origin


class Sites(NamedTuple):
    """Says where each operation of a block was written. Nothing is parsed until it is watched."""

    traces: Sequence[str | None]
    modules: Sequence[ModuleStack | None]
    targets: Sequence[object]

    @classmethod
    def of(cls, nodes: Sequence[Node]) -> "Sites":
        return cls(
            [node.meta.get("stack_trace") for node in nodes],
            [node.meta.get("nn_module_stack") for node in nodes],
            [node.target for node in nodes],
        )

    def as_text(self) -> "Sites":
        """Leave out the classes and the functions, which only `explain` needs."""
        texts: dict[str | None, str | None] = {}  # Pickle writes one object once.
        traces = [texts.setdefault(trace, trace) for trace in self.traces]
        paths = [tuple([path for path, _ in (stack or {}).values()]) for stack in self.modules]
        stacks = {stack: {path: (path, None) for path in stack} for stack in set(paths)}
        return Sites(traces, [*map(stacks.__getitem__, paths)], [None] * len(traces))


class Places:
    """Finds the place of one use of a block, which depends on the module being called."""

    def __init__(self, sites: Sites, layer: str | None) -> None:
        """`layer` is the one that this use stands for, if the sites are those of a template."""
        self.sites = sites
        self.layer = layer
        self._scopes = Scopes()
        self._places: dict[str, Place] = {}

    def current(self) -> "Place":
        scope = self._scopes.current()
        if scope.path not in self._places or self._places[scope.path].scope != scope:
            self._places[scope.path] = Place(self.sites, self.layer, scope)
        return self._places[scope.path]


class Place:
    """One instance of a block within one module's call, as the watcher of its programs."""

    def __init__(self, sites: Sites, layer: str | None, scope: Scope) -> None:
        self._traces, self._modules, self._targets = sites
        self._layer = layer
        self.scope = scope
        self._origins: dict[int, Origin] = {}
        self._labels: dict[tuple[str, Step], str] = {}

    def origins(self, program: Program, step: Step) -> dict[str, "Origin"]:
        """Find the origin of each node of the step that has one. A sum of gradients has none."""
        return {name: self._origin(n) for name, n in self._numbers(program, step).items()}

    def targets(self, program: Program, step: Step) -> list[object]:
        """What the user's code called to cause the step."""
        return [self._targets[n] for n in self._numbers(program, step).values()]

    def _numbers(self, program: Program, step: Step) -> dict[str, int]:
        numbers = {name: program.nodes[name][1] for name in step.nodes if name in program.nodes}
        known = range(len(self._traces))
        return {name: n for name, n in numbers.items() if n is not None and n in known}

    @functools.cached_property
    def module(self) -> str:
        """The innermost module that holds most of the block."""
        return main_module([self._origin(n).module for n in range(len(self._traces))])

    def _origin(self, number: int) -> "Origin":
        if number not in self._origins:
            # A warm start imports no stage of the compiler, unless it is watched.
            from ..graph.provenance import origin_in

            modules = within_layer(self._modules[number], self._layer)
            origin = origin_in(modules, self._traces[number])
            self._origins[number] = replace(origin, module=self.scope.resolve(origin.module))
        return self._origins[number]

    def __call__(self, program: Program, run: Stepper, args: list[object]) -> Sequence[object]:
        @contextmanager
        def around(step: Step) -> Iterator[None]:
            try:
                if is_profiling():
                    with profiler_range(self._label(program, step)):
                        yield
                else:
                    yield
            except KernelMismatch as error:
                raise KernelMismatch(f"{error}{self._listing(program, step)}") from None

        return run(args, around)

    def _label(self, program: Program, step: Step) -> str:
        """Name a step after the module that most of its ops are from, and the last of those."""
        key = program.role, step
        if key not in self._labels:
            origins = list(self.origins(program, step).values())[::-1]
            counts = Counter(origin.module for origin in origins)
            main = max(origins, key=lambda origin: counts[origin.module], default=None)
            notes = [
                main.module if main else self.module,
                f"{os.path.basename(main.file)}:{main.line}" if main and main.file else "",
                "backward" if program.role == "backward" else "",
            ]
            text = ", ".join(filter(None, notes))
            # torch writes names into a trace's JSON as they are.
            text = "".join(c if c.isprintable() and c not in '"\\' else "?" for c in text)
            self._labels[key] = f"{step.name} ({text})" if text else step.name
        return self._labels[key]

    def _listing(self, program: Program, step: Step) -> str:
        origins = self.origins(program, step)
        ops: dict[str, dict[str, None]] = {}
        for name in step.nodes:
            where = str(origins.get(name, "an unknown line"))
            ops.setdefault(where, {})[program.nodes.get(name, (name,))[0]] = None
        lines = [f"\n    {', '.join(names)} at {where}" for where, names in ops.items()]
        return f"\n  In the {program.role} graph, it computes:{''.join(lines)}"


def main_module(modules: Sequence[str]) -> str:
    """The longest path that is, or is above, more than half of these."""
    counts: Counter[str] = Counter()
    for module, count in Counter(modules).items():
        parts = module.split(".")
        counts.update({".".join(parts[: end + 1]): count for end in range(len(parts))})
    return max((path for path, n in counts.items() if 2 * n > len(modules)), key=len, default="")
