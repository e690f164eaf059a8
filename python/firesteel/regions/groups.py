"""Which modules of a model are its repeated layers."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from torch import nn

from .._compat.modules.tables import child_table, parameter_table


@dataclass(slots=True)
class Groups:
    """The layers of some models, by `id`. A group is built alike, which does not make it equal."""

    group_of: dict[int, int] = field(default_factory=dict)
    groups: dict[int, list[nn.Module]] = field(default_factory=dict)
    # The modules that hold a layer, at any depth.
    holders: dict[int, nn.Module] = field(default_factory=dict)
    # All the modules of those models.
    seen: set[int] = field(default_factory=set)

    def add(self, model: nn.Module) -> None:
        """Add a model's layers, less those of the models that are known."""
        groups, parent_of = _find_layers(model)
        for found in groups:
            if layers := [layer for layer in found if id(layer) not in self.seen]:
                self.group_of |= dict.fromkeys(map(id, layers), len(self.groups))
                self.groups[len(self.groups)] = layers
            for module in layers:
                while id(module) in parent_of and id(parent_of[id(module)]) not in self.holders:
                    module = parent_of[id(module)]
                    self.holders[id(module)] = module
        self.seen.update(map(id, nn.Module.modules(model)))


def layer_ids(model: nn.Module) -> list[int]:
    return [id(layer) for layers in _find_layers(model)[0] for layer in layers]


def _find_layers(model: nn.Module) -> tuple[list[list[nn.Module]], dict[int, nn.Module]]:
    """Pick the outermost modules that repeat, unless the repeats inside them save more.

    It gives the groups, and the parent of each module on the way to them.
    """
    builds = _Builds(model)
    everywhere = Counter(builds.kind[id(module)] for module in builds.occurrences)
    found: dict[int, list[tuple[nn.Module, nn.Module]]] = defaultdict(list)
    parent_of: dict[int, nn.Module] = {}
    todo = [model]
    while todo:
        parent = todo.pop()
        for child in _children(parent):
            kind = builds.kind[id(child)]
            first_visit = id(child) not in parent_of
            parent_of[id(child)] = parent
            copies = everywhere[kind]
            traced_once_each = copies * builds.size_with_sharing[kind]
            if copies > 1 and _is_layer(child, parent) and builds.size[kind] <= traced_once_each:
                found[kind].append((child, parent))
            elif first_visit:
                todo.append(child)

    groups = [
        [layer for layer, _ in places]
        for places in found.values()
        # A pair that only happens to match, in two corners of the model, is not worth a cut.
        if len(places) > 2 or (len(places) == 2 and places[0][1] is places[1][1])
    ]
    return groups, parent_of


def _children(module: nn.Module) -> list[nn.Module]:
    """Unlike `children()`, this lists a module that is held twice twice."""
    return [child for child in child_table(module).values() if child is not None]


def _is_layer(module: nn.Module, parent: nn.Module) -> bool:
    """A lone Linear or norm is left to fuse with its neighbours."""
    if isinstance(module, (nn.ModuleList, nn.ModuleDict)):
        return False
    is_builtin = any(
        cls is not nn.Module and cls.__module__.startswith("torch.nn.")
        for cls in type(module).__mro__
    )
    # A norm that holds its activation is still a lone norm.
    parts = [x for x in _children(module) if not is_builtin or _children(x) or parameter_table(x)]
    if parts:
        return True
    in_stack = isinstance(parent, (nn.ModuleList, nn.ModuleDict, nn.Sequential))
    return in_stack and not is_builtin and bool(parameter_table(module))


class _Builds:
    """Numbers the modules so that those of one class, with the same parts, get the same kind."""

    def __init__(self, model: nn.Module) -> None:
        self.kind: dict[int, int] = {}
        self.occurrences: list[nn.Module] = []
        # How many modules Dynamo traces for a kind, without and with sharing inside it.
        self.size: list[int] = []
        self.size_with_sharing: list[int] = []
        self._kinds: dict[object, int] = {}
        entered = {id(model)}
        todo = [(model, iter(_children(model)))]
        while todo:
            child = next(todo[-1][1], None)
            if child is None:
                self._number(todo.pop()[0])
                continue
            self.occurrences.append(child)
            if id(child) not in entered:
                entered.add(id(child))
                todo.append((child, iter(_children(child))))

    def _number(self, module: nn.Module) -> None:
        # A child that is not numbered yet is an ancestor too.
        children = [child for child in _children(module) if id(child) in self.kind]
        kinds = [self.kind[id(child)] for child in children]
        shapes = tuple(
            None if weight is None or nn.parameter.is_lazy(weight) else weight.shape
            for weight in parameter_table(module).values()
        )
        build = (type(module), tuple(kinds), shapes)
        self.kind[id(module)] = self._kinds.setdefault(build, len(self._kinds))
        if len(self._kinds) > len(self.size):
            self.size.append(1 + sum(self.size[kind] for kind in kinds))
            shared = {kind for child, kind in zip(children, kinds) if _is_layer(child, module)}
            traced = [*shared, *(kind for kind in kinds if kind not in shared)]
            self.size_with_sharing.append(1 + sum(self.size_with_sharing[k] for k in traced))
