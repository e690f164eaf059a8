"""The lowerings, a file per family of ops."""

from types import MappingProxyType

from . import (
    activations,
    arithmetic,
    copies,
    creation,
    division,
    functions,
    library,
    norms,
    queries,
    reductions,
    softmax,
    views,
)

_FAMILIES = (
    activations,
    arithmetic,
    copies,
    creation,
    division,
    functions,
    library,
    norms,
    reductions,
    softmax,
    views,
)

# These apply when kernels can address every tensor that the op takes and returns.
PLAIN_TENSORS = MappingProxyType({k: v for family in _FAMILIES for k, v in family.lowers.items()})
# These also get refs to the tensors that kernels cannot address: complex, sparse and the like.
ANY_TENSORS = MappingProxyType({**queries.lowers, **library.lowers_any})
