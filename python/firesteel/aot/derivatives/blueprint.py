"""A block as its derivatives are traced from it."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from ..._compat.aot.aot_autograd import Returned
from ..._compat.global_state import TracingModes
from ..._compat.tensors import symbols
from ...context.options import Options
from ..saved import Shrinking
from .listing import Listing
from .names import Name


class TensorInput(NamedTuple):
    sizes: tuple[symbols.Expr | int, ...]
    strides: tuple[symbols.Expr | int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device


class Blueprint(NamedTuple):
    """All that it takes to trace a block again, and to find its saved values in that trace."""

    listing: Listing
    inputs: tuple[TensorInput | symbols.Expr | int, ...]
    # Each with its value in the first trace.
    symbols: Mapping[symbols.Expr, int]
    modes: TracingModes
    options: Options
    # The outputs of its autograd node.
    returned: tuple[Returned, ...]
    saved: tuple[Name | None, ...]
    shrunk: Mapping[Name, Shrinking]
    # A block that is compiled again may save other values, or call other code.
    serial: bytes
