import pytest
import torch
from torch._higher_order_ops import associative_scan, scan
from torch._higher_order_ops.map import map as map_rows
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from firesteel._compat.machine import instruction_set
from tests.support import assert_all_match_eager, assert_matches_eager, compiled


def branching(x, y):
    def nested(x):
        return torch.cond(y.sum() > 0, lambda v: v.cos() * y, lambda v: v - y, (x,))

    return torch.cond(x.sum() > 0, lambda v: v.sin() + y, nested, (x * 2,)) + 1


def in_python(x, y):
    v = x * 2
    return (v.sin() + y if x.sum() > 0 else v.cos() * y if y.sum() > 0 else v - y) + 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_nested_cond_with_captured_values(dynamic):
    ours = compiled(branching, dynamic)
    for sign_x, sign_y in [(1, 1), (-1, 1), (-1, -1)]:
        x = (torch.rand(3, 5) * sign_x).requires_grad_()
        y = (torch.rand(5) * sign_y).requires_grad_()
        got, want = ours(x, y), in_python(x, y)
        torch.testing.assert_close(got, want)
        torch.testing.assert_close(*(torch.autograd.grad(z.sum(), (x, y)) for z in (got, want)))


def test_only_the_chosen_branch_runs():
    def fn(flag, table, ids):
        return torch.cond(flag, lambda: table[ids] * 2, lambda: table[:2] + 1)

    table, ids = torch.randn(4, 3), torch.tensor([0, 9])
    torch.testing.assert_close(compiled(fn)(torch.tensor(False), table, ids), table[:2] + 1)
    with pytest.raises(IndexError):
        compiled(fn)(torch.tensor(True), table, ids)


@pytest.mark.skipif(not hasattr(torch.ops.higher_order, "switch"), reason="torch has no switch")
def test_switch():
    from torch._higher_order_ops.switch import switch

    x = torch.randn(7)
    ours = compiled(lambda at, x: switch(at, (torch.sin, torch.cos, lambda v: v * 2), (x,)))
    for at, want in enumerate([x.sin(), x.cos(), x * 2]):
        torch.testing.assert_close(ours(torch.tensor(at), x), want)


@pytest.mark.parametrize("training", [False, True])
def test_while_loop_runs_any_number_of_times(training):
    def fn(count, x, w):
        def body(step, v):
            return step + 1, (v * w).tanh()

        return torch.while_loop(lambda step, v: step < count, body, (torch.tensor(0), x))[1]

    ours = compiled(fn)
    x, w = torch.randn(3, 3, requires_grad=training), torch.randn(3, requires_grad=training)
    want = x
    for count in range(4):
        got = ours(torch.tensor(count), x, w)
        torch.testing.assert_close(got, want)
        assert got.data_ptr() != x.data_ptr()
        if training and count:
            torch.testing.assert_close(
                *(torch.autograd.grad(z.sum(), w, retain_graph=True) for z in (got, want))
            )
        want = (want * w).tanh()


def test_while_loop_carries_an_integer():
    def fn(x):
        return torch.while_loop(lambda n, v: n < 4, lambda n, v: (n + 1, v * 2 + n), (0, x))

    x = torch.randn(5)
    count, value = compiled(fn)(x)
    assert count == 4
    torch.testing.assert_close(value, x * 16 + 11)


def test_scan_and_map_with_gradients():
    def fn(start, xs, w):
        def step(carry, x):
            carry = (carry @ w + x).tanh()
            return carry, carry * 2

        last, ys = scan(step, start, xs)
        return last, map_rows(lambda y, w: y.sin() @ w, ys, w)

    def in_a_loop(carry, xs, w):
        ys = [carry := (carry @ w + x).tanh() for x in xs]
        return carry, (torch.stack(ys) * 2).sin() @ w

    args = [torch.randn(shape, requires_grad=True) for shape in [(2, 3), (4, 2, 3), (3, 3)]]
    got, want = compiled(fn)(*args), in_a_loop(*args)
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(
        *(torch.autograd.grad(a.sum() + b.sum(), args) for a, b in (got, want))
    )


def test_associative_scan_keeps_its_order():
    def compose(earlier, later):
        return earlier[0] * later[0], earlier[1] * later[0] + later[1]

    def fn(a, b):
        return associative_scan(compose, (a, b), dim=0, combine_mode="generic")[1]

    a, b = torch.rand(6, 4), torch.randn(6, 4)
    state = torch.zeros(4)
    want = torch.stack([state := state * scale + shift for scale, shift in zip(a, b)])
    torch.testing.assert_close(compiled(fn)(a, b), want)


def test_a_nested_region_compiles_once():
    @torch.compiler.nested_compile_region
    def layer(x, w):
        return (x @ w).relu() + x

    def fn(x, *weights):
        for w in weights:
            x = layer(x, w)
        return x

    tensors = [torch.randn(4, 4) for _ in range(4)]
    stats = assert_matches_eager(fn, *tensors, options={"reuse_blocks": False})
    assert (stats.kernels, stats.library_ops) == (1, {"aten.mm.default": 1})
    assert_matches_eager(fn, *[t.requires_grad_() for t in tensors])


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_is_right():
    mask = create_block_mask(lambda b, h, q, k: q >= k, 1, 1, 16, 16, device="cpu")
    bias = torch.randn(2)

    def fn(q, k, v):
        return flex_attention(q * 2, k, v, lambda s, b, h, i, j: s + bias[h] * (i - j), mask) + 1

    calls = [tuple(torch.randn(1, 2, 16, 16) for _ in "qkv")]
    has_kernel = instruction_set() in ("avx2", "avx512")
    assert_all_match_eager(fn, calls, fallbacks=["higher_order.flex_attention"] * (not has_kernel))
