"""Noting all that Dynamo relies on as it compiles a frame, so that the result can be stored."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

from torch._dynamo import variables
from torch._dynamo.source import ConstantSource
from torch._guards import Source
from torch.fx import GraphModule

from ..patches import Patch
from .frames import PendingFrame
from .seen_sizes import SeenSizes
from .stored_guards import StoredGuards, stored_guards
from .trace import kept_by_attempt
from .variables import Args, Kwargs, Traces, Translator, Variable


class FoldedCall(NamedTuple):
    """A call of one of torch's functions that Dynamo replaced by its result."""

    function: Callable[..., object]
    args: tuple[object, ...]
    kwargs: tuple[tuple[str, object], ...]


class Resumption(NamedTuple):
    """Code that goes on after a graph break, and the arguments from which Dynamo makes it."""

    code: CodeType
    arguments: tuple[object, ...]


class NotedGraph(NamedTuple):
    run: Callable[..., object]
    # Where the frame finds each of the graph's inputs.
    sources: list[Source | None]


class Output(NamedTuple):
    """What Dynamo has made of a frame."""

    bytecode: CodeType
    guards: StoredGuards
    # The names of the globals that it has added, and the module behind each alias.
    installed: list[str]
    imports: dict[str, str]
    inlined: list[CodeType]
    disables_subclasses: bool
    # What the handler of module calls has kept for this attempt.
    kept: object


@dataclass(slots=True)
class TracingNotes:
    """Holds what all attempts read, since a graph break is a result too. The rest is the last's."""

    # The names of the frame's globals before any attempt added to them.
    first_globals: frozenset[str]
    # Whether Dynamo took the value at each source for a constant.
    sources: dict[Source, bool] = field(default_factory=dict)
    folded: list[FoldedCall] = field(default_factory=list)
    # The code that called `hash`, and what `id` gave.
    hashing: list[CodeType] = field(default_factory=list)
    addresses: set[int] = field(default_factory=set)
    resumptions: list[Resumption] = field(default_factory=list)
    graphs: list[NotedGraph] = field(default_factory=list)
    sizes: SeenSizes = field(default_factory=SeenSizes)
    output: Output | None = None
    # Why the result cannot be stored.
    obstacle: str | None = None


@contextmanager
def noting(frame: PendingFrame) -> Iterator[TracingNotes]:
    notes = TracingNotes(frozenset(frame.globals))
    sources, make_variable = notes.sources, Patch.NEW_VARIABLE.current()
    lookups: list[CodeType] = []

    def new_variable(self: Variable, **fields: Any) -> None:
        make_variable(self, **fields)
        source, kind = fields.get("source"), type(self)
        if source is not None and not issubclass(kind, variables.LazyVariableTracker):
            sources[source] = kind is variables.ConstantVariable or sources.get(source, False)

    def torch_call(
        original: Traces, fn: Variable, tx: Translator, args: Args, kwargs: Kwargs
    ) -> Any:
        result = original(fn, tx, args, kwargs)
        if _is_constant(result) and result.as_python_constant() is not None:
            given = [x.as_python_constant() for x in (*args, *kwargs.values()) if _is_constant(x)]
            if len(given) == len(args) + len(kwargs):
                named = tuple(zip(kwargs, given[len(args) :]))
                notes.folded.append(FoldedCall(fn.value, tuple(given[: len(args)]), named))
        return result

    def builtin_call(original: Traces, fn: Variable, tx: Translator, *args: object) -> Variable:
        result = original(fn, tx, *args)
        if fn.fn is hash:
            notes.hashing.append(tx.f_code)
        elif fn.fn is id and _is_constant(result):
            notes.addresses.add(result.as_python_constant())
        return result

    def resume(original: Callable[..., CodeType], code: CodeType, *arguments: object) -> CodeType:
        lookups.append(code)
        try:
            made = original(code, *arguments)
        finally:
            lookups.pop()
        if code is frame.code and not lookups:
            notes.resumptions.append(Resumption(made, arguments))
        return made

    def compile_graph(original: Any, output: Any, gm: GraphModule, *args: object) -> object:
        inputs = (node.meta.get("grapharg") for node in gm.graph.find_nodes(op="placeholder"))
        found = [getattr(argument, "source", None) for argument in inputs]
        run = original(output, gm, *args)
        if output.root_tx.f_code is frame.code:
            notes.graphs.append(NotedGraph(run, found))
            if not all(isinstance(x, GraphModule) for x in output.nn_modules.values()):
                notes.obstacle = "its graph holds a tensor or a module"
        return run

    def build_guards(original: Any, result: Any, code: CodeType, *args: Any, **kwargs: Any) -> Any:
        built = original(result, code, *args, **kwargs)
        if code is frame.code:
            _note_output(notes, result.bytecode, result.tracer_output.output_graph)
        return built

    def note_size(original: Any, tx: Translator, name: str, *args: object, **kwargs: object) -> Any:
        entry = original(tx, name, *args, **kwargs)
        notes.sizes.note(frame, tx, name, entry)
        return entry

    lookup = inspect.getattr_static(*Patch.RESUME.place()).__func__
    with ExitStack() as stack:
        for context in (
            Patch.NEW_VARIABLE.to(new_variable),
            Patch.TORCH_CALL.around(torch_call),
            Patch.BUILTIN_CALL.around(builtin_call),
            Patch.RESUME.to(
                classmethod(lambda cls, *args: resume(lambda *a: lookup(cls, *a), *args))
            ),
            Patch.CALL_BACKEND.around(compile_graph),
            Patch.BUILD_GUARDS.around(build_guards),
            Patch.AUTOMATIC_DYNAMIC.around(note_size),
        ):
            stack.enter_context(context)
        yield notes


def _is_constant(variable: Variable) -> bool:
    """Asking would realize a lazy variable, and so add a guard."""
    return variable.is_realized() and variable.is_python_constant()


def _note_output(notes: TracingNotes, bytecode: CodeType, graph: Any) -> None:
    if any(type(source) is ConstantSource for source in notes.sources):
        notes.obstacle = "it takes a function's result for a constant"
    if graph.shape_env.specializations:
        notes.obstacle = "it is specialised for some sizes at run time"
    notes.output = Output(
        bytecode,
        stored_guards(graph),
        sorted(graph.installed_globals),
        dict(graph.import_sources),
        list(graph.tracing_context.traced_code),
        getattr(graph, "torch_function_subclass_inlined", False),
        kept_by_attempt(graph),
    )
