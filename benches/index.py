"""Simplify index expressions with firesteel, and with sympy as Inductor uses it.

python benches/index.py                  reshapes, transposes and convolution windows
python benches/index.py FILE             the expressions in a file
python benches/index.py --record FILE    write those met in compiling Llama, GPT-2 and BERT

A line of the file is an expression, a semicolon, and the extent of each var in it:
`(i*s + j) // s ; i: 8, j: s`. Any other name is a size of at least 2.
"""

import argparse
import ast
import importlib
import itertools
import math
import operator
import os
import random
import re
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import sympy
import torch
from rich.console import Console
from rich.table import Table
from torch._inductor.sizevars import SizeVarAllocator
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.functions import FloorDiv, Max, Min, ModularIndexing
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from firesteel._core import index as core

OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.FloorDiv: "//", ast.Mod: "%"}
RING = {"+": operator.add, "-": operator.sub, "*": operator.mul}
PYTHON = RING | {"//": operator.floordiv, "%": operator.mod, "min": min, "max": max}
FIRESTEEL = PYTHON | {"min": core.minimum, "max": core.maximum}


def sympy_modulo(x, n):
    """Inductor writes `x // a % n` as one node."""
    return ModularIndexing(*x.args, n) if isinstance(x, FloorDiv) else ModularIndexing(x, 1, n)


SYMPY = RING | {"//": FloorDiv, "%": sympy_modulo, "min": Min, "max": Max}


class Case(NamedTuple):
    expression: object
    extents: dict[str, object]
    sizes: list[str]


def tree(node: ast.expr):
    """An int, a name, or (operator, left, right)."""
    match node:
        case ast.Constant(int(value)) | ast.Name(value):
            return value
        case ast.UnaryOp(ast.USub(), operand):
            return ("-", 0, tree(operand))
        case ast.BinOp(left, op, right) if type(op) in OPERATORS:
            return (OPERATORS[type(op)], tree(left), tree(right))
        case ast.Call(ast.Name("min" | "max" as name), [left, right]):
            return (name, tree(left), tree(right))
    raise ValueError(f"not an index expression: {ast.unparse(node)}")


def parse(line: str) -> Case:
    text, loops = line.split(";")
    whole = ast.parse(f"{text.strip()}, {{{loops}}}", mode="eval").body
    expression, table = whole.elts
    extents = {name.id: tree(extent) for name, extent in zip(table.keys, table.values)}
    names = {node.id for node in ast.walk(whole) if isinstance(node, ast.Name)}
    return Case(tree(expression), extents, sorted(names - {*extents, "min", "max"}))


def build(node, names, operators):
    if type(node) is not tuple:
        return names.get(node, node)
    op, left, right = node
    return operators[op](build(left, names, operators), build(right, names, operators))


def with_firesteel(cases: list[Case]) -> list:
    results = []
    for expression, extents, sizes in cases:
        names = {name: core.symbol(name, 2) for name in sizes}
        for name, extent in extents.items():
            names[name] = core.var(name, build(extent, names, FIRESTEEL))
        results.append(build(expression, names, FIRESTEEL))
    return results


class Graph(NamedTuple):
    """What Inductor's simplifier reads of the graph being lowered."""

    sizevars: SizeVarAllocator


def with_sympy(cases: list[Case]) -> list:
    shape_env = ShapeEnv()
    allocator = SizeVarAllocator(shape_env)
    results = []
    with V.set_graph_handler(Graph(allocator)):
        for expression, extents, sizes in cases:
            names = {name: sympy.Symbol(name, integer=True, positive=True) for name in sizes}
            shape_env.var_to_range.update(dict.fromkeys(names.values(), ValueRanges(2, int_oo)))
            ranges = {}
            for name, extent in extents.items():
                names[name] = sympy.Symbol(name, integer=True, nonnegative=True)
                ranges[names[name]] = sympy.sympify(build(extent, names, SYMPY))
            built = sympy.sympify(build(expression, names, SYMPY))
            results.append(allocator.simplify_with_ranges(built, ranges))
    return results


def forget_sympy_results() -> None:
    """Each run starts as a compile in a new process does. Within a run, every cache works."""
    sympy.core.cache.clear_cache()
    for name in "torch.fx.experimental.symbolic_shapes", "torch._inductor.sizevars":
        for function in vars(sys.modules[name]).values():
            if hasattr(function, "cache_clear"):
                function.cache_clear()


def measure(simplify, cases: list[Case]) -> tuple[float, list]:
    best = math.inf
    for _ in range(3):
        results = None  # Frees firesteel's interned expressions.
        forget_sympy_results()
        start = time.process_time()
        results = simplify(cases)
        best = min(best, time.process_time() - start)
    return best, results


def check(cases: list[Case], results: list) -> None:
    draw = random.Random(0)
    for (expression, extents, sizes), result in zip(cases, results):
        for _ in range(20):
            point = {name: draw.randrange(8, 200) for name in sizes}
            for name, extent in extents.items():
                point[name] = draw.randrange(build(extent, point, PYTHON))
            assert core.evaluate(result, point) == build(expression, point, PYTHON), result


def flatten(coordinates, shape) -> str:
    flat = coordinates[0]
    for coordinate, size in zip(coordinates[1:], shape[1:]):
        flat = f"({flat})*({size}) + ({coordinate})"
    return flat


def unflatten(flat: str, shape) -> list[str]:
    steps = ["*".join(f"({size})" for size in [*shape[at + 1 :], 1]) for at in range(len(shape))]
    return [f"({flat}) // ({step}) % ({size})" for step, size in zip(steps, shape)]


def viewed(loops, shape, order) -> str:
    """Where a loop nest reads, if it sees a permuted dense tensor through a reshape."""
    names = [f"i{at}" for at in range(len(loops))]
    seen = unflatten(flatten(names, loops), [shape[dim] for dim in order])
    address = flatten([seen[order.index(dim)] for dim in range(len(shape))], shape)
    return f"{address} ; " + ", ".join(f"{name}: {size}" for name, size in zip(names, loops))


def generated(batch, length, heads, width) -> list[str]:
    hidden, half = f"{heads}*{width}", f"({length} - 1) // 2 + 1"
    by_head = [batch, heads, length, width]
    window = ["n", "c", f"2*(p // ({half})) + w // 3", f"2*(p % ({half})) + w % 3"]
    padded = [batch, heads, f"{length} + 2", f"{length} + 2"]
    return [
        viewed([batch, length, heads, width], [batch, length, hidden], [0, 1, 2]),
        viewed([batch, length, hidden], by_head, [0, 2, 1, 3]),
        viewed([f"{batch}*{length}", hidden], by_head, [0, 2, 1, 3]),
        viewed([f"{batch}*{heads}", width, length], [batch, length, heads, width], [0, 2, 3, 1]),
        viewed([f"{batch}*{length}*{hidden}"], by_head, [0, 1, 2, 3]),
        f"{flatten(window, padded)} ; n: {batch}, c: {heads}, p: ({half})*({half}), w: 9",
    ]


def workloads() -> dict[str, list[str]]:
    heads = [(12, 64), (32, 128), (8, 40)]
    return {
        "static": [x for n in (128, 197) for head in heads for x in generated(4, n, *head)],
        "dynamic": [x for head in heads for x in generated("s0", "s1", *head)],
    }


def record() -> list[str]:
    """What `dot` and `substitute` are asked, written out before they simplify it."""
    import transformers

    transformers.logging.set_verbosity_error()
    lines = []

    def note(text: str, parts) -> None:
        loops = {loop for part in parts for loop in core.variables(part)}
        if loops and len({loop.name for loop in loops}) == len(loops):
            extents = sorted(f"{loop}: {loop.extent}" for loop in loops)
            lines.append(f"{text} ; {', '.join(extents)}")

    def dot(coordinates, strides, offset=0):
        terms = [f"({x})*({step})" for x, step in zip(coordinates, strides)]
        note(" + ".join([*terms, f"({offset})"]), [*coordinates, *strides, offset])
        return core.dot(coordinates, strides, offset)

    def substitute(index, mapping):
        leaves = core.variables(index) | core.symbols(index)
        images = {leaf.name: mapping.get(leaf, leaf) for leaf in leaves}
        text = re.sub(
            r"\w+",
            lambda word: f"({images[word[0]]})" if word[0] in images else word[0],
            str(index),
        )
        note(text, images.values())
        return core.substitute(index, mapping)

    importlib.import_module("firesteel.pipeline")
    for name, module in list(sys.modules.items()):
        if name.startswith("firesteel.") and module is not core:
            for wrapper in dot, substitute:
                if vars(module).get(wrapper.__name__) is getattr(core, wrapper.__name__):
                    setattr(module, wrapper.__name__, wrapper)

    small = {"num_hidden_layers": 1, "hidden_size": 64, "num_attention_heads": 4, "vocab_size": 99}
    with tempfile.TemporaryDirectory() as empty, torch.no_grad():
        os.environ["FIRESTEEL_CACHE_DIR"] = empty
        for family, dynamic in itertools.product(("llama", "gpt2", "bert"), (False, True)):
            config = transformers.AutoConfig.for_model(family, use_cache=False, **small)
            model = transformers.AutoModel.from_config(config).eval()
            torch.compile(model, backend="firesteel", dynamic=dynamic)(torch.randint(99, (3, 24)))
            torch.compiler.reset()
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("file", nargs="?", type=Path)
    parser.add_argument("--record", action="store_true")
    args = parser.parse_args()
    if args.record and not args.file:
        parser.error("--record needs a file to write")
    if args.record:
        args.file.write_text("".join(f"{line}\n" for line in record()))
    groups = {args.file.name: args.file.read_text().splitlines()} if args.file else workloads()

    table = Table("expressions", "count", "firesteel µs", "sympy µs", "ratio", "divisions left")
    table.caption = "time for one expression; divisions left by firesteel / by sympy"
    for name, lines in groups.items():
        # Repeats would time a cache and not a simplifier.
        cases = [parse(line) for line in dict.fromkeys(lines)]
        ours, results = measure(with_firesteel, cases)
        theirs, reference = measure(with_sympy, cases)
        check(cases, results)
        left = sum(str(x).count("//") + str(x).count("%") for x in results)
        others = sum(map(sympy_divisions, reference))
        each = [f"{seconds / len(cases) * 1e6:,.1f}" for seconds in (ours, theirs)]
        table.add_row(name, str(len(cases)), *each, f"{theirs / ours:,.0f}", f"{left} / {others}")
    Console().print(table)


def sympy_divisions(expression) -> int:
    return sum(
        1 + (node.args[1] != 1) if isinstance(node, ModularIndexing) else isinstance(node, FloorDiv)
        for node in sympy.preorder_traversal(expression)
    )


if __name__ == "__main__":
    main()
