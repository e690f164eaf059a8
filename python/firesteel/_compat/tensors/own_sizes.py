"""Fake tensors for a graph that firesteel writes itself, with symbols that Dynamo never sees."""

from collections.abc import Sequence

import torch
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from .examples import example_size


class OwnSizes:
    """Nothing checks the guards on these symbols, so each must stand for a size of at least 2."""

    def __init__(self) -> None:
        self._symbols = ShapeEnv(duck_shape=False)
        self._twins: dict[object, int | torch.SymInt] = {}
        self._count = 0
        self.mode = FakeTensorMode(shape_env=self._symbols)

    def fresh(self, typical: int) -> int | torch.SymInt:
        self._count += 1
        source, typical = ConstantSource(f"size{self._count}"), max(typical, 2)
        symbol = self._symbols.create_symbol(typical, source, DimDynamic.DYNAMIC)
        return self._symbols.create_symintnode(symbol, hint=typical, source=source)

    def like(self, size: int | torch.SymInt) -> int | torch.SymInt:
        """Give the size that stands for one of another trace."""
        if isinstance(size, int) or size.node.shape_env is self._symbols:
            return size
        if (expression := size.node.expr).is_number:
            return int(expression)
        if expression not in self._twins:
            self._twins[expression] = self.fresh(example_size(size))
        return self._twins[expression]

    def unknown(self, number: object) -> torch.SymInt | torch.SymFloat:
        """Make a number of the same kind, of which nothing is known."""
        with self._symbols.ignore_fresh_unbacked_symbols():
            if isinstance(number, float | torch.SymFloat):
                return self._symbols.create_unbacked_symfloat()
            return self._symbols.create_unbacked_symint()

    def tensor(
        self, sizes: Sequence[int | torch.SymInt], dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        with self.mode:
            return torch.empty(tuple(sizes), dtype=dtype, device=device)
