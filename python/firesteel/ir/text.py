"""Kernels and plans as text. It has Python's syntax, but is only ever parsed, never run.

    n0 = symbol(2, None, hint=8)                     # inclusive bounds
    x = input(f32, [n0, 64])                         # or constant, temporary, result
    y = temporary(f32, [n0], [2], device="cuda:0")   # strides, where they are not contiguous
    z = result(f32, [n0])
    inputs(n0, x)
    allocate(y)
    with kernel("cuda:0"), outer(i0=n0), inner(j0=64):
        v0 = load(f32, x[64*i0 + j0])
        v1 = reduce(v0, "add")
        store(y[2*i0], v1)
    z = fallback(torch.ops.aten.sort.default(y), op="aten.sort")
    release(y)
    outputs(view(z, [n0, 1], [1, 1], 0))

A contraction is one line, or a block around its kernels:

    contraction(y, image, filters, bias=b, window=([1, 1], [0, 0], [1, 1], 1))
    with contraction(y, x, w, keeps_result=False):
        with formula(), outer(i0=4096):
            store(w[i0], cast(f32, load(i8, q[i0])))
        with epilogue(), outer(i0=512):
            store(z[i0], maximum(load(f32, y[i0]), 0))

A kernel's text is its symbols and its `with` block. The instructions are spelled
`const(f32, 1.5)`, `index(i0 + 1)`, `scalar(x0)`, `bind(v, extent)`, `load(f32, p[i], mask)`,
`cast(f16, v)`, `bitcast(i32, v)`, `where(mask, a, b)`, `reduce(v, "add")`, `scan(v, "add")`,
`store(p[i], v, mask)`, `scatter(p[i], v, mask, combine="add")`, `check(v, IndexError, "why")`,
and `mul(a, b)` for a row of `OPS`. Text written by hand may name values freely, nest
instructions, and put a number beside a value: `store(p1[i0], mul(x, 2))`.
"""

from .parser import parse_kernel, parse_plan
from .printer import format_kernel, format_plan

__all__ = ["format_kernel", "format_plan", "parse_kernel", "parse_plan"]
