"""The options that `torch.compile` was given."""

import inspect
from collections.abc import Mapping

from torch._dynamo.eval_frame import OptimizedModule


def options_of(compiled: object) -> Mapping[str, object]:
    """Read them from a compiled module or function. Anything else has none."""
    context: object = None
    if isinstance(compiled, OptimizedModule):
        context = compiled.dynamo_ctx
    elif inspect.isfunction(compiled) and hasattr(compiled, "_torchdynamo_orig_callable"):
        context = inspect.getclosurevars(compiled).nonlocals.get("self")
    backend = getattr(context, "callback", None)
    while inner := getattr(backend, "_torchdynamo_orig_backend", None):
        backend = inner
    return getattr(backend, "kwargs", {}).get("options") or {}
