"""A linked call together with its compiled blocks, and the same as it is stored."""

from collections.abc import Callable
from typing import NamedTuple

from ..context.session import Observer, Session
from ..profiling.places import Places, Sites
from ..runtime.linked import LinkedCall
from ..runtime.linked_loading import Run, load_call
from ..runtime.watching import FindWatcher
from ..user_code.witness import Undescribable
from .block import CompiledBlock, StoredBlock, load_block

_ATTRIBUTE = "firesteel_call"


class CompiledCall(NamedTuple):
    call: LinkedCall
    # Each distinct one once.
    blocks: tuple[CompiledBlock, ...]
    # For each use, where in the user's model it stands.
    places: tuple[Places, ...]

    def load(self, observer: Observer | None = None, always_watch: bool = False) -> Run:
        """Make the function that takes the graph's inputs."""

        def watcher(places: Places) -> FindWatcher:
            if observer is None:
                return places.current
            return lambda: observer.watcher(places.current())

        return load_call(self.call, self.blocks, [*map(watcher, self.places)], always_watch)

    def stored(self) -> "StoredCall":
        blocks = tuple(block.stored for block in self.blocks if block.stored is not None)
        if len(blocks) < len(self.blocks):
            raise Undescribable("one of its blocks is not stored")
        plain = {id(x.sites): x.sites for x in self.places}
        plain = {identity: sites.as_text() for identity, sites in plain.items()}
        return StoredCall(self.call, blocks, [(plain[id(x.sites)], x.layer) for x in self.places])


class StoredCall(NamedTuple):
    call: LinkedCall
    blocks: tuple[StoredBlock, ...]
    places: list[tuple[Sites, str | None]]

    def load(self, session: Session) -> CompiledCall:
        blocks = tuple(load_block(block, session) for block in self.blocks)
        return CompiledCall(self.call, blocks, tuple(Places(*place) for place in self.places))


def described_by(run: Run, compiled: CompiledCall | None) -> Run:
    """Note on a function the data that says all that it does, if any does."""
    setattr(run, _ATTRIBUTE, compiled)
    return run


def compiled_call_of(run: Callable[..., object]) -> CompiledCall | None:
    return getattr(run, _ATTRIBUTE, None)
