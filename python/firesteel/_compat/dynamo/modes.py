"""The nodes that Dynamo writes for grad mode, autocast and the choice of attention kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import grad_mode
from torch.nn import attention

_EXITS: dict[Callable[..., Any], Callable[..., Any]] = {
    torch.amp._enter_autocast: torch.amp._exit_autocast,
    grad_mode._enter_inference_mode: grad_mode._exit_inference_mode,
}
MODE_SWITCHES: frozenset[Any] = frozenset(
    {
        torch._C._set_grad_enabled,
        attention._backend_from_string,
        attention._sdpa_kernel,
        *_EXITS,
        *_EXITS.values(),
    }
)
# Nodes that touch no tensor, and yet switch nothing.
CHECKS: frozenset[Any] = frozenset(
    {
        torch._C._log_api_usage_once,
        torch._assert,
        torch._check,
        torch.ops.aten._assert_scalar.default,
        torch.ops.aten.sym_constrain_range_for_size.default,
    }
)


class Switchboard:
    """Runs those nodes. If an error cuts them short, it undoes them as `with` would have."""

    def __init__(self) -> None:
        self._undo: list[tuple[Callable[..., Any], Any]] = []

    def __enter__(self) -> "Switchboard":
        return self

    def run(self, switch: Callable[..., Any], *args: Any) -> Any:
        if switch is torch._C._set_grad_enabled:
            self._undo.append((switch, torch.is_grad_enabled()))
        elif switch is attention._sdpa_kernel:
            self._undo.append((switch, attention._cur_sdpa_kernel_backends()))
        elif switch in _EXITS.values():
            self._undo.remove((switch, args[0]))
        result = switch(*args)
        if switch in _EXITS:
            self._undo.append((_EXITS[switch], result))
        return result

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error is not None:
            for switch, earlier in reversed(self._undo):
                switch(earlier)
