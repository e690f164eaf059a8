"""Noting which attributes of some modules are looked up, by Dynamo or by code that it runs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn


@contextmanager
def lookups_in(modules: Sequence[nn.Module]) -> Iterator[set[str]]:
    """Python compares a name with the key that it finds, so a key can tell when it is asked for."""
    found: set[str] = set()

    class Name(str):
        __slots__ = ()
        __hash__ = str.__hash__

        def __eq__(self, other: object) -> bool:
            found.add(str(self))
            return str.__eq__(self, other)

    for module in modules:
        noting = _Attributes({Name(name): value for name, value in vars(module).items()})
        object.__setattr__(module, "__dict__", noting)
    try:
        yield found
    finally:
        for module in modules:
            object.__setattr__(module, "__dict__", dict(vars(module).items()))


class _Attributes(dict[str, Any]):
    """Lists its keys as plain strings, the only kind that Dynamo takes."""

    def __iter__(self) -> Iterator[str]:
        return map(str, super().__iter__())

    def keys(self) -> Any:
        return dict.fromkeys(self).keys()

    def items(self) -> Any:
        return dict(zip(self, self.values())).items()
