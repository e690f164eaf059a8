"""The sizes that Dynamo has seen, by which it decides what to make dynamic."""

import copy
import inspect
from typing import Any

from torch._dynamo import config, pgo

from .frames import PendingFrame
from .variables import Translator

_NAMES_CLOSURES = "closure" in inspect.signature(pgo.CodeId.make).parameters


class SeenSizes:
    """Dynamo's record of each input of one frame, as tracing that frame left it."""

    def __init__(self) -> None:
        # By the code that met the input, or None for the frame's own, and by its source's name.
        self._entries: dict[tuple[object, str], Any] = {}

    def note(self, frame: PendingFrame, tx: Translator, name: str, entry: object) -> None:
        owner = None if tx.f_code is frame.code else _id_of(tx.f_code, getattr(tx, "closure", None))
        self._entries[owner, name] = copy.copy(entry)

    @property
    def dynamic_count(self) -> int:
        parts = [part for x in self._entries.values() for part in (x.scalar, x.size, x.stride)]
        flat = [x for part in parts for x in (part if isinstance(part, tuple) else (part,))]
        return flat.count(pgo.auto_dynamic)

    def fit(self, frame: PendingFrame) -> bool:
        """Whether they are as dynamic as Dynamo would now make them. Less would recompile soon."""
        for known, name, entry in self._beside_the_present(frame):
            if config.automatic_dynamic_shapes and name in known:
                merged = copy.copy(known[name])
                merged |= entry
                if merged != entry:
                    return False
        return True

    def tell_dynamo(self, frame: PendingFrame) -> None:
        for known, name, entry in self._beside_the_present(frame):
            known[name] = copy.copy(entry)

    def _beside_the_present(self, frame: PendingFrame) -> list[tuple[dict[str, Any], str, Any]]:
        state: Any = pgo.get_code_state()
        own = _id_of(frame.code, frame.arguments["closure"])
        items = self._entries.items()
        return [(state[owner or own].automatic_dynamic, name, x) for (owner, name), x in items]


def _id_of(code: Any, closure: Any) -> object:
    return pgo.CodeId.make(code, *[closure] * _NAMES_CLOSURES)
