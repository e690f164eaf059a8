"""Programs that read one thing, which a second process changes. Run as a script, it runs them.

`CHANGED` is read as a program is set up, so the code that is traced stays the same.
"""

# ruff: noqa: E501

import importlib
import json
import os
import random
import sys
import traceback
from pathlib import Path

# What is set up, and an expression in `x` and the layer `self`. EDIT is 2 at first and then 3.
READS = {
    "edited source": ("", "x * EDIT"),
    "edited helper": ("def helper(x): return x + EDIT", "helper(x)"),
    "global": ("scale = V", "x * scale"),
    "global's type": ("scale = 2.0 if CHANGED else 2", "x + (x.long() * scale).is_floating_point()"),
    "sign of zero": ("zero = -0.0 if CHANGED else 0.0", "torch.copysign(x, x * 0 * 0 + 1) * math.copysign(1, zero)"),
    "shadowed builtin": ("if CHANGED: abs = torch.neg", "abs(x)"),
    "item of a dict": ("table = {'a': V}", "x * table['a']"),
    "key of a dict": ("table = {'b' if CHANGED else 'a': 1}", "x + ('a' in table)"),
    "order of a dict": ("table = dict([('a', 1), ('b', 2)][::-1 if CHANGED else 1])", "x * next(iter(table.values()))"),
    "length of a list": ("items = [1] * int(V)", "x * len(items)"),
    "member of a set": ("names = {'a', 'c' if CHANGED else 'b'}", "x + ('b' in names)"),
    "attribute": ("def prepare(layer): layer.scale = V", "x * self.scale"),
    "attribute of one layer": ("def prepare(layer): layer.scale = V if layer.number == 2 else 2.0", "x * self.scale"),
    "missing attribute": ("def prepare(layer): CHANGED and setattr(layer, 'extra', 1)", "x + hasattr(self, 'extra')"),
    "class attribute": ("class Holder: act = torch.nn.Tanh if CHANGED else torch.nn.ReLU", "Holder.act.forward(INSTANCE, x)\n#INSTANCE = torch.nn.ReLU()"),
    "enum": ("class Kind(enum.Enum): A, B = 1, 2\nkind = Kind.B if CHANGED else Kind.A", "x + (kind is Kind.A)"),
    "value of an enum": ("class Kind(enum.Enum): A = V", "x * Kind.A.value"),
    "config": ("config = types.SimpleNamespace(eps=V)\ndef prepare(layer): layer.config = config", "F.layer_norm(x, (4,), eps=self.config.eps)"),
    "frozen dataclass": ("@dataclasses.dataclass(frozen=True)\nclass Sizes: scale: float\nsizes = Sizes(V)", "x * sizes.scale"),
    "default argument": ("def helper(x, scale=V): return x * scale", "helper(x)"),
    "default of a method": ("class Base:\n    def go(self, x, *, by=V): return x * by\nclass Made(Base):\n    def go(self, x): return super().go(x)", "Made().go(x)"),
    "closure": ("def make(by): return lambda x: x * by\nhelper = make(V)", "helper(x)"),
    "partial": ("helper = functools.partial(torch.mul, other=V)", "helper(x)"),
    "property": ("class Holder: scale = property((lambda _: 3) if CHANGED else (lambda _: 2))\nholder = Holder()", "x * holder.scale"),
    "identity": ("first = object()\nsecond = object() if CHANGED else first", "x + (first is second)"),
    "tied weights": ("def prepare(layer): layer.other = torch.nn.Parameter(torch.ones(4)) if CHANGED else layer.linear.bias", "x + (self.other is self.linear.bias)"),
    "hook": ("def prepare(layer): CHANGED and layer.linear.register_forward_hook(lambda m, a, y: y + 1)", "x"),
    "other hook": ("def prepare(layer): layer.register_forward_hook((lambda m, a, y: y + 1) if CHANGED else (lambda m, a, y: y))", "x"),
    "global hook": ("if CHANGED: torch.nn.modules.module.register_module_forward_hook(lambda m, a, y: y * 2 if type(m) is torch.nn.Linear else y)", "x"),
    "patched method": ("if CHANGED: torch.nn.Linear.forward = lambda self, x: x @ self.weight", "x"),
    "swapped method": ("if CHANGED: torch.nn.Tanh.forward = torch.nn.Sigmoid.forward\ntanh = torch.nn.Tanh()", "tanh(x)"),
    "patched instance": ("def prepare(layer): CHANGED and setattr(layer.linear, 'forward', torch.neg)", "x"),
    "patched function": ("if CHANGED: F.gelu = torch.sin", "F.gelu(x)"),
    "patched inner function": ("if CHANGED: torch.relu = torch.sin", "F.relu(x)"),
    "patched tensor method": ("if CHANGED: torch.Tensor.cos = lambda x: x.sin()", "x.cos()"),
    "training flag": ("def prepare(layer): layer.train(CHANGED)", "x + self.training"),
    "dtype of a buffer": ("def prepare(layer): layer.register_buffer('b', torch.tensor(7, dtype=torch.int8 if CHANGED else torch.int64))", "x + self.b * 20"),
    "default dtype": ("if CHANGED: torch.set_default_dtype(torch.float64)", "x + torch.ones(1).element_size()"),
    "thread count": ("torch.set_num_threads(int(V))", "x * THREADS()\n#THREADS = torch.get_num_threads"),
    "environment": ("os.environ['SCALE'] = str(V)", "x * float(os.environ['SCALE'])"),
    "constant result": ("@torch.compiler.assume_constant_result\ndef scale(): return float(os.environ['SCALE'])\nos.environ['SCALE'] = str(V)", "x * scale()"),
    "derivative": ("class Own(torch.autograd.Function):\n    forward = staticmethod(lambda ctx, x: x * 1)\n    backward = staticmethod(lambda ctx, g: g * V)", "Own.apply(x)"),
    "custom op's derivative": ("@torch.library.custom_op('programs::same', mutates_args=())\ndef same(x: torch.Tensor) -> torch.Tensor: return x.clone()\nsame.register_fake(lambda x: torch.empty_like(x))\nsame.register_autograd(lambda ctx, g: g * V)", "torch.ops.programs.same(x)"),
}  # fmt: skip

_SOURCE = """
import dataclasses, enum, functools, math, os, types
import torch
import torch.nn.functional as F
CHANGED = os.environ["CHANGED"] == "1"
V = 3.0 if CHANGED else 2.0
def prepare(layer): pass
{setup}

class Layer(torch.nn.Module):
    def __init__(self, number):
        super().__init__()
        self.linear, self.number = torch.nn.Linear(4, 4, dtype=torch.float32), number
        prepare(self)

    def read(self, x):
        return {expression}

    def forward(self, x):
        x = self.linear(x)
        return ({in_layer}).float().tanh()

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(map(Layer, range(3)))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        {interruption}
        return {in_model}
"""


def draw(seed):
    """Place each read at random: in the layers, in the model, or after a graph break."""
    chance = random.Random(seed)
    places, ways = ("layer", "layer", "model", "after a break"), ("backend", "compile", "step")
    return [(name, chance.choice(places), chance.choice(ways)) for name in READS]


def write(folder, cases, edit):
    for number, (name, place, _) in enumerate(cases):
        setup, expression = READS[name]
        expression, _, more = expression.partition("\n#")
        source = _SOURCE.format(
            setup=f"{setup}\n{more}",
            expression=expression,
            in_layer="self.read(x)" if place == "layer" else "x",
            in_model="x" if place == "layer" else "self.layers[2].read(x)",
            interruption="torch._dynamo.graph_break()" * (place == "after a break"),
        )
        Path(folder, f"program_{number}.py").write_text(source.replace("EDIT", str(edit)))


def _outcome(number, way):
    import torch

    import firesteel

    torch.manual_seed(0)
    model = importlib.import_module(f"program_{number}").Model()
    x = torch.linspace(-1, 1, 8, dtype=torch.float32).view(2, 4).requires_grad_()
    compiled = {
        "backend": lambda: torch.compile(model, backend="firesteel"),
        "compile": lambda: firesteel.compile(model),
        "step": lambda: torch.compile(lambda x: model(x), backend="firesteel"),
    }[way]()
    firesteel.reset()
    results = []
    for run in (compiled, model):
        y = run(x)
        results.append([*y.flatten().tolist(), *torch.autograd.grad(y.sum(), x)[0][0].tolist()])
    stats = firesteel.stats()
    return [*results, stats.frames_traced, stats.frames_loaded]


def _main(folder, cases):
    """Run each in a copy of this process, since some patch torch."""
    import torch

    import firesteel

    sys.path.insert(0, folder)
    sys.dont_write_bytecode = True
    layers = [torch.nn.Sequential(torch.nn.Linear(3, 3)) for _ in range(2)]
    # Every child needs these imports. Autograd cannot be forked once it has run.
    with torch.no_grad():
        firesteel.compile(torch.nn.Sequential(*layers))(torch.ones(3))
    importlib.import_module("networkx")
    for number, (_, _, way) in enumerate(cases):
        if os.fork() == 0:
            try:
                print(json.dumps(_outcome(number, way)), flush=True)
            except BaseException:
                print(json.dumps(traceback.format_exc()), flush=True)
            os._exit(0)
        os.wait()


if __name__ == "__main__":
    _main(sys.argv[1], json.loads(sys.argv[2]))
