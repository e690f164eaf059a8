"""The lowerings, a file per family of ops."""

from types import MappingProxyType

from . import (
    activations,
    arithmetic,
    average_pooling,
    copies,
    creation,
    division,
    functions,
    gathers,
    joining,
    library,
    likelihood,
    max_pooling,
    norms,
    padding,
    queries,
    random,
    rearranging,
    reductions,
    scans,
    scatters,
    slices,
    softmax,
    views,
)

_FAMILIES = (
    activations,
    arithmetic,
    average_pooling,
    copies,
    creation,
    division,
    functions,
    gathers,
    joining,
    library,
    likelihood,
    max_pooling,
    norms,
    padding,
    random,
    rearranging,
    reductions,
    scans,
    scatters,
    slices,
    softmax,
    views,
)

# These apply when kernels can address every tensor that the op takes and returns.
PLAIN_TENSORS = MappingProxyType({k: v for family in _FAMILIES for k, v in family.lowers.items()})
# These also get refs to the tensors that kernels cannot address: complex, sparse and the like.
ANY_TENSORS = MappingProxyType({**queries.lowers, **library.lowers_any})
