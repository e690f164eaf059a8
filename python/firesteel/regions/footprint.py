"""All by which the trace of a stand-in could tell one layer, or one call, from another.

A stand-in's parts are new objects, so its trace finds that none of them is any other object. That
holds for a real layer as long as the trace comes across none of its parts in another way.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from torch import fx

from .._compat.dynamo.reads import Reads, Real, Reals, node_of
from .._compat.dynamo.variables import Variable
from .._compat.tensors.attributes import PRIVATE_TENSOR_STATE
from .._compat.tensors.examples import example_of
from .anatomy import within
from .groups import Groups
from .stand_in import StandIn
from .values import CannotShare, Values

# Dynamo answers these from a fake tensor, and neither a layer's check nor a call's key has them.
_UNCOMPARED = frozenset(
    {"grad_fn", "is_inference", "output_nr", "grad", "grad_dtype", "retains_grad"}
    | {"const_data_ptr", "data_ptr", "storage", "storage_offset", "untyped_storage"}
    | {"is_pinned", "is_set_to", "is_shared", *PRIVATE_TENSOR_STATE}
    | {"as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter"}
)


@dataclass(frozen=True, slots=True)
class Footprint:
    # The attributes of modules that may have been read.
    names: frozenset[object]
    # The `id` of each module whose attributes were listed, so that all may have been read.
    listed: frozenset[int]
    # Every name by which the code might have asked a tensor for an attribute.
    words: frozenset[str]
    # The `id` of each part of the stand-in that was handled.
    handled: frozenset[int]
    # The objects that were handled and are no part of it.
    others: list[Real]
    # The variables that were reached other than as an argument, by `_identity`.
    reached: dict[int, Variable]

    @property
    def asks_for_leaves(self) -> bool:
        """Whether the trace may have asked a tensor for `is_leaf`, a name that pytrees use too."""
        return "is_leaf" in self.names

    def ties(self, given: Values) -> tuple[int | None, ...]:
        """Which of a call's tensors the trace reaches in another way too."""
        for ref, state in zip(given.refs, given.states):
            if not isinstance(state, int) and _identity(ref) in self.reached:
                raise CannotShare(f"it reaches a {state.cls.__name__} that it is given in two ways")
        return tuple(x if x in self.reached else None for x in map(_identity, given.leaves))


def footprint_of(
    reads: Reads,
    reals: Reals,
    stand_in: StandIn,
    root: Variable,
    looked_up: Collection[str],
    added: Collection[fx.Node],
    plan: Groups,
) -> Footprint:
    """`added` are the nodes of the trace, with those that stand for its arguments."""
    variables = [x for x in reads.variables() if node_of(x) not in added]
    found = reals.of(variables)
    objects = within(real.value for real in found)
    strings = {word for x in objects.values() if type(x) is str for word in x.split(".")}
    words = frozenset(strings | reads.names_in_code())
    names = frozenset({*strings, *looked_up, *reads.names_loaded(root)})

    if not {*plan.group_of, *plan.holders}.isdisjoint(objects):
        raise CannotShare("it refers to the model or to another layer")
    if asked := _UNCOMPARED & names:
        raise CannotShare(f"it may ask a tensor for its {min(map(str, asked))}")
    if "__hash__" in names or _takes_own_address(reads, reals, stand_in):
        raise CannotShare("it depends on the address of a part or of an argument")
    for function, has_constant_arguments in reads.evaluated:
        if not has_constant_arguments or not stand_in.own.isdisjoint(within([function])):
            raise CannotShare("it takes a result for a constant that may differ between layers")
    return Footprint(
        names=names,
        listed=frozenset(id(x) for x in stand_in.modules if id(vars(x)) in objects),
        words=words,
        handled=frozenset(stand_in.own.intersection(objects)),
        others=found,
        reached={_identity(variable): variable for variable in variables},
    )


def _takes_own_address(reads: Reads, reals: Reals, stand_in: StandIn) -> bool:
    found = [*filter(None, map(reals.at, reads.guarded_by_identity()))]
    for variable in reads.addressed:
        if node_of(variable) is not None or not (real := reals.of([variable])):
            return True
        found += real
    return not stand_in.own.isdisjoint(within(real.value for real in found))


def of_types(
    reals: Sequence[Real], types: Collection[type], own: Collection[int] = ()
) -> list[Real]:
    """Those that are or hold an object of one of these types, other than the `own` ones."""
    return [
        real
        for real in reals
        if any(type(x) in types and id(x) not in own for x in within([real.value]).values())
    ]


def _identity(variable: Variable) -> int:
    """Dynamo takes tensors for the same object if they have the same fake tensor."""
    node = node_of(variable)
    return id(variable if node is None else example_of(node))
