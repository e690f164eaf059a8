"""Compiles Triton sources on a pool of threads."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from ..._compat.gpu.triton_compiler import Binary, TritonSource, compile_source
from ...errors import CompileError

IMPORTS = """\
import triton
import triton.language as tl
from triton.language.extra.cuda import libdevice
"""


def compile_all(jobs: Iterable[tuple[TritonSource, int]]) -> dict[tuple[TritonSource, int], Binary]:
    """Compiles on threads: most of the work is outside the GIL, and a process is slow to start."""
    distinct = list(dict.fromkeys(jobs))
    if not distinct:
        return {}
    # The first goes alone, because it imports Triton and sets LLVM up.
    binaries = [_compile(distinct[0])]
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 16)) as pool:
        binaries += pool.map(_compile, distinct[1:])
    return dict(zip(distinct, binaries))


def _compile(job: tuple[TritonSource, int]) -> Binary:
    source, capability = job
    try:
        return compile_source(source, capability)
    except Exception as error:
        raise CompileError(
            f"Triton cannot compile {source.entry} for sm_{capability}: {error}\n\n{source.text}"
        ) from error
