"""The changes to Python objects that a Dynamo trace has yet to apply."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NoReturn

from torch._dynamo import variables
from torch._dynamo.source import AttrSource

from .variables import Variable

# Variables that hold no other variable worth following.
_LEAVES = (variables.TensorVariable, variables.SymNodeVariable, variables.ConstantVariable)
_COLLECTIONS = (variables.ListVariable, variables.ConstDictVariable)
_PLAIN_OBJECT = variables.UserDefinedObjectVariable
# Fields that Dynamo fills in when an object is merely read.
_CACHES = {
    "dict_vt",
    "source",
    "cls_source",
    "mutation_type",
    "_looked_up_attrs",
    "_subobj_from_class",
}


@dataclass(frozen=True, slots=True)
class Effects:
    """Two of these are equal only if nothing that outside code can reach changed in between."""

    digest: tuple[int, ...]
    # The `id` of each real object that no longer shows the state the trace gives it.
    stale: frozenset[int] = field(compare=False)
    # Keeps the addresses in `digest` from being used again.
    variables: list[Variable] = field(compare=False, repr=False)


def pending_effects(tx: Any, roots: Iterable[Variable], ignored: Collection[int]) -> Effects:
    """Digest every changed object from outside the trace, `roots`, and what these hold.

    `ignored` has the `id` of the variables to leave out.
    """
    output = tx.output
    effects = output.side_effects
    changed = {
        address: variable
        for address, variable in effects.id_to_variable.items()
        if variable.source is not None and _is_changed(effects, variable)
    }
    deferred = (
        output.random_calls,
        output.backward_state,
        output.pregraph_bytecode,
        output.root_tx.debug_locals,
        tx.debug_locals,
        effects.tensor_hooks,
        getattr(output, "leaf_var_creation_order", ()),
    )
    digest = [sum(map(len, deferred))]
    seen: dict[int, Variable] = {}
    opened = set(map(id, changed.values()))
    todo: list[Any] = [*changed.values(), *roots]
    while todo:
        item = todo.pop()
        if isinstance(item, (list, tuple)):
            digest.append(len(item))
            todo.extend(item)
        elif isinstance(item, dict):
            todo.append(_keys_and_values(item))
        elif isinstance(item, (int, str)):
            digest.append(hash(item))
        elif _is_flag(item):  # A context manager may set it back to an equal of what it was.
            digest.append(id(item.value))
        elif issubclass(type(item), variables.VariableTracker) and id(item) not in ignored:
            digest.append(id(item))
            if id(item) in seen:
                continue
            seen[id(item)] = item
            if item.source is not None and id(item) not in opened:
                continue  # Unchanged, so it is as the real object shows.
            todo += _fields(effects, item)
    return Effects(tuple(digest), frozenset(changed), list(seen.values()))


def _is_flag(item: Any) -> bool:
    is_constant = issubclass(type(item), variables.ConstantVariable)
    return is_constant and (item.value is None or type(item.value) is bool)


class Collections:
    """The lists and dicts of tensors among some variables. Hiding shows that code needs none."""

    def __init__(self, found: Iterable[Variable], kept: Iterable[Variable]) -> None:
        exempt = set(map(id, kept))
        self._variables = [x for x in found if id(x) not in exempt and _holds_only_tensors(x)]
        self.identities = frozenset(map(id, self._variables))
        self.were_used = False

    @contextmanager
    def hidden(self) -> Iterator[None]:
        def use(*_: object) -> NoReturn:
            self.were_used = True
            raise TypeError("a hidden collection is used")

        uses = ("__getattr__", "__iter__", "__len__", "__getitem__", "__setitem__", "__delitem__")
        operators = ("__add__", "__radd__", "__iadd__", "__mul__", "__eq__", "__reversed__")
        tripwire = type("Tripwire", (), dict.fromkeys((*uses, *operators), use))()
        items = [x.items for x in self._variables]
        for variable in self._variables:
            variable.items = tripwire
        try:
            yield
        finally:
            for variable, own in zip(self._variables, items):
                self.were_used |= variable.items is not tripwire
                variable.items = own


def _holds_only_tensors(variable: Variable) -> bool:
    if type(variable) not in _COLLECTIONS:
        return False
    items = variable.items
    if isinstance(items, dict):
        if not items:  # It is more likely a table of settings, which a layer's hooks look into.
            return False
        items = items.values()
    return all(issubclass(type(item), variables.TensorVariable) for item in items)


def variables_within(tx: Any, roots: Iterable[Variable]) -> list[Variable]:
    """These variables, and those that they hold where no real object shows the same."""
    effects = tx.output.side_effects
    seen: dict[int, Variable] = {}
    todo: list[Any] = list(roots)
    while todo:
        item = todo.pop()
        if isinstance(item, (list, tuple)):
            todo += item
        elif isinstance(item, dict):
            todo += _keys_and_values(item)
        elif issubclass(type(item), variables.VariableTracker):
            item = item.unwrap()
            if id(item) not in seen:
                seen[id(item)] = item
                if item.source is None or _is_changed(effects, item):
                    todo += _fields(effects, item)
    return list(seen.values())


def _keys_and_values(items: dict[Any, Any]) -> list[object]:
    return [*(getattr(key, "vt", key) for key in items), *items.values()]


def _fields(effects: Any, variable: Variable) -> list[object]:
    fields: list[object] = [_stored(effects, variable)]
    if not issubclass(type(variable), _LEAVES):
        hidden = variable._nonvar_fields | _CACHES
        fields += [value for name, value in vars(variable).items() if name not in hidden]
    return fields


def _is_changed(effects: Any, variable: Variable) -> bool:
    mutation = variable.mutation_type
    if mutation is None or type(mutation).__name__.endswith("New"):
        return False
    if effects.store_attr_mutations.get(variable) and not _stored(effects, variable):
        # Its attributes were put back, and a plain object has nothing else to change.
        cls: Any = type(variable.value)
        return cls.__new__ is not object.__new__
    return effects.is_modified(variable)


def _stored(effects: Any, variable: Variable) -> dict[str, Variable]:
    """The attributes that were set, less those that were set back, as by a context manager."""
    stored = effects.store_attr_mutations.get(variable, {})
    if not stored or variable.source is None or type(variable) is not _PLAIN_OBJECT:
        return stored
    real = getattr(variable.value, "__dict__", {})
    return {
        name: value
        for name, value in stored.items()
        if name not in real or not _stands_for(value, real[name], AttrSource(variable.source, name))
    }


def _stands_for(variable: Variable, real: object, source: AttrSource) -> bool:
    if variable.source == source:
        return True
    is_constant = issubclass(type(variable), variables.ConstantVariable)
    return is_constant and variable.value is real
