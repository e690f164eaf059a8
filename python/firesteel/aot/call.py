"""A linked call together with its compiled blocks."""

from typing import NamedTuple

from ..context.session import Observer
from ..profiling.places import Places
from ..runtime.linked import LinkedCall
from ..runtime.linked_loading import Run, load_call
from ..runtime.watching import FindWatcher
from .block import CompiledBlock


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
