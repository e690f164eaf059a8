"""What a stretch of a Dynamo trace comes across.

Guards do not tell: Dynamo leaves some values unguarded, and guards each of the others only once.
But whatever traced code handles passes over the stack.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import fx
from torch._dynamo import guards, variables
from torch._guards import ChainedSource, Source

from ..patches import Patch
from ..tensors.examples import example_of, inner_values
from . import attribute_memo
from .effects import variables_within
from .variables import Variable

# The fields in which a source names an attribute or an item.
_KEYS = ("member", "index")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")


class Real(NamedTuple):
    """An object from outside the trace, and how the frame gets to it, if Dynamo knows."""

    value: object
    source: Source | None


class Reals:
    """Finds the objects that variables stand for."""

    def __init__(self, tx: Any) -> None:
        frame = tx.output.root_tx
        self._graph = tx.output.graph
        self._scope = {"G": frame.f_globals, "L": frame.f_locals}
        self._helpers = dict(guards._get_closure_vars())
        self._cache: Any = weakref.WeakKeyDictionary()

    def at(self, source: Source) -> Real | None:
        try:
            return Real(source.get_value(self._scope, self._helpers, self._cache), source)
        except Exception:
            return None  # It names global state, or what the frame has yet to compute.

    def along(self, source: Source) -> list[object]:
        """List the objects on the way from a local or a global to a source."""
        return [real.value for link in _chain_of(source)[::-1] if (real := self.at(link))]

    def of(self, found: Sequence[Variable]) -> list[Real]:
        # An op may return its very input, as `contiguous` does.
        inputs = {id(example_of(x)): x for x in self._graph.find_nodes(op="placeholder")}
        reals = []
        for variable in found:
            source, fields = variable.source, vars(variable)
            if (node := node_of(variable)) is not None and id(example_of(node)) in inputs:
                argument = inputs[id(example_of(node))].meta.get("grapharg")
                source = getattr(argument, "source", source)
            if source is not None and (real := self.at(source)) is not None:
                reals.append(real)
            else:
                reals += [Real(fields[name], None) for name in ("value", "fn") if name in fields]
        return reals


def node_of(variable: Variable) -> fx.Node | None:
    """The node of a tensor."""
    is_tensor = issubclass(type(variable), variables.TensorVariable)
    return variable.as_proxy().node if is_tensor else None


class Reads:
    """What the code handles while `noting`, and the guards that are installed from now on."""

    def __init__(self, tx: Any) -> None:
        self._tx = tx
        self._output = tx.output
        self._earlier = set(map(id, tx.output.guards))
        self._handled: dict[int, Variable] = {}
        self._codes: dict[int, Any] = {}
        self._loaded: set[str] = set()
        # What `id` and `hash` were given.
        self.addressed: list[Variable] = []
        # Each function that Dynamo ran for its result, and whether all arguments were constants.
        self.evaluated: list[tuple[Callable[..., object], bool]] = []

    @contextmanager
    def noting(self) -> Iterator[None]:
        attribute_memo.forget(self._tx)
        handled, codes, loaded = self._handled, self._codes, self._loaded
        push = Patch.PUSH.current()

        def noting_push(tx: Any, variable: Variable) -> None:
            handled[id(variable)] = variable
            codes[id(tx.f_code)] = tx.f_code
            if tx.current_instruction.opname in _ATTRIBUTE_LOADS:
                loaded.add(tx.current_instruction.argval)
            push(tx, variable)

        def evaluate(original: Any, tx: Any, fn: Any, name: str, args: Any, kwargs: Any) -> Any:
            given = [*args, *kwargs.values()]
            are_constants = all(isinstance(x, variables.ConstantVariable) for x in given)
            self.evaluated.append((fn, are_constants))
            return original(tx, fn, name, args, kwargs)

        def call_builtin(original: Any, builtin: Variable, tx: Any, args: Any, kwargs: Any) -> Any:
            if builtin.fn is id or builtin.fn is hash:
                self.addressed += [arg.realize() for arg in args]
            return original(builtin, tx, args, kwargs)

        with (
            Patch.BUILTIN_CALL.around(call_builtin),
            Patch.PUSH.to(noting_push),
            Patch.CONSTANT_RESULT.around(evaluate),
        ):
            yield

    def variables(self) -> list[Variable]:
        """Those that were handled, and those in them that no real object shows."""
        return variables_within(self._tx, self._handled.values())

    def names_in_code(self) -> set[str]:
        """Those in every function that was entered, on whichever branch."""
        return {name for code in self._codes.values() for name in code.co_names}

    def names_loaded(self, root: Variable) -> set[object]:
        """The attributes that code has loaded, and those guarded on the way down from `root`."""
        base = _chain_of(root.source)[-1]
        names: set[object] = {*self._loaded}
        for guard in self._guards():
            *links, start = _chain_of(guard.originating_source)
            if start == base:
                names.update(getattr(link, key, None) for link in links for key in _KEYS)
        return names

    def guarded_by_identity(self) -> list[Source]:
        return [x.originating_source for x in self._guards() if x.create_fn_name() == "ID_MATCH"]

    def drop_tensor_guards(self, inputs: Sequence[fx.Node]) -> bool:
        """Stop guarding these inputs. False if more than a plain tensor's metadata was read."""
        sources = {node.meta["grapharg"].source for node in inputs}
        plain_sources = {
            node.meta["grapharg"].source
            for node in inputs
            if inner_values(example_of(node)) is None
        }
        plain = True
        for guard in self._guards():
            source, kind = guard.originating_source, guard.create_fn_name()
            if source in sources and kind == "TENSOR_MATCH":
                self._output.guards.inner.remove(guard)
            elif source in plain_sources:
                plain &= kind in ("TYPE_MATCH", "NOT_NONE_MATCH")
            else:
                plain &= plain_sources.isdisjoint(_chain_of(source))
        tracked = self._output.tracked_fakes
        tracked[:] = [fake for fake in tracked if fake.source not in sources]
        return plain

    def _guards(self) -> list[Any]:
        return [guard for guard in self._output.guards if id(guard) not in self._earlier]


def _chain_of(source: Any) -> list[Any]:
    """A source, the one that it is taken from, and so on to a local or a global."""
    chain = [source]
    while isinstance(chain[-1], ChainedSource):
        chain.append(chain[-1].base)
    return chain
