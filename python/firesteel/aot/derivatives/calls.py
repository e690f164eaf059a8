"""What each forward call of a block holds on to, and the way from there to its derivatives."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from ..._compat.aot.differentiable_backward import Gradients
from ..._compat.tensors.autograd_nodes import history_alone
from ..._compat.tensors.examples import version_of
from ...context.session import Session
from .origin import Origin

if TYPE_CHECKING:
    from .table import DerivativeTable


class HeldInputs(NamedTuple):
    """Numbers are the positions of inputs."""

    # Each with its version then.
    values: dict[int, tuple[Tensor, int]]
    # What has the same place in autograd's graph, or its position among the saved tensors.
    places: dict[int, Tensor | int]
    symbols: list[int]


class Derivatives:
    def __init__(self, origin: Origin, session: Session) -> None:
        self._origin, self._session = origin, session
        self._holding = holding = origin.holding
        self._copied = [at for at in holding.needed if at in holding.written]
        self._kept = [at for at in holding.needed if at not in holding.written]

    def before(self, args: Sequence[Any]) -> HeldInputs:
        values = {at: (args[at], version_of(args[at])) for at in self._kept}
        for at in self._copied:
            values[at] = (copy := args[at].clone()), version_of(copy)
        symbols = [
            args[at] if query is None else getattr(args[at], query)(dim)
            for at, query, dim in self._holding.symbols
        ]
        return HeldInputs(values, {}, symbols)

    def after(self, held: HeldInputs, args: Sequence[Any], saved: Sequence[Tensor]) -> None:
        differentiable, _, written, saved_at, _ = self._holding
        values, places, _ = held
        for at in differentiable:
            x = args[at]
            if x.is_leaf:
                # Autograd holds it in any case, unless it needs no gradient after all.
                if x.requires_grad:
                    places[at] = x
                    if at not in written:
                        values[at] = x, version_of(x)
            elif (place := saved_at.get(at, len(saved))) < len(saved) and saved[place] is x:
                places[at] = place
            else:
                places[at] = history_alone(x)

    def backward(
        self, held: HeldInputs, saved: Sequence[Tensor], wanted: Sequence[int], given: Gradients
    ) -> dict[int, Tensor | None]:
        """Give the gradients of the `wanted` inputs, by position."""
        # Only those who take derivatives pay for importing these.
        from .names import input_name
        from .running import History, differentiate

        table, differentiable = self._table, self._holding.differentiable
        values = held.values.items()
        known = {input_name(at): x for at, (x, version) in values if version_of(x) == version}
        known |= {name: x for name, x in zip(table.blueprint.saved, saved, strict=True) if name}
        places = map(held.places.get, differentiable)
        variables = [saved[x] if isinstance(x, int) else x for x in places]
        numbers = [differentiable.index(at) for at in wanted]
        found = differentiate(History(table, held.symbols), known, variables, numbers, given)
        return {differentiable[number]: x for number, x in found.items()}

    @cached_property
    def _table(self) -> "DerivativeTable":
        from .table import DerivativeTable

        return DerivativeTable(self._origin, self._session)
