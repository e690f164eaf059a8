"""Reading kernels and plans in the syntax that `text` describes. Mistakes are `SyntaxError`s."""

import ast
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch

from .._core.index import Expr, maximum, minimum, symbol, var
from ..runtime.expressions import FUNCTIONS, Apply, Expression, Variable
from .dtypes import compute_type
from .kernel import Access, Failure, Index, Instr, Kernel, bound_var, const
from .layout import row_major
from .ops import OPS
from .plan import (
    Allocate,
    Buffer,
    Call,
    Contraction,
    Let,
    Plan,
    Ref,
    Release,
    Results,
    Sliding,
    Step,
    View,
)
from .printer import TYPE_NAMES, Opaque

_TYPES = {name: dtype for dtype, name in TYPE_NAMES.items()}
_NUMBERS = {"inf": math.inf, "nan": math.nan}
_INDEX_OPS: dict[type, Callable[[Index, Index], Index]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}


def parse_kernel(text: str) -> Kernel:
    steps = parse_plan(text).steps
    if len(steps) != 1 or not isinstance(steps[0], Kernel):
        raise SyntaxError("expected symbols and then one `with kernel(...)` block")
    return steps[0]


def parse_plan(text: str) -> Plan:
    reader = _PlanReader()
    for statement in ast.parse(text).body:
        reader.statement(statement)
    return reader.plan()


def _expected(what: str, node: ast.expr | ast.stmt) -> SyntaxError:
    found = ast.unparse(node).partition("\n")[0]
    return SyntaxError(f"line {node.lineno}: expected {what}, found `{found}`")


def _name(node: ast.expr) -> str:
    if not isinstance(node, ast.Name):
        raise _expected("a name", node)
    return node.id


def _string(node: ast.expr) -> str:
    if not (isinstance(node, ast.Constant) and isinstance(node.value, str)):
        raise _expected("a string", node)
    return node.value


def _items(node: ast.expr | None) -> list[ast.expr]:
    if node is not None and not isinstance(node, ast.List):
        raise _expected("a list", node)
    return node.elts if node else []


def _call(node: ast.expr) -> tuple[str, list[ast.expr], dict[str, ast.expr]]:
    if not isinstance(node, ast.Call):
        raise _expected("a call", node)
    return _name(node.func), node.args, {str(word.arg): word.value for word in node.keywords}


def _number(node: ast.expr) -> Any:
    """Reads a number. None if the node is something else."""
    match node:
        case ast.Constant(int(value) | float(value)):
            return value
        case ast.Name(name):
            return _NUMBERS.get(name)
        case ast.UnaryOp(ast.USub(), operand) if (value := _number(operand)) is not None:
            return -value
    return None


def _torch_name(node: ast.expr) -> Any:
    """Reads a dtype, a layout, a memory format or an operator."""
    root, *path = ast.unparse(node).split(".")
    if root == "torch" and len(path) == 4 and path[0] == "ops":
        found: Any = torch
        for name in path:
            found = getattr(found, name, None)
        if hasattr(found, "overloadpacket"):
            return found
    elif root == "torch" and len(path) == 1:
        found = vars(torch).get(path[0])
        if isinstance(found, torch.dtype | torch.layout | torch.memory_format):
            return found
    raise _expected("a dtype, a layout, a memory format or an operator's overload", node)


def _dtype(node: ast.expr) -> torch.dtype:
    return _TYPES.get(ast.unparse(node)) or _torch_name(node)


def _index(node: ast.expr, scope: Mapping[str, Expr]) -> Index:
    match node:
        case ast.Constant(int(value)):
            return value
        case ast.Name(name) if name in scope:
            return scope[name]
        case ast.UnaryOp(ast.USub(), operand):
            return -_index(operand, scope)
        case ast.BinOp(left, op, right) if type(op) in _INDEX_OPS:
            return _INDEX_OPS[type(op)](_index(left, scope), _index(right, scope))
        case ast.Call(ast.Name("min" | "max" as name), [a, b]):
            return (minimum if name == "min" else maximum)(_index(a, scope), _index(b, scope))
    raise _expected("an index over known symbols, loops and binds", node)


def _expression(node: ast.expr) -> Expression:
    if (number := _number(node)) is not None:
        return number
    match node:
        case ast.Name(name):
            return Variable(name)
        case ast.Call(ast.Name(function), operands, []) if function in FUNCTIONS:
            return Apply(function, tuple(map(_expression, operands)))
    raise _expected("a number, a name or a function of them", node)


class _KernelReader:
    def __init__(self, symbols: Mapping[str, Expr]) -> None:
        self.scope = dict(symbols)
        self.positions: dict[str, int] = {}
        self.body: list[Instr] = []

    def kernel(self, block: ast.With, name: str = "kernel") -> Kernel:
        head, *nests = [item.context_expr for item in block.items]
        function, args, words = _call(head)
        if function != name or len(args) > 1 or words.keys() - {"origins"}:
            raise _expected(f"{name}(device, origins=[...])", head)
        loops: dict[str, tuple[Expr, ...]] = {"outer": (), "inner": ()}
        for nest in nests:
            role, unnamed, extents = _call(nest)
            if role not in loops or unnamed:
                raise _expected("outer(name=extent) or inner(name=extent)", nest)
            loops[role] = tuple(var(n, _index(e, self.scope)) for n, e in extents.items())
            self.scope |= {loop.name: loop for loop in loops[role]}
        for statement in block.body:
            self.statement(statement)
        device = torch.device(_string(args[0]) if args else "cpu")
        origins = tuple(map(_string, _items(words.get("origins"))))
        return Kernel(loops["outer"], loops["inner"], tuple(self.body), device, origins)

    def statement(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign([ast.Name(name)], node):
                position = self.positions[name] = self.value(node)
                if (instr := self.body[position]).op == "bind":
                    self.scope[name] = bound_var(position, instr.attr)
            case ast.Expr(node):
                self.value(node)
            case ast.Pass():
                pass
            case _:
                raise _expected("an instruction", statement)

    def add(self, instr: Instr) -> int:
        self.body.append(instr)
        return len(self.body) - 1

    def value(self, node: ast.expr) -> int:
        if not isinstance(node, ast.Name):
            return self.add(self.instr(node))
        if node.id not in self.positions:
            raise _expected("a value that is defined above", node)
        return self.positions[node.id]

    def alike(self, nodes: list[ast.expr]) -> tuple[torch.dtype, tuple[int, ...]]:
        """Operands of one type, which the numbers among them take."""
        found = {at: self.value(node) for at, node in enumerate(nodes) if _number(node) is None}
        if not found:
            raise _expected("a value among the operands", nodes[0])
        dtype = self.body[next(iter(found.values()))].dtype
        for at, node in enumerate(nodes):
            if at not in found:
                found[at] = self.add(const(_number(node), compute_type(dtype)))
        return dtype, tuple(found[at] for at in range(len(nodes)))

    def access(self, node: ast.expr, combine: ast.expr | None = None) -> Access:
        if not isinstance(node, ast.Subscript):
            raise _expected("buffer[index]", node)
        index = _index(node.slice, self.scope)
        return Access(_name(node.value), index, _string(combine) if combine else None)

    def instr(self, node: ast.expr) -> Instr:
        op, nodes, words = _call(node)
        if words.keys() - ({"combine"} if op in ("store", "scatter") else set()):
            raise _expected("no keyword but a write's `combine`", node)
        match op, nodes:
            case "const", [kind, number] if _number(number) is not None:
                return const(_number(number), _dtype(kind))
            case "index", [index]:
                return Instr(op, torch.int64, (), _index(index, self.scope))
            case "scalar", [name]:
                return Instr(op, torch.float64, (), _name(name))
            case "bind", [x, extent]:
                return Instr(op, torch.int64, (self.value(x),), _index(extent, self.scope))
            case "load", [kind, access, *mask]:
                return Instr(op, _dtype(kind), tuple(map(self.value, mask)), self.access(access))
            case "cast" | "bitcast", [kind, x]:
                return Instr(op, _dtype(kind), (self.value(x),))
            case "where", [condition, a, b]:
                chooser = self.value(condition)
                dtype, args = self.alike([a, b])
                return Instr(op, dtype, (chooser, *args))
            case "reduce" | "scan", [x, combine]:
                return Instr(op, *self.alike([x]), _string(combine))
            case "store" | "scatter", [access, x, *mask]:
                args = tuple(map(self.value, [x, *mask]))
                target = self.access(access, words.get("combine"))
                return Instr(op, self.body[args[0]].dtype, args, target)
            case "check", [x, error, message]:
                return Instr(op, *self.alike([x]), Failure(_name(error), _string(message)))
            case _, [_, *_] if op in OPS:
                dtype, args = self.alike(nodes)
                return Instr(op, torch.bool if OPS[op].compares else dtype, args)
        raise _expected("an instruction", node)


class _PlanReader:
    def __init__(self) -> None:
        self.symbols: dict[str, Expr] = {}
        self.hints: dict[str, int] = {}
        self.buffers: dict[str, Buffer] = {}
        self.constants: dict[str, object] = {}
        self.inputs: tuple[str, ...] = ()
        self.outputs: tuple[Any, ...] = ()
        self.steps: list[Step] = []

    def plan(self) -> Plan:
        steps = tuple(self.steps)
        return Plan(self.inputs, steps, self.outputs, self.buffers, self.constants, self.hints)

    def statement(self, statement: ast.stmt) -> None:
        match statement:
            case ast.With([ast.withitem(ast.Call(ast.Name("contraction")) as head)], blocks):
                self.steps.append(self.contraction(head, blocks))
            case ast.Expr(ast.Call(ast.Name("contraction")) as head):
                self.steps.append(self.contraction(head, []))
            case ast.With():
                self.steps.append(_KernelReader(self.symbols).kernel(statement))
            case ast.Assign([target], node):
                self.line(_results(target), node)
            case ast.Expr(node):
                self.line(None, node)
            case _:
                raise _expected("a declaration or a step", statement)

    def line(self, results: Results, node: ast.expr) -> None:
        function, args, words = _call(node)
        match results, function, args:
            case str(name), "symbol", [*limits] if len(limits) <= 2:
                self.symbols[name] = symbol(name, *map(_number, limits))
                if "hint" in words:
                    self.hints[name] = _number(words.pop("hint"))
            case str(name), "input" | "constant" | "temporary" | "result", [kind, *layout] if (
                layout
            ):
                sizes = self.indices(layout[0])
                strides = self.indices(layout[1]) if layout[1:] else row_major(sizes)
                device = torch.device(_string(words.pop("device")) if "device" in words else "cpu")
                storage = _name(words.pop("storage")) if "storage" in words else name
                source: Any = function
                buffer = Buffer(name, _dtype(kind), device, sizes, strides, source, storage)
                self.buffers[name] = buffer
            case str(name), "let", [value]:
                self.steps.append(Let(name, _expression(value)))
            case _, "library" | "fallback" | "glue" | "collective" | "wait", [ast.Call() as call]:
                self.steps.append(self.call(function, call, results, words))
            case None, "define", [key, value]:
                self.constants[_name(key)] = self.argument(value)
            case None, "inputs", _:
                self.inputs = tuple(map(_name, args))
            case None, "outputs", _:
                self.outputs = tuple(map(self.argument, args))
            case None, "allocate", [key]:
                reuses = _name(words.pop("reuses")) if "reuses" in words else None
                self.steps.append(Allocate(_name(key), reuses))
            case None, "release", _:
                self.steps.append(Release(tuple(map(_name, args))))
            case _:
                raise _expected("a declaration or a step", node)
        if words:
            raise _expected(f"no keyword `{next(iter(words))}`", node)

    def call(self, kind: Any, node: ast.Call, results: Results, words: dict[str, ast.expr]) -> Call:
        target = self.argument(node.func)
        kwargs: dict[str, Any] = {}
        for word in node.keywords:
            value = self.argument(word.value)
            kwargs |= {word.arg: value} if word.arg else value
        return Call(
            target,
            tuple(map(self.argument, node.args)),
            kwargs,
            results,
            kind,
            _string(words.pop("op")) if "op" in words else str(target),
            frozenset(map(_name, _items(words.pop("writes", None)))),
            bool(_number(words.pop("pure"))) if "pure" in words else True,
            tuple(map(_string, _items(words.pop("origins", None)))),
        )

    def contraction(self, head: ast.Call, blocks: list[ast.stmt]) -> Contraction:
        _, args, words = _call(head)
        if len(args) != 3 or words.keys() - {"bias", "window", "keeps_result", "origins"}:
            raise _expected("contraction(result, left, right, ...)", head)
        formulas, epilogue = [], None
        for block in blocks:
            if not isinstance(block, ast.With) or epilogue:
                raise _expected("formulas, and then at most one epilogue", block)
            if _call(block.items[0].context_expr)[0] == "formula":
                formulas.append(_KernelReader(self.symbols).kernel(block, "formula"))
            else:
                epilogue = _KernelReader(self.symbols).kernel(block, "epilogue")
        result, left, right = map(self.view, args)
        return Contraction(
            result,
            left,
            right,
            self.view(words["bias"]) if "bias" in words else None,
            _window(words["window"]) if "window" in words else None,
            tuple(formulas),
            epilogue,
            bool(_number(words["keeps_result"])) if "keeps_result" in words else True,
            tuple(map(_string, _items(words.get("origins")))),
        )

    def view(self, node: ast.expr) -> View:
        if not isinstance(view := self.argument(node), View):
            raise _expected("a buffer or a view of one", node)
        return view

    def indices(self, node: ast.expr) -> tuple[Index, ...]:
        return tuple(_index(item, self.symbols) for item in _items(node))

    def argument(self, node: ast.expr) -> Any:
        if (number := _number(node)) is not None:
            return number
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name) if name in self.buffers:
                return self.buffers[name].view()
            case ast.Attribute():
                return _torch_name(node)
            case ast.List(items):
                return [self.argument(item) for item in items]
            case ast.Tuple(items):
                return tuple(self.argument(item) for item in items)
            case ast.Dict(keys, values):
                return {k and self.argument(k): self.argument(v) for k, v in zip(keys, values)}
            case ast.Call(ast.Name("ref"), [key]):
                return Ref(_name(key))
            case ast.Call(ast.Name("opaque"), [description]):
                return Opaque(_string(description))
            case ast.Call(ast.Name("device"), [description]):
                return torch.device(_string(description))
            case ast.Call(ast.Name("complex"), [real, imaginary]):
                return complex(_number(real), _number(imaginary))
            case ast.Call(ast.Name("view"), [ast.Name(name), sizes, strides, offset], words):
                if name not in self.buffers:
                    raise _expected("a view of a buffer that is declared above", node)
                buffer = self.buffers[name]
                dtype = _dtype(words[0].value) if words else buffer.dtype
                layout = self.indices(sizes), self.indices(strides), _index(offset, self.symbols)
                return View(name, dtype, buffer.device, *layout)
        return _index(node, self.symbols)


def _window(node: ast.expr) -> Sliding:
    match node:
        case ast.Tuple([*settings, ast.Constant(int(groups))]) if len(settings) == 3:
            stride, padding, dilation = (tuple(map(_number, _items(each))) for each in settings)
            return Sliding(stride, padding, dilation, groups)
    raise _expected("(stride, padding, dilation, groups)", node)


def _results(node: ast.expr) -> Results:
    if isinstance(node, ast.Tuple):
        return tuple(_results(item) for item in node.elts)
    return None if _name(node) == "_" else _name(node)
