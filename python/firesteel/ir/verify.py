"""The invariants of kernels and plans. Tests check them after each pass; users do not pay."""

import builtins
from collections.abc import Iterable
from dataclasses import replace

import torch

from .._core.index import Expr, symbols, variables
from .contraction import formula_for, over_elements
from .dtypes import NARROW_FLOATS, STORABLE
from .kernel import (
    ACCESSES,
    EFFECTS,
    Index,
    Instr,
    Kernel,
    binding_of,
    bound_var,
    const,
    const_value,
    index_of,
    kernel_indices,
    signature,
)
from .ops import IDENTITIES, OPS
from .plan import (
    Allocate,
    Call,
    Contraction,
    Plan,
    Release,
    Step,
    leaves,
    names_in,
    plan_indices,
    reads,
    writes,
)
from .printer import format_instr, format_step

_SCATTER_COMBINES = ("add", "mul", "minimum", "maximum")


class InvalidIR(Exception):
    """A pass made a kernel or a plan that breaks an invariant."""


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise InvalidIR(problem)


def verify_kernel(kernel: Kernel) -> None:
    for loop in kernel.loops:
        is_loop = loop.kind == "var" and not loop.name.startswith("v")
        _require(is_loop, f"loop {loop}: a loop is a var whose name does not start with `v`")
    names = [loop.name for loop in kernel.loops]
    _require(len(set(names)) == len(names), f"loops {', '.join(names)}: two share a name")
    _verify_symbols(kernel_indices(kernel))
    earlier: dict[str, list[Instr]] = {}
    for position, instr in enumerate(kernel.body):
        try:
            _verify_operands(kernel, position)
            _verify_types(instr, [kernel.body[arg].dtype for arg in instr.args])
            if instr.op in ACCESSES:
                _verify_access(instr, earlier.setdefault(instr.attr.buffer, []))
        except InvalidIR as error:
            raise InvalidIR(f"{format_instr(position, instr)}: {error}") from None


def _verify_symbols(indices: Iterable[Index]) -> None:
    named: dict[str, Expr] = {}
    for symbol in {symbol for index in indices for symbol in symbols(index)}:
        _require(named.setdefault(symbol.name, symbol) == symbol, f"{symbol} has two ranges")


def _verify_operands(kernel: Kernel, position: int) -> None:
    body = kernel.body
    for arg in body[position].args:
        _require(0 <= arg < position, f"v{arg} is not defined before its use")
        _require(body[arg].op not in EFFECTS, f"v{arg} is a {body[arg].op}, which has no value")
    for variable in variables(index_of(body[position]) or 0):
        if (at := binding_of(variable)) is None:
            _require(variable in kernel.loops, f"{variable} < {variable.extent} is not a loop")
        else:
            _require(at < position and body[at].op == "bind", f"{variable} is not an earlier bind")
            _require(variable == bound_var(at, body[at].attr), f"{variable} has another extent")


def _verify_types(instr: Instr, given: list[torch.dtype]) -> None:
    op, dtype, _, attr = instr
    _require(dtype in STORABLE, f"kernels do not handle {dtype}")
    first = given[0] if given else dtype
    result, wanted = dtype, [dtype]
    if op == "const":
        _require(dtype not in NARROW_FLOATS, "a narrow float is a cast of a float32 constant")
        exact = const(const_value(instr), dtype)
        _require(repr(exact.attr) == repr(attr), f"{attr!r} is not a {dtype} value")
        wanted = []
    elif op in ("index", "scalar"):
        result, wanted = torch.int64 if op == "index" else torch.float64, []
    elif op == "bind":
        _require(not variables(attr), "an extent holds no var")
        result, wanted = torch.int64, [torch.int64]
    elif op == "load":
        wanted = [torch.bool] if given else []
    elif op in ("store", "scatter"):
        wanted = [dtype, torch.bool] if given[1:] else [dtype]
        if attr.combine is not None:
            known = attr.combine in (_SCATTER_COMBINES if op == "scatter" else ("add",))
            _require(known, f"a {op} cannot combine with {attr.combine}")
            _require(dtype in OPS[attr.combine].accepts, f"{attr.combine} does not take {dtype}")
    elif op == "cast":
        ends = {first, dtype}
        direct = ends.isdisjoint(NARROW_FLOATS) or torch.float32 in ends
        _require(direct, "a narrow float converts by way of float32")
        wanted = [first]
    elif op == "bitcast":
        _require(first.itemsize == dtype.itemsize, f"{first} has another width")
        wanted = [first]
    elif op == "where":
        wanted = [torch.bool, dtype, dtype]
    elif op in ("reduce", "scan"):
        _require(attr in IDENTITIES, f"a {op} cannot combine with {attr}")
        _require(dtype in OPS[attr].accepts, f"{attr} does not take {dtype}")
    elif op == "check":
        error = getattr(builtins, attr.error, None)
        known = isinstance(error, type) and issubclass(error, Exception)
        _require(known, f"{attr.error} is not a built-in exception")
        result, wanted = torch.bool, [torch.bool]
    else:
        _require(op in OPS, "there is no such op")
        _require(first in OPS[op].accepts, f"{op} does not take {first}")
        result, wanted = torch.bool if OPS[op].compares else first, [first] * OPS[op].arity
    _require(given == wanted, f"its operands are {given}, not {wanted}")
    _require(dtype is result, f"its type is {dtype}, not {result}")


def _verify_access(instr: Instr, earlier: list[Instr]) -> None:
    """Checks an access against the `earlier` ones to its buffer, and adds it to them."""
    buffer = instr.attr.buffer
    earlier.append(instr)
    _require(instr.dtype is earlier[0].dtype, f"{buffer} is also accessed as {earlier[0].dtype}")
    ops = {access.op for access in earlier}
    _require(not {"load", "scatter"} <= ops, f"{buffer} is both loaded and scattered to")
    if {"load", "store"} <= ops:
        in_place = len({access.attr.index for access in earlier}) == 1
        _require(in_place, f"{buffer} is loaded and stored at different indices")


def verify_contraction(step: Contraction) -> None:
    result, left, right = step.result, step.left, step.right
    for x in step.operands:
        _require(x.dtype is result.dtype, f"{x.buffer} is {x.dtype}, not {result.dtype}")
        _require(x.device == result.device, f"{x.buffer} is on {x.device}")
        _require(x.buffer != result.buffer, f"{x.buffer} is both an operand and the result")
    _require(left.rank == right.rank == result.rank, "its matrices differ in rank")
    if step.window:
        _require({*map(len, step.window[:3])} == {result.rank - 2}, "its window has another rank")
        pairs = [(result.sizes[0], left.sizes[0]), (result.sizes[1], right.sizes[0])]
    else:
        _require(result.rank in (2, 3), "a matmul has two dims, or a batch of them")
        wanted = (*left.sizes[:-1], right.sizes[-1])
        pairs = [*zip(result.sizes, wanted), (left.sizes[-1], right.sizes[-2])]
    for a, b in pairs:
        _require(a == b or Expr in (type(a), type(b)), f"the sizes {a} and {b} differ")
    computed = [(x, formula) for x in (left, right) if (formula := formula_for(step, x))]
    _require(len(computed) == len(step.formulas), "a formula does not fill one operand")
    for x, formula in computed:
        fills = writes(formula) == {x.buffer} and over_elements(formula, x, "store")
        _require(fills, f"its formula does not just store each element of {x.buffer}")
    _require(step.keeps_result or step.epilogue, "nothing sees its result")
    if step.epilogue:
        _require(
            over_elements(step.epilogue, result, "load"), "its epilogue does not load each sum once"
        )
        for name in writes(step.epilogue) & reads(replace(step, epilogue=None)):
            raise InvalidIR(f"its epilogue writes to the operand {name}")


def verify_plan(plan: Plan) -> None:
    """Checks a plan. One with no `Allocate` is taken to have no memory planned yet."""
    for name, buffer in plan.buffers.items():
        _require(name == buffer.name, f"buffer {buffer.name} is filed as {name}")
        _require(len(buffer.sizes) == len(buffer.strides), f"{name} needs a stride for each size")
    _verify_symbols(plan_indices(plan))
    names = _Names(plan)
    for number, step in enumerate(plan.steps):
        try:
            names.follow(step)
        except InvalidIR as error:
            heading = format_step(step, plan).partition("\n")[0].removesuffix(":")
            raise InvalidIR(f"step {number}, {heading}: {error}") from None
    try:
        names.use(names_in(plan.outputs))
    except InvalidIR as error:
        raise InvalidIR(f"outputs: {error}") from None


class _Names:
    """Which variables of the launcher exist, step by step."""

    def __init__(self, plan: Plan) -> None:
        self.buffers = plan.buffers
        self.live = {*plan.inputs, *plan.constants}
        self.released: set[str] = set()
        if not any(isinstance(step, Allocate) for step in plan.steps):
            self.live |= {name for name, b in plan.buffers.items() if b.source == "temporary"}

    def use(self, names: Iterable[str]) -> None:
        for name in sorted(names):
            _require(name not in self.released, f"{name} is used after its release")
            _require(name in self.live, f"{name} is not defined before its use")

    def define(self, name: str) -> None:
        _require(name not in self.live and name not in self.released, f"{name} is defined twice")
        self.live.add(name)

    def release(self, name: str) -> None:
        self.use([name])
        self.live.remove(name)
        self.released.add(name)

    def follow(self, step: Step) -> None:
        if isinstance(step, Allocate):
            self.allocate(step)
        elif isinstance(step, Release):
            for name in step.names:
                self.release(name)
        elif isinstance(step, Kernel):
            self.kernel(step)
            self.use(reads(step) | writes(step))
        elif isinstance(step, Contraction):
            for kernel in step.kernels:
                self.kernel(kernel)
            verify_contraction(step)
            self.use(reads(step) | writes(step))
            # What lives only inside it must not be used later.
            inside = {step.result.buffer}.union(*map(writes, step.formulas)) - writes(step)
            self.live -= inside
        elif isinstance(step, Call):
            self.use(reads(step) | step.writes)
            for name in filter(None, leaves(step.results)):
                self.define(name)
        else:
            self.use(step.uses)
            self.define(step.name)

    def kernel(self, kernel: Kernel) -> None:
        verify_kernel(kernel)
        for name in signature(kernel).buffers:
            _require(name in self.buffers, f"{name} is not a buffer")
            device = self.buffers[name].device
            _require(device == kernel.device, f"{name} is on {device}")

    def allocate(self, step: Allocate) -> None:
        buffer = self.buffers.get(step.buffer)
        if buffer is None or buffer.source != "temporary":
            raise InvalidIR(f"{step.buffer} is not a temporary")
        self.use(names_in([buffer.sizes, buffer.strides]))
        if step.reuses is not None:
            self.release(step.reuses)
            donor = self.buffers.get(step.reuses)
            _require(donor and donor.device == buffer.device, f"{step.reuses} is on another device")
        self.define(step.buffer)
