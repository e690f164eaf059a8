"""Running sums, products and extremes along a dim."""

import torch

from ...ir.math import isnan, where
from ...ir.plan import View
from ..draft import Decline
from ..op import Family, Op
from ..shapes import position_type

lowers = Family()


def _running(name: str, combine: str) -> None:
    @lowers(f"{name}.default")
    def lowering(op: Op, x: View, dim: int, *, dtype: torch.dtype | None = None) -> View:
        result = op.output()
        is_float = result.dtype.is_floating_point
        if result.dtype is torch.bool or (combine == "logaddexp" and not is_float):
            raise Decline
        loop = op.loop(inner=[dim])
        value = loop.read(x, result.dtype)
        if result.dtype is torch.float32 and op.device.type == "cpu":
            value = value.to(torch.float64)  # As ATen does: one long chain of steps drifts.
        return loop.write(loop.scan(combine, value))


_running("cumsum", "add")
_running("cumprod", "mul")
_running("logcumsumexp", "logaddexp")
_running("_logcumsumexp", "logaddexp")


def _running_extreme(name: str, combine: str) -> None:
    @lowers(f"{name}.default")
    def lowering(op: Op, x: View, dim: int) -> tuple[View, View]:
        """Scans for the extreme and its position.

        Among equals, and among NaNs, the last one wins.
        """
        loop = op.loop(x.sizes, inner=[dim])
        value = loop.read(x, torch.uint8 if x.dtype is torch.bool else None)
        extreme = loop.scan(combine, value)
        position = loop.value(loop.index[dim] if x.rank else 0, position_type(loop.row_length))
        leader = loop.scan("maximum", where((value == extreme) | isnan(value), position, 0))
        return loop.write(extreme, 0), loop.write(leader, 1)


_running_extreme("cummax", "maximum")
_running_extreme("cummin", "minimum")
