"""Where a sharded tensor's pieces lie, and a guard against unasked-for communication."""

from .guard import explicit_redistribution
from .mesh import find_mesh, gather_global_shape
from .shards import local_runs, local_shape_and_offset
from .splits import as_size
from .strides import global_shape_and_stride, local_shape_and_stride, local_stride

__all__ = [
    "as_size",
    "explicit_redistribution",
    "find_mesh",
    "gather_global_shape",
    "global_shape_and_stride",
    "local_runs",
    "local_shape_and_offset",
    "local_shape_and_stride",
    "local_stride",
]
