"""Importing this adds firesteel to Accelerate's closed list of backends, which `Trainer` uses."""

import sys
from typing import Any

_NAME = "FIRESTEEL"


def _add_to(backends: Any) -> None:
    member = str.__new__(backends, _NAME)
    vars(member).update(_name_=_NAME, _value_=_NAME)
    # An enum asks this about a value that it does not list.
    backends._missing_ = classmethod(lambda _, value: member if value == _NAME else None)


_add_to(sys.modules["accelerate.utils.dataclasses"].DynamoBackend)
