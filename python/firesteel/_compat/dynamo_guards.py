"""What a stretch of a Dynamo trace has read, and guards of our own."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import fx
from torch._dynamo import guards
from torch._guards import ChainedSource

from .dynamo_calls import Variable

# The fields in which a source names an attribute or an item.
_KEYS = ("member", "index")
# Dynamo answers these from a fake tensor, and leaves no node or guard to show that it did.
_HISTORY = frozenset({"_base", "_is_view", "_version", "grad_fn", "is_inference", "is_leaf"})


class Reads:
    """The guards that are installed from now on. Dynamo guards whatever it depends on."""

    def __init__(self, tx: Any) -> None:
        self._output = tx.output
        self._earlier = set(map(id, tx.output.guards))
        self._code = tx.output.tracing_context.traced_code
        # Dynamo does not list the same code twice in a row.
        self._earlier_code = len(self._code) - 1

    def _guards(self) -> list[Any]:
        return [guard for guard in self._output.guards if id(guard) not in self._earlier]

    def names_under(self, root: Variable) -> set[object]:
        """Every attribute name and key on the way from `root` to something that was read."""
        base = _chain_of(root.source)[-1]
        names: set[object] = set()
        for guard in self._guards():
            *links, start = _chain_of(guard.originating_source)
            if start == base:
                names.update(getattr(link, key, None) for link in links for key in _KEYS)
        return names

    def values(self) -> Iterator[tuple[object, bool]]:
        """Each object that was read, and whether its identity mattered."""
        frame = self._output.root_tx
        scope = {"G": frame.f_globals, "L": frame.f_locals}
        helpers = dict(guards._get_closure_vars())
        cache: Any = weakref.WeakKeyDictionary()
        for guard in self._guards():
            try:
                value = guard.originating_source.get_value(scope, helpers, cache)
            except Exception:
                continue  # A guard on global state, which names no object.
            yield value, guard.create_fn_name() == "ID_MATCH"

    def may_ask_for_history(self) -> bool:
        """Whether the code that was traced names a property of how a tensor was made."""
        return any(_HISTORY.intersection(x.co_names) for x in self._code[self._earlier_code :])

    def drop_tensor_guards(self, inputs: Sequence[fx.Node]) -> bool:
        """Stop guarding these inputs. False if more than their metadata was read."""
        sources = {node.meta["grapharg"].source for node in inputs}
        plain = True
        for guard in self._guards():
            source, kind = guard.originating_source, guard.create_fn_name()
            if source in sources and kind == "TENSOR_MATCH":
                self._output.guards.inner.remove(guard)
            elif source in sources:
                plain &= kind in ("TYPE_MATCH", "NOT_NONE_MATCH")
            else:
                plain &= sources.isdisjoint(_chain_of(source))
        tracked = self._output.tracked_fakes
        tracked[:] = [fake for fake in tracked if fake.source not in sources]
        return plain


def _chain_of(source: Any) -> list[Any]:
    """A source, the one that it is taken from, and so on to a local or a global."""
    chain = [source]
    while isinstance(chain[-1], ChainedSource):
        chain.append(chain[-1].base)
    return chain


class Checks:
    """Predicates on objects of the frame, all of which must hold for its code to run."""

    def __init__(self) -> None:
        self._checks: list[tuple[str, Callable[[Any], bool], str]] = []

    def add(self, variable: Variable, predicate: Callable[[Any], bool], meaning: str) -> None:
        if not self._checks:
            guards.install_guard(variable.source.make_guard(_builder_of(self._checks)))
        self._checks.append((variable.source.name, predicate, meaning))


def _builder_of(checks: list[tuple[str, Callable[[Any], bool], str]]) -> Callable[..., None]:
    def LAYERS_MATCH(builder: Any, guard: Any) -> None:
        # At the root, because Dynamo skips a subtree of guards whose dicts have not changed.
        scope = dict(guards._get_closure_vars())
        names: dict[int, str] = {}
        code = []
        for expression, predicate, _ in checks:
            name = names.setdefault(id(predicate), f"___layer_check{len(names)}")
            scope[name] = predicate
            code.append(f"{name}({expression})")
        meanings = sorted({meaning for _, _, meaning in checks})
        builder.add_python_lambda_leaf_guard_to_root(code, meanings, closure_vars=scope)

    return LAYERS_MATCH
