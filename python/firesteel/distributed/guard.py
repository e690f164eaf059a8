"""Making DTensor's implicit redistributions an error or a warning."""

import sys
import traceback
import warnings
from contextlib import AbstractContextManager
from typing import Literal

from .._compat.distributed.redistribution import Redistribution, listening
from ..user_code.frames import is_users_file


def explicit_redistribution(
    enable: bool = True, strict: bool = False, mode: Literal["raise", "warn"] = "raise"
) -> AbstractContextManager[None]:
    """Within this context, raise or warn when an op has to redistribute its inputs.

    Only moves that communicate count, unless `strict`. Calls to `redistribute` always pass. The
    innermost guard of the thread decides, so `enable=False` exempts a region.
    """
    if mode not in ("raise", "warn"):
        raise ValueError(f"The guard's mode is 'raise' or 'warn', not {mode!r}.")

    def judge(move: Redistribution) -> None:
        if not (strict or move.communicates):
            return
        message = (
            f"{move.op} implicitly redistributes a tensor from {list(move.source)} to "
            f"{list(move.target)}. Call redistribute() on it first, or change its placements."
        )
        if mode == "raise":
            raise RuntimeError(message)
        warnings.warn(message, stacklevel=_levels_to_user())

    return listening(judge if enable else None)


def _levels_to_user() -> int:
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return next((i for i, file in enumerate(files, 1) if is_users_file(file)), 1)
