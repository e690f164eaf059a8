"""Triton's compiler, from source text to a cubin, with no driver and no GPU."""

import hashlib
import linecache
import re
import threading
from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple, TypeVar, cast

_Kernel = TypeVar("_Kernel")

# Triton's front end holds the GIL anyway, and `ast.parse` is not safe among threads on Python 3.11.
_FRONT_END = threading.Lock()


class TritonSource(NamedTuple):
    text: str  # `@triton.jit` functions, which may use the names `tl` and `libdevice`.
    entry: str
    types: tuple[str, ...]  # Of its parameters, as Triton spells them: "*fp32", "i32".
    multiples: tuple[int, ...]  # What each argument is a multiple of; for a pointer, in bytes.
    warps: int
    stages: int = 1


class Binary(NamedTuple):
    cubin: bytes
    entry: str
    threads: int
    shared_bytes: int
    # Triton appends pointers to scratch memory, which these kernels never use.
    hidden_pointers: int


def define(
    source: TritonSource, jit: Callable[[FunctionType], _Kernel], names: dict[str, object]
) -> _Kernel:
    """Run the text, with `jit` in the place of `triton.jit`, and return its entry."""
    # Triton reads a function's source back through `inspect`, which looks here.
    filename = f"<firesteel kernel {hashlib.sha256(source.text.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = (len(source.text), None, source.text.splitlines(True), filename)
    scope = {"__name__": "firesteel_kernel", "triton": SimpleNamespace(jit=jit), **names}
    exec(compile(source.text, filename, "exec"), scope)
    return cast(_Kernel, scope[source.entry])


def compile_source(source: TritonSource, capability: int) -> Binary:
    return compile_with_ptx(source, capability)[0]


def compile_with_ptx(source: TritonSource, capability: int) -> tuple[Binary, str]:
    """Run the stages of `triton.compile` without its cache, whose first key takes seconds."""
    import triton.language as tl
    from triton._C.libtriton import ir
    from triton.backends.compiler import GPUTarget
    from triton.compiler.compiler import ASTSource, make_backend
    from triton.language.extra.cuda import libdevice
    from triton.runtime.jit import JITFunction

    target = GPUTarget("cuda", capability, 32)
    backend = make_backend(target)
    options = backend.parse_options(
        {
            "num_warps": source.warps,
            "num_stages": source.stages,
            "enable_fp_fusion": False,
            "enable_reflect_ftz": False,
            # The first keeps `device_assert`; without the second it would also trap on overflow.
            "debug": True,
            "sanitize_overflow": False,
        }
    )
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    functions = backend.get_codegen_implementation(options)
    hints = {(at,): [["tt.divisibility", n]] for at, n in enumerate(source.multiples) if n > 1}
    with _FRONT_END:
        function = define(source, JITFunction, {"tl": tl, "libdevice": libdevice})
        program = ASTSource(function, dict(zip(function.arg_names, source.types)), attrs=hints)
        code = program.make_ir(target, options, functions, backend.get_module_map(), context)
    stages: dict[str, Callable[..., Any]] = {}
    backend.add_stages(stages, options, program.language)
    metadata = {"target": target, **vars(options)}
    results = {}
    for name, stage in stages.items():
        code = results[name] = stage(code, metadata)

    if metadata.get("global_scratch_size") or metadata.get("profile_scratch_size"):
        raise RuntimeError("this Triton kernel needs scratch memory; is instrumentation on?")
    ptx = results["ptx"]
    (parameters,) = re.findall(r"\.entry\s+\w+\(([^)]*)\)", ptx)
    hidden = parameters.count(".param") - len(source.types)
    threads = 32 * metadata["num_warps"]
    return Binary(results["cubin"], metadata["name"], threads, metadata["shared"], hidden), ptx
