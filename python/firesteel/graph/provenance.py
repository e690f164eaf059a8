"""Which module and which line of the user's code a node came from."""

import copy
import itertools
import re
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule, Node

from .._compat.aot.partition import PLACEMENT_KEYS
from .._core.graph import copy_forward_origins
from ..user_code.frames import is_users_file

# A file's name may span lines.
_FRAME = re.compile(r'^ {0,2}File "((?s:.*?))", line (\d+), in (.*)(?:\n {4}(.*))?', re.MULTILINE)
# What is left of Dynamo's `L['self']._modules['layers'][0]` once its punctuation is dropped.
_PATH_SYNTAX = re.compile(r"^(?:getattr\()*[LG](?=\[)|\._modules(?=\[)")
# A name in quotes, or one from which Dynamo has taken them. Both have Python's escapes.
_PATH_PART = re.compile(
    r"""(['"])((?:\\.|[^\\])*?)\1|([^.,'"\[\]() ](?:[^.,'"\[\]()]|\([^.,'"()]+\))*)"""
)


@dataclass(frozen=True, slots=True)
class Origin:
    """Where an op was written. What is unknown is empty."""

    # As in `named_modules()`. A module that is not under `self` starts with its variable's name.
    module: str = ""
    file: str = ""
    line: int = 0
    function: str = ""
    source: str = ""
    # The op computes gradients, and the other fields are those of its forward op.
    backward: bool = False

    def __str__(self) -> str:
        text = f"{self.file}:{self.line}, in {self.function}" if self.file else "an unknown line"
        if self.source:
            text += f": {self.source}"
        notes = [f"module {self.module}"] * bool(self.module) + ["backward"] * self.backward
        return f"{text} ({', '.join(notes)})" if notes else text


def origin_of(node: Node) -> Origin:
    """Find the innermost module of `node`, and the innermost frame that is the user's own."""
    meta = node.meta
    modules = meta.get("fwd_nn_module_stack") or meta.get("nn_module_stack")
    stack_trace = meta.get("fwd_stack_trace") or meta.get("stack_trace")
    return origin_in(modules, stack_trace, meta.get("partitioner_tag") == "is_backward")


def inherited_meta(node: Node) -> dict[str, Any]:
    """Give the `meta` for a new node that is to count as coming from the same line as `node`."""
    origin = ("stack_trace", "nn_module_stack", "source_fn_stack", "custom")
    keys = (*origin, "fwd_stack_trace", "fwd_nn_module_stack", *PLACEMENT_KEYS)
    return {key: node.meta[key] for key in keys if key in node.meta}


def origin_in(modules: Any, stack_trace: str | None, backward: bool = False) -> Origin:
    """Read an origin from a node's `nn_module_stack` and `stack_trace`."""
    paths = [path for path, _ in modules.values()] if modules else []
    # A library may wrap a function in a global module, which is no part of the model.
    paths = [path for path in paths if not path.startswith("G['__import_")] or paths
    module = module_path(paths[-1]) if paths else ""
    return Origin(module, *_user_frame(stack_trace or ""), backward=backward)


def module_path(source: str) -> str:
    """Turn an entry of `nn_module_stack` such as `L['self'].layers[0].mlp` into `layers.0.mlp`."""
    if "[" not in source:
        return source
    found = _PATH_PART.findall(_PATH_SYNTAX.sub("", source))
    parts = [_unescaped(quoted or bare) for _, quoted, bare in found]
    return ".".join(parts[1:] if parts[:1] == ["self"] else parts)


def _unescaped(name: str) -> str:
    return name.encode("latin-1", "backslashreplace").decode("unicode_escape", "replace")


def _user_frame(stack_trace: str) -> tuple[str, int, str, str]:
    frames = _FRAME.findall(stack_trace)
    if not frames:
        return "", 0, "", ""
    users = [frame for frame in frames if is_users_file(frame[0])]
    file, line, function, source = (users or frames)[-1]
    return file, int(line), function, source.strip()


def attribute_backward(joint: GraphModule) -> None:
    """Give each backward node the origin and annotations of the forward node that caused it.

    It takes the place of AOTAutograd's `copy_fwd_metadata_to_bw_nodes`, and adds `fwd_stack_trace`.
    """
    graphs = [module.graph for module in joint.modules() if isinstance(module, GraphModule)]
    nodes = itertools.chain.from_iterable(graph.nodes for graph in graphs)
    for backward, forward in copy_forward_origins(nodes):
        backward["custom"] = (backward.get("custom") or {}) | copy.deepcopy(forward["custom"])
