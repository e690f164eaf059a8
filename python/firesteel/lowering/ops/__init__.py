"""The lowerings. Each file here is a family of ops, and files them in `lowers` or `lowers_any`."""

import importlib
import pkgutil
from collections.abc import Iterable
from types import MappingProxyType

from ..op import Lowering
from .foreach import foreach_lowerings

# For these families, `lowers` means `lowers_any`.
_TAKE_ANY = ("collectives", "control", "custom", "flex_attention", "queries", "user_kernels")
# These families are for tensors that are not plain.
_TAKE_OTHERS = ("complex", "float8")
# `library` comes first, so that another family may take one of its ops over.
_FAMILIES = dict.fromkeys(["library", *[found.name for found in pkgutil.iter_modules(__path__)]])


def _gathered(families: Iterable[str], table: str = "lowers") -> dict[str, Lowering]:
    modules = [importlib.import_module(f"{__name__}.{family}") for family in families]
    return {name: found for module in modules for name, found in getattr(module, table, {}).items()}


_SINGLE = _gathered(family for family in _FAMILIES if family not in (*_TAKE_ANY, *_TAKE_OTHERS))

# These apply when kernels can address every tensor that the op takes and returns.
PLAIN_TENSORS = MappingProxyType(_SINGLE | foreach_lowerings(_SINGLE))
# These take over from those when a tensor is not plain, since it may be complex or float8.
OTHER_TENSORS = MappingProxyType(_gathered(_TAKE_OTHERS))
# These also get refs to the tensors that kernels cannot address: complex, sparse and the like.
ANY_TENSORS = MappingProxyType(_gathered(_FAMILIES, "lowers_any") | _gathered(_TAKE_ANY))
