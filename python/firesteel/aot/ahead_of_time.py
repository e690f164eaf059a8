"""A compiled call in the form that torch's `aot_compile` can write and read."""

import io
import pickle
from collections.abc import Sequence

from .._compat.dynamo.ahead_of_time import SerializableCallable
from ..cache.key import PARTS, Keyed, KeyInputs
from ..context.session import Session
from ..errors import CompileError
from ..runtime.linked_loading import Run
from ..user_code.witness import Undescribable
from .call import CompiledCall
from .entries import Pickler


def _platform() -> dict[str, str]:
    """Reads the parts of a cache key that any stored code depends on."""
    request = KeyInputs([], None, None)
    return {part.name: repr(part.read(request)) for part in PARTS if Keyed.GPU_BINARY in part.keys}


class StorableCall(SerializableCallable):
    def __init__(self, run: Run, compiled: CompiledCall | None) -> None:
        self._run, self._compiled = run, compiled

    def __call__(self, *args: object) -> Sequence[object]:
        return self._run(*args)

    @classmethod
    def serialize_compile_artifacts(cls, fn: "StorableCall") -> bytes:
        stream = io.BytesIO()
        try:
            if fn._compiled is None:
                raise Undescribable("it does more than run its blocks")
            for part in (_platform(), fn._compiled.stored()):
                Pickler(stream).dump(part)
        except Undescribable as reason:
            raise CompileError(
                f"firesteel cannot write this compiled function, because {reason}. "
                "TORCH_LOGS=+firesteel says what keeps a block out of the disk cache."
            ) from None
        return stream.getvalue()

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> "StorableCall":
        stream = io.BytesIO(data)
        theirs = pickle.load(stream)
        if changed := [name for name, own in _platform().items() if theirs.get(name) != own]:
            raise RuntimeError(
                f"This function was compiled with another {' and '.join(changed)}. Compile it "
                "again, or use firesteel.save, whose files run with other versions and machines."
            )
        compiled = pickle.load(stream).load(Session())
        return cls(compiled.load(), compiled)
