"""The dicts in which a module keeps its parts."""

from torch import Tensor, nn

from ..dynamo.calls import HOOK_TABLES

TABLES = ("_modules", "_parameters", "_buffers", *HOOK_TABLES)


def child_table(module: nn.Module) -> dict[str, nn.Module | None]:
    return vars(module)["_modules"]


def buffer_table(module: nn.Module) -> dict[str, Tensor | None]:
    return vars(module)["_buffers"]


def parameter_table(module: nn.Module) -> dict[str, nn.Parameter | None]:
    return vars(module)["_parameters"]
