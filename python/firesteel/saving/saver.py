"""`firesteel.save`: from a model to one file."""

import importlib.metadata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import nn
from torch.export import AdditionalInputs, ExportedProgram, ShapesCollection

from .._compat.machine import INSTRUCTION_SETS, runnable_instruction_sets
from .._compat.modules.calls import uncompiled
from .._compat.tensors.examples import storage_of
from ..backend import backend
from ..context.collector import collection_postponed
from ..context.options import Options
from ..context.session import Session
from ..errors import CompileError
from ..regions.model import original_of
from ..runtime import Program
from .container import Blob, PathLike, require_writable, write_file
from .contents import CONTENTS, Build, Case, Contents, TensorInput
from .coverage import trace_ranges
from .encoding import Unsavable, encode
from .examples import Examples
from .exported import unpack
from .linking import FileLinker, TracedCall
from .structure import places
from .tracing import Traced, trace
from .weights import WeightTable


def save(
    model: Callable[..., object] | ExportedProgram,
    path: PathLike,
    args: Sequence[object] = (),
    kwargs: Mapping[str, object] | None = None,
    *,
    dynamic_shapes: object = None,
    options: Mapping[str, object] | None = None,
) -> None:
    """Compiles a model for inference, and writes it to one file for `firesteel.load`.

    `args` and `kwargs` are an example call, which is traced and not run. `dynamic_shapes` says
    which sizes may vary, as in `torch.export`.
    """
    require_writable(path)
    with collection_postponed(), torch.inference_mode(False), torch.no_grad():
        function, examples = _prepare(model, args, kwargs or {}, dynamic_shapes)
        parsed, instruction_sets = _parse(options, examples)
        sessions = {name: Session(backend.session.recorder) for name in instruction_sets}

        def traces_with(options: Options) -> list[Traced]:
            return trace_ranges(
                examples, lambda sizes: trace(function, examples.instance(sizes), options, sessions)
            )

        traces = traces_with(parsed)
        if _freezes_state(traces):
            traces = traces_with(replace(parsed, freeze=False))
        write_file(path, _blobs(examples, traces, instruction_sets))


def _parse(options: Mapping[str, object] | None, examples: Examples) -> tuple[Options, list[str]]:
    given = {"freeze": True, **(options or {})}
    here = runnable_instruction_sets()
    leaves = [leaf for _, leaf in places(examples.interface.arguments, "")]
    is_on_gpu = any(isinstance(x, TensorInput) and x.device_type == "cuda" for x in leaves)
    # Each set takes a compile, and leaves a GPU's work as it is.
    names = given.pop("instruction_sets", here[-1:] if is_on_gpu else (here[0], here[-1]))
    if not (
        isinstance(names, list | tuple) and names and all(x in INSTRUCTION_SETS for x in names)
    ):
        listed = ", ".join(map(repr, INSTRUCTION_SETS))
        raise ValueError(f"firesteel's instruction_sets is a list of {listed}, not {names!r}.")
    parsed = Options.parse(None, given)
    if parsed.check_kernels or parsed.target == "interpreter" or parsed.mode == "reduce-overhead":
        raise ValueError(
            "A saved model cannot use check_kernels, the interpreter or CUDA graphs. "
            "Leave those options out of firesteel.save."
        )
    if parsed.uses_cuda_graphs:
        parsed = replace(parsed, mode="max-autotune-no-cudagraphs")
    return parsed, list(dict.fromkeys(names))


def _prepare(
    model: Callable[..., object] | ExportedProgram,
    args: Sequence[object],
    kwargs: Mapping[str, object],
    dynamic_shapes: object,
) -> tuple[Callable[..., object], Examples]:
    """Finds what to trace, and reads its arguments."""
    if not isinstance(args, tuple | list) or not isinstance(kwargs, Mapping):
        raise TypeError("firesteel.save takes a tuple of args, such as (x,), and a dict of kwargs.")
    if isinstance(model, ExportedProgram):
        if dynamic_shapes is not None:
            raise ValueError("An ExportedProgram has its dynamic shapes already.")
        model, args, kwargs, dynamic_shapes = unpack(model, args, kwargs)
    if not callable(model):
        raise TypeError(
            "firesteel.save takes a module, a function or an ExportedProgram, "
            f"not {type(model).__name__}."
        )
    model = original_of(uncompiled(model))
    if isinstance(dynamic_shapes, ShapesCollection | AdditionalInputs):
        dynamic_shapes = dynamic_shapes.dynamic_shapes(model, tuple(args), dict(kwargs))
    called = model.forward if isinstance(model, nn.Module) else model
    return model, Examples(called, args, kwargs, dynamic_shapes)


def _calls(traces: Sequence[Traced]) -> list[TracedCall]:
    return [TracedCall(traced, name) for traced in traces for name in traced.calls]


def _state_of(traces: Sequence[Traced]) -> set[int | None]:
    """Finds the storages of the weights that a call may update."""
    return {
        storage_of(tensor)
        for call in _calls(traces)
        for tensor in call.written()
        if id(tensor) not in call.input_numbers
    }


def _freezes_state(traces: Sequence[Traced]) -> bool:
    """Says whether one block takes a weight to be constant that another updates."""
    frozen = {storage_of(weight) for call in _calls(traces) for weight in call.frozen()}
    return not frozen.isdisjoint(_state_of(traces))


def _blobs(
    examples: Examples, traces: Sequence[Traced], instruction_sets: Sequence[str]
) -> dict[str, Blob]:
    weights, state = WeightTable(), _state_of(traces)
    programs: dict[str, Blob] = {}
    builds, results = [], dict[str, str]()
    for instruction_set in instruction_sets:
        cases, capabilities = [], set[int]()
        for traced in traces:
            call = TracedCall(traced, instruction_set)
            linker = FileLinker(call, weights, state)
            programs[name := f"program.{len(programs)}"] = _text(linker.program(examples.interface))
            written = {call.input_numbers.get(id(tensor), -1) for tensor in call.written()} - {-1}
            cases.append(Case(tuple(traced.conditions), name, tuple(sorted(written))))
            results = results or linker.result_types()
            capabilities |= linker.capabilities | _capabilities(call)
        builds.append(Build(instruction_set, max(capabilities, default=None), tuple(cases)))
        weights.derives = True
    table, memory = weights.finish(any(traced.reads_storages for traced in traces))
    versions = {
        "firesteel": importlib.metadata.version("firesteel"),
        "torch": str(torch.__version__),
    }
    reads_key_order = any(traced.reads_key_order for traced in traces)
    contents = Contents(
        versions, examples.interface, results, table, tuple(builds), bool(state), reads_key_order
    )
    return {CONTENTS: _text(contents), **programs, **memory}


def _capabilities(call: TracedCall) -> set[int]:
    """Finds the kind of GPU that a call's tensors are on, of which there may be one."""
    values = [*call.given, *call.traced.instance.tensors, *(x for _, x in call.traced.outputs)]
    gpus = {x.device for x in values if isinstance(x, torch.Tensor) and x.is_cuda}
    if len(gpus) > 1:
        raise CompileError("firesteel.save needs the model to be on one GPU.")
    return {10 * major + minor for major, minor in map(torch.cuda.get_device_capability, gpus)}


def _text(record: Program | Contents) -> Blob:
    try:
        text = encode(record)
    except Unsavable as error:
        (value,) = error.args
        name = ".".join(getattr(value, "path", ())) or getattr(value, "__name__", None)
        raise CompileError(
            f"firesteel.save cannot put {name or type(value).__name__} in a file: it needs Python "
            "code of the model's. Wrap that part in a torch.library.custom_op, or do without it."
        ) from None
    return Blob(len(text), lambda: text)
