"""The questions whose answers decided a trace. Stored code is used only if all get the same."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from .._compat.dynamo.loading import Source, Sources, links_of, tensor_facts
from .._compat.dynamo.stored_guards import CHECKS, DENORMALS, Dims, StoredGuard, StoredGuards
from .._compat.dynamo.tracing_notes import FoldedCall
from .._compat.tensors.examples import inner_names, plain_tensors, storage_of
from ..runtime.linked import Held, follow
from ..runtime.program import OperatorName
from ..user_code.witness import Undescribable, Witness, digest, is_immutable

_LONGEST_ANSWER = 100


def _kinds(question: str, kinds: str) -> dict[str, str]:
    return dict.fromkeys(kinds.split(), question)


# What each kind of guard takes from the value that it is built on. Any other stops the storing.
_QUESTIONS = {
    **_kinds("whole", "CONSTANT_MATCH EQUALS_MATCH BOOL_MATCH NONE_MATCH CONSTANT_SUBCLASS_MATCH"),
    **_kinds("whole", "DISPATCH_KEY_SET_MATCH CURRENT_STREAM_MATCH DICT_VERSION"),
    **_kinds("identity", "ID_MATCH FUNCTION_MATCH CLASS_MATCH MODULE_MATCH CLOSURE_MATCH"),
    **_kinds("identity", "BUILTIN_MATCH NN_MODULE"),
    **_kinds("length", "SEQUENCE_LENGTH EMPTY_NN_MODULE_HOOKS_DICT"),
    **_kinds("keys", "DICT_KEYS_MATCH MAPPING_KEYS_CHECK"),
    **_kinds("keys", "ORDERED_DICT_KEYS_MATCH ORDERED_DICT_ORDER_MATCH"),
    **_kinds("attribute", "HASATTR"),
    **_kinds("tensor", "TENSOR_MATCH"),
    **_kinds("subclass", "TENSOR_SUBCLASS_METADATA_MATCH"),
    # These expect nothing of the value but its class, so running them again tells the rest.
    **_kinds("kind", "TYPE_MATCH NOT_NONE_MATCH DUPLICATE_INPUT WEAKREF_ALIVE NO_TANGENT_MATCH"),
    **_kinds("kind", "DICT_CONTAINS DICT_NOT_CONTAINS SET_CONTAINS SET_NOT_CONTAINS"),
    **_kinds("kind", f"NOT_PRESENT_IN_GENERIC_DICT FAKE_TENSOR_MATCH {CHECKS} {DENORMALS}"),
    # The frame's key holds the state that these are about.
    **_kinds("", "GRAD_MODE DETERMINISTIC_ALGORITHMS GLOBAL_STATE TORCH_FUNCTION_STATE"),
    **_kinds("", "DEFAULT_DEVICE DUAL_LEVEL FUNCTORCH_STACK_MATCH AUTOGRAD_SAVED_TENSORS_HOOKS"),
    **_kinds("", "FX_ANNOTATION"),
}


class Probe(NamedTuple):
    question: str
    # A source, or what the question is about if it has none.
    subject: Any
    detail: Any = None

    def __str__(self) -> str:
        if isinstance(self.subject, Source):
            return self.subject.name
        if isinstance(self.subject, FoldedCall):
            return f"{getattr(self.subject.function, '__name__', 'a function')}()"
        return (
            f"the {self.question} of its inputs" if self.question == "memory" else str(self.subject)
        )


def probes_of(guards: StoredGuards, read: dict[Source, bool]) -> list[Probe]:
    """Ask about all that is guarded, all else that was read, and each object on the way there."""
    probes: dict[tuple[str, Source, str], Probe] = {}
    visited: set[Source] = set()

    def ask(question: str, source: Source, detail: object = None) -> None:
        if source not in visited:
            if not (links := links_of(source)):
                return
            probes.update(
                {("kind", x, "None"): Probe("kind", x) for x in links if x not in visited}
            )
            visited.update(links)
        probes[question, source, repr(detail)] = Probe(question, source, detail)

    for guard in guards.guards:
        if guard.kind not in _QUESTIONS:
            raise Undescribable(f"it has a guard of the kind {guard.kind} on {guard.source.name}")
        if question := _QUESTIONS[guard.kind]:
            ask(question, guard.source, _detail(guard, guards))
    for source in guards.ordered:
        ask("length", source)
    for source, is_constant in read.items():
        ask("whole" if is_constant else "kind", source)
    # Another model is soonest told by the locals, and they need no layer's stand-in.
    return sorted(probes.values(), key=lambda probe: "G[" in probe.subject.name)


def _detail(guard: StoredGuard, guards: StoredGuards) -> object:
    if guard.kind == "TENSOR_MATCH":
        return guards.layouts.get(guard.source)
    return guard.keywords.get("attr") if guard.kind == "HASATTR" else None


class Examiner:
    """Answers probes about one frame, in the order in which they were first asked."""

    def __init__(self, sources: Sources, witness: Witness) -> None:
        self._sources = sources
        self._witness = witness
        # The first source at which each object was found. Holding it keeps its `id` its own.
        self._first: dict[int, tuple[int, object]] = {}

    def answers(self, probes: Sequence[Probe]) -> Iterator[str]:
        for question, subject, detail in probes:
            answer: Callable[..., str] = getattr(self, f"_{question}")
            if isinstance(subject, Source):
                try:
                    subject = self._sources.value(subject)
                except Exception:  # A property may raise anything.
                    yield "absent"
                    continue
            text = answer(subject, detail)
            yield text if len(text) <= _LONGEST_ANSWER else f"{text[:60]}… #{digest(text)}"

    def _kind(self, value: object, _: None) -> str:
        """Describe its class and, since code can ask `is`, which earlier object it is."""
        text = self._witness.kind(value)
        if is_immutable(value):
            return text
        count = len(self._first)
        number, _value = self._first.setdefault(id(value), (count, value))
        return text if number == count else f"{text}, object {number} again"

    def _whole(self, value: object, _: None) -> str:
        # A guard on equality sees inside an object, and no source names what it sees.
        state = (
            getattr(value, "__dict__", None) if type(value).__eq__ is not object.__eq__ else None
        )
        return self._witness.whole(value) + (self._witness.member(state) if state else "")

    def _identity(self, value: object, _: None) -> str:
        if isinstance(value, dict | list | set):  # Its items have sources of their own.
            return self._witness.kind(value)
        training = value.training if isinstance(value, torch.nn.Module) else ""
        return f"{self._witness.whole(value)}{training}"

    def _length(self, value: Any, _: None) -> str:
        return f"{dict.__len__(value) if isinstance(value, dict) else len(value)} long"

    def _keys(self, value: Any, _: None) -> str:
        return self._witness.whole([list(value.keys()), list(value)])

    def _attribute(self, value: object, name: str | None) -> str:
        """In torch 2.11, the attribute is a part of the source."""
        return "present" if name is None or hasattr(value, name) else "absent"

    def _tensor(self, value: object, traced: tuple[Dims, Dims] | None) -> str:
        if not isinstance(value, torch.Tensor):
            return "no tensor"
        if value.layout != torch.strided or value.is_nested:
            raise Undescribable("it takes a sparse or a nested tensor")
        layout: list[list[int | None]] = [[*value.shape], [*value.stride()]]
        for numbers, guarded in zip(layout, traced or ()):
            if len(numbers) == len(guarded):
                numbers[:] = [None if x is None else number for number, x in zip(numbers, guarded)]
        # No guard is on the offset, yet `as_strided` is compiled for it.
        offset = None if None in layout[0] else value.storage_offset()
        return f"{layout} {offset} {self._witness.member(tensor_facts(value))}"

    def _subclass(self, value: Any, _: None) -> str:
        return self._witness.whole(value.__tensor_flatten__() if inner_names(value) else None)

    def _result(self, call: FoldedCall, _: None) -> str:
        """Call it here, outside any trace, both when the frame is stored and when it is found."""
        try:
            return self._witness.whole(call.function(*call.args, **dict(call.kwargs)))
        except Undescribable:
            raise
        except Exception as error:
            return type(error).__name__

    def _operator(self, name: OperatorName, _: None) -> str:
        return self._witness.whole(name.load())

    def _memory(self, sources: Sequence[Source | None], held: Sequence[Held]) -> str:
        """Say which inputs of the graph, and which tensors of its layers, share a storage."""
        inputs = [self._sources.value(x) if x and links_of(x) else None for x in sources]
        inputs += [follow(inputs[layer], path) for layer, path in held]
        tensors = [part for x in inputs if isinstance(x, torch.Tensor) for part in plain_tensors(x)]
        first: dict[int | None, int] = {}
        return str([first.setdefault(storage_of(x), at) for at, x in enumerate(tensors)])
