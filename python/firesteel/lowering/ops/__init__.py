"""The lowerings, a file per family of ops."""

from types import MappingProxyType

from . import (
    activations,
    arithmetic,
    attention,
    average_pooling,
    batch_norm,
    collectives,
    control,
    convolution,
    copies,
    creation,
    custom,
    division,
    flex_attention,
    float8,
    floats,
    functions,
    gathers,
    group_norm,
    joining,
    lengths,
    library,
    likelihood,
    losses,
    max_pooling,
    norms,
    padding,
    products,
    quantization,
    queries,
    random,
    rearranging,
    reductions,
    scans,
    scatters,
    searching,
    slices,
    softmax,
    upsampling,
    user_kernels,
    views,
)
from .foreach import foreach_lowerings

_FAMILIES = (
    activations,
    arithmetic,
    average_pooling,
    batch_norm,
    convolution,
    copies,
    creation,
    division,
    floats,
    functions,
    gathers,
    group_norm,
    joining,
    lengths,
    library,
    likelihood,
    losses,
    max_pooling,
    norms,
    padding,
    products,
    quantization,
    random,
    rearranging,
    reductions,
    scans,
    scatters,
    searching,
    slices,
    softmax,
    upsampling,
    views,
)

_SINGLE = {name: lowering for family in _FAMILIES for name, lowering in family.lowers.items()}

# These apply when kernels can address every tensor that the op takes and returns.
PLAIN_TENSORS = MappingProxyType(_SINGLE | foreach_lowerings(_SINGLE))
# These take over from those when a tensor is not plain, since it may be of a float8 type.
FLOAT8 = MappingProxyType(float8.lowers)
# These also get refs to the tensors that kernels cannot address: complex, sparse and the like.
ANY_TENSORS = MappingProxyType(
    {
        **queries.lowers,
        **library.lowers_any,
        **attention.lowers_any,
        **collectives.lowers,
        **control.lowers,
        **custom.lowers,
        **user_kernels.lowers,
    }
    | flex_attention.lowers
)
