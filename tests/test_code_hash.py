import os
import subprocess
import sys
import threading
import types

import pytest
import torch

from firesteel.user_code.code_hash import code_hash

PRELUDE = """
import dataclasses, enum, functools, logging, re, torch
aten = torch.ops.aten
"""

# `{}` is the one thing that differs between two versions of `f`.
SOURCES = [
    ("def f(): return {}", "1", "1.0"),
    ("def f(): return {}", "0.0", "-0.0"),
    ("def f(x): return x {} x", "+", "-"),
    ("def f(x): return x.{}", "sin", "cos"),
    ("def f(x={}): pass", "1", "True"),
    ("def f(*, x={}): pass", "torch.int8", "torch.uint8"),
    ("def f(): return lambda: [{} for _ in ()]", "1", "2"),
    ("f = (lambda op: lambda: op)({})", "aten.add.Tensor", "aten.add.Scalar"),
    ("f = (lambda op: lambda: op)({})", "torch.sin", "torch.cos"),
    ("f = (lambda op: lambda: op)({})", "torch.nn.functional.relu", "torch.nn.functional.silu"),
    ("OPS = {{aten.sin, {}}}\ndef f(): return OPS", "aten.cos", "aten.tan"),
    ("T = torch.tensor([{}])\ndef f(): return T", "1.0", "2.0"),
    ("P = re.compile({})\nlog = logging.getLogger('a')\ndef f(): return P, log", "'a'", "'b'"),
    ("def g(): return f() + {}\ndef f(): return g()", "1", "2"),
    ("@functools.cache\ndef g(): return {}\ndef f(): return g()", "1", "2"),
    ("@torch.no_grad()\ndef f(): return {}", "1", "2"),
    ("f = functools.partial(max, key={})", "abs", "len"),
    ("class E(enum.Enum): A = 1; B = 2\ndef f(x=E.{}): pass", "A", "B"),
    ("class C:\n def g(self): return {}\nclass D(C):\n __call__ = C.g\nf = D()", "1", "2"),
    ("@dataclasses.dataclass\nclass C:\n n: int\n def g(self): pass\nf = C({}).g", "1", "2"),
]


def define(source, filename="a.py", **names):
    scope = {"__name__": __name__, **names}
    exec(compile(PRELUDE + source, filename, "exec"), scope)
    return scope["f"]


@pytest.mark.parametrize(("source", "one", "other"), SOURCES)
def test_what_a_function_depends_on_changes_its_hash(source, one, other):
    first = code_hash(define(source.format(one)))
    assert first is not None
    assert first == code_hash(define("\n\n" + source.format(one), "moved.py"))
    assert code_hash(define(source.format(other))) not in (first, None)


def test_a_helper_in_the_users_own_module_counts():
    def with_helper(value, unrelated):
        helpers = types.ModuleType("helpers")
        helpers.g, helpers.other = define(f"def f(): return {value}"), unrelated
        return code_hash(define("def f(): return helpers.g()", helpers=helpers))

    assert with_helper(1, 0) == with_helper(1, threading.Lock()) != with_helper(2, 0)


def test_what_cannot_be_read_has_no_hash():
    for value in threading.Lock(), [0] * 10**5, torch.ones(1, device="meta"), types.ModuleType("m"):
        assert code_hash(define("def f(): return value", value=value)) is None
    assert code_hash(define("def f(): import my_own_helpers")) is None


@pytest.mark.parametrize(
    "source",
    [
        "import os\ndef f(): return os.environ['A']",
        "from os import environ\ndef f(): return environ['A']",
        "from os import getenv\ndef f(): return getenv('A')",
        "def f():\n import os\n return os.getenv('A')",
        "def f(): return open('a').read()",
        "import pathlib\nP = pathlib.Path('a')\ndef f(): return P.read_text()",
        "def f(): return torch.load('a')",
        "from torch import load\ndef f(): return load('a')",
        "import numpy\ndef f(): return numpy.loadtxt('a')",
        "def f(x): return torch.ops.elsewhere.scale(x)",
        "def f(x):\n import torch as t\n return t.ops.elsewhere.scale.default(x)",
        "def f(x):\n from torch import ops\n return ops.elsewhere.scale(x)",
        "ns = torch.ops.elsewhere\ndef f(x, name): return getattr(ns, name)(x)",
        "op = torch.ops.elsewhere.scale\ndef f(x): return op(x)",
    ],
)
def test_what_may_change_unseen_has_no_hash(source):
    with torch.library._scoped_library("elsewhere", "FRAGMENT") as library:
        library.define("scale(Tensor x) -> Tensor")
        assert code_hash(define(source)) is None


def test_a_value_read_from_a_library_counts(monkeypatch):
    function = define("import sys\ndef f(x): return torch.ops.aten.sin(x), sys.argv, sys.stderr")
    before = code_hash(function)
    monkeypatch.setattr(sys, "argv", ["other"])
    assert before is not None and code_hash(function) not in (before, None)


@pytest.mark.slow
def test_the_hash_is_the_same_in_another_process():
    source = "S = {'a', 'b', 'c', aten.sin, aten.cos}\ndef f(x): return x in S or x in {'d', 'e'}"
    imports = "from firesteel.user_code.code_hash import code_hash"
    script = f"{imports}\n{PRELUDE}{source}\nprint(code_hash(f))"
    env = os.environ | {"PYTHONHASHSEED": "1"}
    output = subprocess.check_output([sys.executable, "-c", script], env=env, text=True)
    assert output.strip() == code_hash(define(source))
