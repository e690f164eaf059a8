"""What is known of a frame's layers, from one attempt at tracing it to the next."""

import logging
from dataclasses import dataclass, field
from typing import NoReturn

from torch import nn

from .._compat.dynamo.reads import Reals
from .._compat.dynamo.trace import Trace, restart
from .._compat.dynamo.variables import Variable
from .groups import Groups

log = logging.getLogger(__name__)

# How many layers of a group may be traced apart from the others. Each costs another attempt.
_MOST_APART = 2


@dataclass(slots=True)
class Frame:
    attempts: object
    plan: Groups = field(default_factory=Groups)
    # The groups whose layers are traced one by one.
    unshared: set[int] = field(default_factory=set)
    # The `id` of each layer that cannot share, in a group whose other layers can.
    apart: set[int] = field(default_factory=set)
    # The groups whose own hooks are traced with the layer, and not around its `forward`.
    hooks_inside: set[int] = field(default_factory=set)
    # The groups whose layers may use their index as a number.
    shows_index: set[int] = field(default_factory=set)
    # Whether layers are taken not to read the lists and dicts in which the model collects tensors.
    hides_collections: bool = True
    is_recording: bool = False
    # False once something has ruled out every cut, for models that are yet to be met too.
    shares: bool = True

    def group_of(self, trace: Trace, module: Variable) -> int | None:
        """Give the group of a module whose call can be shared. Models are met on the way."""
        if self.is_recording or not self.shares or module.source is None:
            return None
        if id(module.value) not in self.plan.seen:
            holders = Reals(trace.tx).along(module.source)
            self.plan.add(next(filter(None, map(_as_model, holders)), (module.value,))[0])
            self.plan.seen.add(id(module.value))
        group = self.plan.group_of.get(id(module.value))
        return None if group in self.unshared or id(module.value) in self.apart else group

    def set_apart(self, layer: nn.Module, reason: str) -> NoReturn:
        """Trace this layer by itself, or all of its group if it is one of many."""
        group, name = self.plan.group_of[id(layer)], type(layer).__name__
        peers = set(map(id, self.plan.groups[group]))
        self.apart.add(id(layer))
        if len(peers & self.apart) > _MOST_APART or len(peers - self.apart) < 2:
            self.give_up({group}, reason)
        log.info("Tracing one %s apart from the others, because %s.", name, reason)
        self.start_again(f"firesteel traces one {name} by itself")

    def give_up(self, groups: set[int], reason: str) -> NoReturn:
        names = ", ".join(sorted({type(self.plan.groups[group][0]).__name__ for group in groups}))
        log.info("Tracing each %s by itself, because %s.", names, reason)
        self.unshared |= groups
        self.start_again(f"firesteel traces each {names} by itself")

    def start_again(self, reason: str) -> NoReturn:
        restart(self.attempts, reason)


def _as_model(holder: object) -> tuple[nn.Module] | None:
    """Take a module, or a plain container of several, for a model. An empty module is false."""
    if isinstance(holder, nn.Module):
        return (holder,)
    if type(holder) in (list, tuple, dict):
        items = holder.values() if isinstance(holder, dict) else holder
        modules = [x for x in items if isinstance(x, nn.Module)]  # type: ignore[attr-defined]
        return (nn.ModuleList(modules),) if len(modules) > 1 else None
    return None
