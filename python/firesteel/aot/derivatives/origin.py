"""What a block's first compile leaves for compiling its derivatives."""

import hashlib
import io
import logging
import pickle
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from ...runtime.linked import SizeSource
from ..entries import Pickler

if TYPE_CHECKING:
    from .blueprint import Blueprint

log = logging.getLogger(__name__)


class Holding(NamedTuple):
    """What each forward call holds on to, beside what it saves. Numbers are inputs' positions."""

    differentiable: tuple[int, ...] = ()
    # Derivatives read these, or values that only these give.
    needed: tuple[int, ...] = ()
    written: frozenset[int] = frozenset()
    # Where an input may be among the saved tensors.
    saved_at: Mapping[int, int] = {}
    symbols: tuple[SizeSource, ...] = ()


class Origin:
    """Its blueprint stays pickled until it is needed, since it names the compiler's classes."""

    def __init__(self, holding: Holding, blueprint: "Blueprint | bytes | str") -> None:
        """A text in the blueprint's place says why there is none."""
        self.holding = holding
        self._blueprint = blueprint
        self._pickled = blueprint if isinstance(blueprint, bytes) else None

    def blueprint(self) -> "Blueprint | str":
        if isinstance(self._blueprint, bytes):
            loaded: Blueprint = pickle.loads(self._blueprint)
            self._blueprint = loaded
        return self._blueprint

    def identity(self) -> bytes | None:
        """Identify it in the disk cache. None unless its block is there."""
        return self._pickled and hashlib.sha256(self._pickled).digest()

    def __reduce__(self) -> tuple[object, ...]:
        if self._pickled is None and not isinstance(self._blueprint, str):
            stream = io.BytesIO()
            try:
                Pickler(stream).dump(self._blueprint)
            except Exception:
                # Users' objects refuse to be pickled with exceptions of every type.
                log.debug("a block is stored without its graph", exc_info=True)
                return Origin, (Holding(), _NOT_STORED)
            self._pickled = stream.getvalue()
        return Origin, (self.holding, self._pickled or self._blueprint)


_NOT_STORED = (
    "its graph cannot be kept in the disk cache, which "
    "`torch.compiler.config.force_disable_caches = True` turns off"
)
