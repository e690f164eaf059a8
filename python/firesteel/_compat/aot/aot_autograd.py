"""Driving AOTAutograd, keeping what it worked out, and building its wrappers again from that."""

import copy
import dataclasses
import inspect
import logging
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Literal, NoReturn

import torch
from torch._dynamo.utils import flatten_graph_inputs
from torch._functorch import aot_autograd, config
from torch._functorch._aot_autograd import runtime_wrappers
from torch._functorch._aot_autograd.aot_autograd_result import serialize_graph_module
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
from torch._functorch._aot_autograd.schemas import (
    AOTAutogradCacheInfo,
    OutputType,
    SubclassCreationMeta,
)
from torch._guards import TracingContext
from torch._inductor.output_code import OutputCode
from torch._logging._internal import trace_log
from torch.fx._lazy_graph_module import _use_lazy_graph_module

from ...errors import CompileError
from .. import idle_work
from ..distributed.sharded import gradients_reaching_async_inputs, placements_in
from ..global_state import backward_autocast
from ..internals import internal, missing
from ..patches import Patch

__all__ = ["flatten_graph_inputs"]

_CONFIG = {
    # These three make AOTAutograd hand over a whole record, backward included.
    "force_autograd_cache": True,
    "bundled_autograd_cache": True,
    "force_non_lazy_backward_lowering": True,
    # Its own pass for common subexpressions imports Inductor's lowerings.
    "cse": False,
    # The wrapper that feeds tokens to a graph is not among those rebuilt from a record.
    "unlift_effect_tokens": True,
    "donated_buffer": True,
}
_IN_NEW_MEMORY = (
    OutputType.non_alias,
    OutputType.unsafe_view_alias,
    OutputType.alias_of_intermediate,
    OutputType.alias_of_intermediate_save_as_output,
    OutputType.alias_of_intermediate_base_is_user_output,
)
_OUR_KEY = "firesteel"
# An output of a block's autograd node: an input's new value, a result, or the base of a result.
Returned = tuple[Literal["input", "result", "base"], int]
_Mark = Callable[[object], None]
# Tells Dynamo to take these dims as dynamic in the next graph that gets the tensor.
_mark_dynamic = internal(
    runtime_wrappers.__name__, "mark_dynamo_propagated_dynamic_indices", "maybe_mark_dynamic_helper"
)


def _marker(dims: object) -> _Mark:
    return lambda result: _mark_dynamic(result, dims)


def _wraps(meta: object) -> bool:
    return isinstance(meta, SubclassCreationMeta)


def _inner_paths(meta: Any) -> tuple[str, ...]:
    """Lists the dotted names of all that a subclass holds, in the order of the graph's inputs."""
    paths: list[str] = []
    for name, inner in meta.attrs.items():
        paths += [f"{name}.{path}" for path in _inner_paths(inner)] if _wraps(inner) else [name]
    return tuple(paths)


class CompiledGraph(OutputCode):
    """The only type of callable that AOTAutograd keeps in a record. Subclasses are boxed."""

    def __init__(self) -> None:
        super().__init__()
        # On the instance, because torch's wrappers copy `__dict__` to learn of it.
        self._boxed_call = True

    def prepare_for_serialization(self) -> None:
        pass

    def post_compile(self, *args: Any, **kwargs: Any) -> None:
        pass


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    """The compiled graphs, and all that AOTAutograd's wrappers are built from. It pickles."""

    _result: Any

    @property
    def graphs(self) -> list[Any]:
        """The inference graph, or the forward and the backward."""
        halves = (self._result.compiled_fw, self._result.compiled_bw)
        return [half.result for half in halves if half is not None]

    def wrap(self, module: torch.nn.Module) -> Callable[..., Sequence[Any]]:
        """What `trace` would return for `module`."""
        # Compiled autograd tells one backward from another by this number.
        settings = dataclasses.replace(
            self._result.sanitized_aot_config, aot_id=next(aot_autograd.AOT_COUNTER)
        )
        boxed = self._result.wrap_post_compile([], settings, {})
        parameters = module.named_parameters(remove_duplicate=False)
        own = [tensor for _, tensor in (*parameters, *module.named_buffers(remove_duplicate=False))]
        return lambda *args: boxed([*own, *args])

    def chores(
        self,
    ) -> tuple[tuple[int, ...], tuple[tuple[int, _Mark], ...], dict[int, tuple[str, ...]]] | None:
        """What `wrap` does around the graph if autograd and autocast are off.

        These are the inputs whose version counters rise, the results whose dynamic dims are
        marked, and the inputs that are unwrapped. None if it does more.
        """
        facts = self._result.runtime_metadata
        if len(self.graphs) > 1 or self._does_more() or facts.num_outputs_aliased:
            return None
        written = tuple(facts.mutated_graph_handled_indices_seen_by_autograd)
        opened = {} if self._result.maybe_subclass_meta is None else self._opened_inputs()
        if opened is None or not opened.keys().isdisjoint(self.written_inputs()):
            return None
        outputs = enumerate(facts.output_info if facts.dynamic_outputs else ())
        marks = [(at, _marker(x.dynamic_dims)) for at, x in outputs if x.dynamic_dims is not None]
        return written, tuple(marks), opened

    def _opened_inputs(self) -> dict[int, tuple[str, ...]] | None:
        """Names the tensors inside each input that wraps some. None if the graph takes more."""
        facts, program = self._result.runtime_metadata, self.graphs[0].program
        inputs, outputs = facts.subclass_inp_meta, facts.subclass_fw_graph_out_meta
        opened = {at: _inner_paths(x) for at, x in enumerate(inputs) if _wraps(x)}
        count = len(inputs) - len(opened) + sum(map(len, opened.values()))
        count += sum(len(recipe.results) for recipe in program.prologue)
        fits = (count, len(outputs)) == (len(program.inputs), len(program.outputs))
        return opened if fits and not any(map(_wraps, outputs)) else None

    def only_launches(self) -> bool:
        """Whether a CUDA graph of a call misses nothing but the raising of version counters."""
        return self._result.maybe_subclass_meta is None and not self._does_more()

    def _does_more(self) -> bool:
        result, facts = self._result, self._result.runtime_metadata
        return bool(
            result.sanitized_aot_config.num_params_buffers
            or self.merges_inputs()
            or facts.num_mutated_inp_runtime_indices
            or facts.is_rng_op_functionalized
            or facts.grad_enabled_mutation is not None
            or getattr(facts, "act_input_paths", None)
        )

    def has_subclasses(self) -> bool:
        return self._result.maybe_subclass_meta is not None

    def takes_its_modules_tensors(self) -> bool:
        return self._result.sanitized_aot_config.num_params_buffers > 0

    def merges_inputs(self) -> bool:
        """Whether it was traced for inputs that overlap in a certain way and are written to."""
        return any(wrapper.needs_post_compile for wrapper in self._result.dispatch_wrappers)

    def gradient_placements(self) -> tuple[Any, ...]:
        """Of the gradient of each input; None for what is no DTensor. Empty without subclasses."""
        recipes = getattr(self._result.maybe_subclass_meta, "grad_input_metas", None) or ()
        return tuple(map(placements_in, recipes))

    def written_inputs(self) -> list[int]:
        own = self._result.sanitized_aot_config.num_params_buffers
        infos = self._result.runtime_metadata.input_info[own:]
        return [i for i, info in enumerate(infos) if info.mutates_data or info.mutates_metadata]


def trace(
    module: Any,
    example_inputs: Sequence[Any],
    compile_graph: Callable[[torch.fx.GraphModule, Any], CompiledGraph],
    partition: Callable[..., tuple[torch.fx.GraphModule, torch.fx.GraphModule]],
    decompositions: Mapping[Any, Callable[..., Any]],
) -> tuple[Callable[..., Sequence[Any]], Record]:
    """Run AOTAutograd. `compile_graph` is given each ATen graph and its role."""
    results: list[Any] = []
    parameters = [i for i, x in enumerate(example_inputs) if isinstance(x, torch.nn.Parameter)]
    # A lazy module writes its Python source only if it is run, which few of these graphs are.
    lazy_modules = _use_lazy_graph_module(True)
    waited = gradients_reaching_async_inputs(example_inputs)
    settings = config.patch({**_CONFIG, "backward_pass_autocast": backward_autocast()})
    with waited, _capturing(module, parameters, results), settings, lazy_modules:
        call = aot_autograd.aot_module_simplified(
            module,
            example_inputs,
            fw_compiler=lambda graph, _: compile_graph(graph, "forward"),
            # Backward may be started from code that Dynamo is watching.
            bw_compiler=lambda graph, _: torch.compiler.disable(compile_graph(graph, "backward")),
            inference_compiler=lambda graph, _: compile_graph(graph, "inference"),
            partition_fn=partition,
            decompositions=dict(decompositions),
            keep_inference_input_mutations=True,
        )
    if len(results) != 1:
        missing("AOTAutograd's saving one record of each graph")
    return call, Record(_without_ties_to_the_frame(results[0]))


def keeping_unused_draws(keep: bool) -> AbstractContextManager[object]:
    """FX asks this setting of Inductor's whether a random op with no users is dead code."""
    return torch._inductor.config.patch(fallback_random=keep)


def take_donated_inputs() -> list[int]:
    """While backward compiles: the positions of the saved tensors that nothing else can see.

    AOTAutograd would refuse `retain_graph` from now on. It is told that there are none, and
    keeping them whole for a second backward falls to the caller.
    """
    donated = _traced_facts().bw_donated_idxs or []
    positions = list(donated)
    # In place: with tensor subclasses, the outer and the inner metadata share this list.
    donated.clear()
    return positions


def is_output_gradient(placeholder: torch.fx.Node) -> bool:
    is_tensor = isinstance(placeholder.meta.get("val"), torch.Tensor)
    return is_tensor and re.fullmatch(r"tangents_\d+", placeholder.name) is not None


def custom_function_of(node: torch.fx.Node) -> int | None:
    """A number for the call of an `autograd.Function` whose backward this node belongs to."""
    callers = node.meta.get("source_fn_stack") or ()
    is_inside = any(name == "autograd.function" for name, _ in callers)
    return node.meta.get("seq_nr") if is_inside else None


def fresh_outputs() -> dict[int, int]:
    """While forward compiles: where the user's outputs in new memory are among the graph's."""
    facts = _traced_facts()
    return {
        position: facts.num_mutated_inp_runtime_indices + position
        for position, info in enumerate(facts.output_info)
        if info.output_type in _IN_NEW_MEMORY
    }


def visible_output_count() -> int:
    """While forward compiles: how many of the graph's outputs come before the saved tensors."""
    facts = _traced_facts()
    return facts.num_mutated_inp_runtime_indices + facts.num_outputs + facts.num_intermediate_bases


def returned_values() -> tuple[Returned, ...] | None:
    """While forward compiles: list its node's outputs. None if it reshapes an input."""
    facts = _traced_facts()
    if any(info.mutates_metadata for info in facts.input_info):
        return None
    kinds = [info.output_type for info in facts.output_info]
    based = OutputType.alias_of_intermediate_save_as_output
    return (
        *(("input", at) for at in facts.mutated_inp_runtime_indices),
        *(("result", at) for at in range(len(kinds))),
        *(("base", at) for at, kind in enumerate(kinds) if kind is based),
    )


def written_positions() -> frozenset[int]:
    """While forward compiles: the inputs that it writes to."""
    return frozenset(at for at, info in enumerate(_traced_facts().input_info) if info.mutates_data)


def _traced_facts() -> Any:
    return TracingContext.get().fw_metadata


@dataclasses.dataclass(frozen=True)
class _BackwardGraph:
    """Kept for compiled autograd. Not every graph can be serialised, so that waits for pickling."""

    module: torch.fx.GraphModule

    def deserialize(self) -> torch.fx.GraphModule:
        return self.module

    def __reduce__(self) -> tuple[Any, ...]:
        modules = [x for x in self.module.modules() if isinstance(x, torch.fx.GraphModule)]
        if any("kernel_idx" in node.kwargs for x in modules for node in x.graph.nodes):
            return _LostBackwardGraph, ()
        return copy.copy, (serialize_graph_module(self.module),)


class _LostBackwardGraph:
    """Stands for a graph that names a Triton kernel by a number, which only one process knows."""

    def deserialize(self) -> NoReturn:
        raise CompileError(
            "Compiled autograd cannot use a backward with a Triton kernel from firesteel's disk "
            "cache. Set torch.compiler.config.force_disable_caches = True."
        )


@contextmanager
def _capturing(module: Any, parameters: list[int], results: list[Any]) -> Iterator[None]:
    """Stand in for torch's cache: report a miss, and catch the record that it would save.

    Dynamo's lock keeps other threads from compiling meanwhile. Anything else that this thread
    compiles on the way is neither looked up nor saved.
    """

    def try_load(candidate: Any, args: Any, settings: Any, *rest: Any, **keywords: Any) -> Any:
        changes = {}
        if candidate is module:
            changes = {
                "cache_info": AOTAutogradCacheInfo(_OUR_KEY, time.time_ns(), forward_symints=[]),
                # It prints each graph to a string whether or not anybody is listening.
                "enable_log": _graphs_are_logged(),
                # Saving a parameter for backward is free. Dynamo only marks those of a whole graph.
                "static_input_indices": settings.static_input_indices or parameters,
            }
        if _TRY_LOAD_RETURNS_SETTINGS:
            return None, dataclasses.replace(settings, **changes)
        vars(settings).update(changes)
        return None

    def save(key: str, result: Any, remote: bool) -> None:
        if key == _OUR_KEY:
            results.append(result)

    with ExitStack() as stack:
        for patch, value in (
            (Patch.AOT_LOAD, staticmethod(try_load)),
            (Patch.AOT_SAVE, staticmethod(save)),
            (Patch.AOT_GUARDS, staticmethod(lambda info: None)),
            (Patch.SERIALIZE_BACKWARD, _BackwardGraph),
            (Patch.AOT_LOCAL_CACHE, lambda: True),
            (Patch.AOT_REMOTE_CACHE, lambda: False),
        ):
            stack.enter_context(patch.to(value))
        for context in idle_work.in_a_block(_graphs_are_logged()):
            stack.enter_context(context)
        # DDP asks for fake results from a first call, which it then makes only for a backend
        # that torch has built. It runs the original graph for ours.
        tracing = TracingContext.get()
        stack.callback(setattr, tracing, "fakify_first_call", tracing.fakify_first_call)
        tracing.fakify_first_call = False
        yield


_TRY_LOAD_RETURNS_SETTINGS = (
    str(inspect.signature(AOTAutogradCache.try_load).return_annotation).lower().startswith("tuple")
)


def _graphs_are_logged() -> bool:
    loggers = (
        torch._logging.getArtifactLogger("torch._functorch._aot_autograd.graph_compile", artifact)
        for artifact in ("aot_graphs", "aot_joint_graph")
    )
    return bool(trace_log.handlers) or any(log.isEnabledFor(logging.INFO) for log in loggers)


def _without_ties_to_the_frame(result: Any) -> Any:
    result = copy.copy(result)
    result.sanitized_aot_config = dataclasses.replace(
        result.sanitized_aot_config, aot_autograd_arg_pos_to_source=None, precompile_backend_id=None
    )
    if not _graphs_are_logged():
        result.aot_forward_graph_str = None
    return result
