"""Fetching the tensors that a linked call's layers hold."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import groupby

from .linked import Hop, LinkedCall

Gather = Callable[[Sequence[object]], list[object]]
Paths = tuple[tuple[Hop, ...], ...]


def gatherer(call: LinkedCall) -> Gather:
    """Make the function from the arguments to a list of them, with the held tensors and no layer.

    Layers that hold alike share one loop, so the source does not grow with the model's depth.
    """
    if not call.held:
        return list
    places: defaultdict[Paths, list[tuple[int, slice]]] = defaultdict(list)
    start = call.argument_count
    for layer, held in groupby(call.held, lambda x: x.layer):
        paths = tuple([x.path for x in held])
        places[paths].append((layer, slice(start, start := start + len(paths))))
    writer = _Writer()
    lines = [f"found = [*args, *{writer.constant((None,) * len(call.held))}]"]
    for paths, layers in places.items():
        lines.append(f"for at, place in {writer.constant(layers)}:")
        lines += ["    part0, found[at] = args[at], None", *writer.fetches(paths)]
    source = "\n    ".join(["def gather(args):", *lines, "return found"])
    exec(compile(source, "<firesteel layers>", "exec"), writer.scope)
    return writer.scope.pop("gather")  # type: ignore[return-value]


class _Writer:
    """Writes Python that holds only names made here. Keys are in its globals."""

    def __init__(self) -> None:
        self.scope: dict[str, object] = {}

    def constant(self, value: object) -> str:
        self.scope[name := f"constant{len(self.scope)}"] = value
        return name

    def fetches(self, paths: Paths) -> list[str]:
        """Take each hop once, however many paths start with it."""
        parts: dict[tuple[str, Hop], str] = {}
        lines, ends = [], []
        for path in paths:
            owner = "part0"
            for hop in path:
                if (owner, hop) not in parts:
                    parts[owner, hop] = name = f"part{len(parts) + 1}"
                    lines.append(f"    {name} = {self._hop(owner, hop)}")
                owner = parts[owner, hop]
            ends.append(owner)
        return [*lines, f"    found[place] = {', '.join(ends)},"]

    def _hop(self, owner: str, hop: Hop) -> str:
        if hop.kind == "item":
            return f"{owner}[{self.constant(hop.key)}]"
        if hop.kind == "attribute":
            return f"{owner}.{hop.key}"
        return f"{self.constant(hop.key.__get__)}({owner})"
