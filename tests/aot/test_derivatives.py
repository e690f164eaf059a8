"""`create_graph=True` and batched gradients through compiled code."""

import copy
import weakref
from itertools import pairwise

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.autograd.functional import hessian, jacobian
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import firesteel
from firesteel.aot import bits
from firesteel.errors import CompileError
from firesteel.graph import attention
from tests.support import compiled

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def slope(y, x):
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def penalty(call, x):
    score = call(x)
    return score.mean() + (slope(score, x).flatten(1).norm(dim=1) - 1).square().mean()


def residual(call, x):
    """Burgers' equation, whose training takes third derivatives."""
    u = call(x)
    first = slope(u, x)
    return (first[:, 0] + u[:, 0] * first[:, 1] - slope(first[:, 1], x)[:, 1]).square().mean()


def trained(loss, call, model, x):
    torch.manual_seed(1)
    model.zero_grad()
    x = x.detach().requires_grad_()
    value = loss(call, x)
    value.backward()
    gradients = [torch.zeros_like(w) if w.grad is None else w.grad for w in model.parameters()]
    return value, x.grad, gradients, [*model.buffers()]


def assert_trains_like_eager(loss, model, *inputs, compile=compiled, **tolerance):
    twin = copy.deepcopy(model)
    ours = compile(twin)
    for x in inputs:
        assert_close(trained(loss, ours, twin, x), trained(loss, model, model, x), **tolerance)


def rows(*shape):
    return torch.randn(shape, dtype=torch.float64)


def mlp(*widths, activation=nn.Tanh):
    layers = [x for a, b in pairwise(widths) for x in (nn.Linear(a, b), activation())]
    return nn.Sequential(*layers[:-1]).double()


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(4), nn.Linear(4, 8), nn.Linear(8, 4)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        return x + self.dropout(self.down(F.gelu(self.up(self.norm(x)))))


def stack(depth=3, **settings):
    return nn.Sequential(*(Block(**settings) for _ in range(depth))).double()


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.first, self.last = function, mlp(4, 4), mlp(4, 4)

    def forward(self, x):
        return self.last(self.function(self.first(x)))


def test_a_physics_informed_network():
    assert_trains_like_eager(residual, mlp(2, 6, 6, 1), rows(5, 2))


@slow
@pytest.mark.parametrize("compile", [compiled, firesteel.compile])
def test_repeated_layers_share_their_derivatives_and_find_them_on_disk(compile):
    model, x = stack(4), rows(3, 4)
    assert_trains_like_eager(penalty, model, x, compile=compile)
    cold = firesteel.stats()
    assert cold.blocks > cold.unique_blocks
    torch.compiler.reset()
    firesteel.reset()
    assert_trains_like_eager(penalty, model, x, compile=compile)
    warm = firesteel.stats()
    assert (warm.cache_misses, warm.cache_hits) == (0, cold.cache_misses)
    assert warm.frames_loaded


@slow
def test_dynamic_sizes_compile_once():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2), nn.Flatten()).double()
    ours, misses = compiled(model, dynamic=True), []
    for x in (rows(3, 5, 4), rows(6, 2, 4), rows(7, 7, 4)):
        assert_close(trained(penalty, ours, model, x), trained(penalty, model, model, x))
        misses.append(firesteel.stats().cache_misses)
    assert len(set(misses)) == 1


@slow
def test_a_critic_with_pools_and_buffers_that_each_call_updates():
    model = nn.Sequential(
        *(nn.utils.parametrizations.spectral_norm(nn.Conv2d(2, 3, 3)), nn.BatchNorm2d(3)),
        *(nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(12, 1)),
    ).double()

    def loss(call, x):
        return penalty(call, x) - call(x.detach().requires_grad_() * 2).mean()

    assert_trains_like_eager(loss, model, rows(3, 2, 6, 6))


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_derivatives_see_the_numbers_that_forward_drew(monkeypatch, is_checkpointed):
    monkeypatch.setattr(bits, "FEWEST_ELEMENTS", 1)

    def noisy(x):
        return F.dropout(x, 0.5).exp()

    def call(x):
        return checkpoint(noisy, x, use_reentrant=False) if is_checkpointed else noisy(x)

    x = rows(8, 8).requires_grad_()
    y = compiled(call)(x)
    state = torch.get_rng_state()
    is_kept = y != 1
    assert 0 < is_kept.sum() < x.numel()
    assert_close(first := slope(y, x), 2 * y * is_kept)
    assert_close(slope(first, x), 4 * y * is_kept)
    assert torch.equal(torch.get_rng_state(), state)


@slow
def test_under_a_memory_budget_with_dropout():
    def compile(model):
        return compiled(model, memory_budget=0.6, eager_random=True)

    assert_trains_like_eager(penalty, stack(dropout=0.3), rows(16, 4), compile=compile)


@pytest.mark.parametrize(
    ("loss", "make"),
    [(residual, lambda: mlp(4, 6, 1)), pytest.param(penalty, stack, marks=slow)],
)
def test_a_loss_that_takes_gradients_is_one_graph(loss, make):
    model, x = make(), rows(3, 4)
    for frames_loaded in (0, 1):
        torch.compiler.reset()
        firesteel.reset()
        assert_close(trained(compiled(loss), model, model, x), trained(loss, model, model, x))
        assert firesteel.stats().frames_loaded == frames_loaded


@pytest.mark.filterwarnings("ignore:The .grad attribute")
def test_a_gradient_inside_a_graph_follows_what_happened_outside():
    def function(x, y):
        return torch.autograd.grad((x * y).sin().sum(), x, create_graph=True)[0]

    ours, x = torch.compile(function, backend="firesteel"), rows(3).requires_grad_()
    for y in (rows(3).requires_grad_(), x.exp()):
        assert_close(ours(x, y), function(x, y))
    x.register_hook(lambda gradient: gradient * 2)
    assert_close(ours(x, y := rows(3).requires_grad_()), function(x, y))


@slow
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers(kind):
    model, x = kind(3, 4), torch.randn(2, 2, 3)

    def loss(call, x):
        return penalty(lambda x: call(x)[0], x)

    assert_trains_like_eager(loss, model, x, atol=1e-5, rtol=1e-4)


def test_backward_inside_a_compiled_step():
    def step(model, x):
        penalty(model, x).backward()
        return x.grad

    model, x = mlp(4, 3, 1), rows(3, 4)
    ours = torch.compile(step, backend="firesteel")
    assert_close(*(call(model, x.clone().requires_grad_()) for call in (ours, step)))


def test_learning_to_learn():
    model = mlp(4, 5, 1, activation=nn.SiLU)

    def predict(weights, x):
        return torch.func.functional_call(model, weights, x)

    def adapted(call, x):
        weights = dict(model.named_parameters())
        for _ in range(2):
            inner = call(weights, x).square().mean()
            steps = torch.autograd.grad(inner, [*weights.values()], create_graph=True)
            weights = {name: w - 0.1 * step for (name, w), step in zip(weights.items(), steps)}
        return call(weights, x.cos()).square().mean()

    x = rows(3, 4)
    assert_close(trained(adapted, compiled(predict), model, x), trained(adapted, predict, model, x))


@pytest.mark.parametrize("create_graph", [False, pytest.param(True, marks=slow)])
def test_vectorised_jacobians_and_hessians(create_graph):
    model, x = mlp(3, 4, 2), rows(3).requires_grad_()

    def both(call):
        first = jacobian(call, x, create_graph, vectorize=True)
        second = hessian(lambda x: call(x).prod(), x, create_graph, vectorize=True)
        return first, second, create_graph and slope(first.sum() * second.square(), x)

    assert_close(both(compiled(model)), both(model))


class Cubed(torch.autograd.Function):
    """Its backward is not its derivative."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x, result := x**3)
        return result

    @staticmethod
    def backward(ctx, gradient):
        x, result = ctx.saved_tensors
        return gradient * x.sin() * result


def partly_constant(x):
    with torch.no_grad():
        scale = x.cos()
    return x.sin() * scale * x.detach().exp()


@pytest.mark.parametrize("function", [lambda x: Cubed.apply(x), partly_constant])
def test_what_autograd_is_told_holds_at_every_order(function):
    assert_trains_like_eager(penalty, Applying(function), rows(3, 4))


def test_linear_algebra_that_checks_for_errors():
    model = Applying(lambda x: torch.linalg.solve(x.t() @ x + torch.eye(4), x.t()).t())
    assert_trains_like_eager(penalty, model, rows(3, 4))


@slow
def test_attention_that_was_recognised_needs_no_input(monkeypatch):
    monkeypatch.setattr(attention, "SHORTEST", 1)
    monkeypatch.setattr(attention, "FEWEST_SCORES", 1)

    def attend(x):
        x = x + torch.randn_like(x)
        return (x.sin() @ x.cos().mT / 2).softmax(-1) @ x.tanh()

    def compile(model):
        return compiled(model, eager_random=True)

    assert_trains_like_eager(penalty, Applying(attend), rows(2, 3, 4), compile=compile)
    assert any("attention" in name for name in firesteel.stats().library_ops)


def test_the_modes_around_forward_count_and_not_those_around_backward():
    def loss(call, x):
        with sdpa_kernel(SDPBackend.MATH), torch.autocast("cpu"):
            y = call(x)
        return slope(y.float().square(), x).square().sum()

    model = Applying(lambda x: F.scaled_dot_product_attention(x, x, x)).float()
    assert_trains_like_eager(loss, model, rows(1, 2, 3, 4).float(), atol=0.02, rtol=0.05)


def test_views_updated_inputs_and_unused_outputs():
    def function(x, y):
        y.mul_(x.sin())
        z = (x * y).tanh()
        return z[0], z[1:], x.log(), x[1]

    def run(call):
        x = torch.linspace(-1, 1, 5, dtype=torch.float64).requires_grad_()
        a, b, _, d = call(x, y := x + 1)
        return slope(slope(a * b * d + y.square().sum(), x).square(), x)

    assert_close(run(compiled(function)), run(function))


def test_an_input_that_backward_does_not_need_is_not_held():
    def function(x, y):
        return (x + y).exp()

    def run(call):
        x = torch.linspace(-1, 1, 5).requires_grad_()
        call(x * 2, x * 3)
        result = call(first := x * 2, x * 3)
        memory = weakref.ref(first.untyped_storage())
        del first
        assert memory() is None
        return slope(slope(result, x), x)

    assert_close(run(compiled(function)), run(function))


def test_an_ordinary_backward_leaves_a_derivative_its_tensors():
    def function(x):
        return (x @ x).sin() @ x

    x = rows(4, 4).requires_grad_()
    first = slope(y := compiled(function)(x), x)
    y.sum().backward()
    assert_close(slope(first.square(), x), slope(slope(function(x), x).square(), x))


def test_a_weight_that_changed_is_an_error_as_in_eager():
    model, x = mlp(4, 4, 1), rows(3, 4).requires_grad_()
    first = slope(compiled(model)(x), x)
    with torch.no_grad():
        model[0].weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        first.sum().backward()


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.cos())
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


class PartlyConstant(Cubed):
    @staticmethod
    def backward(ctx, gradient):
        with torch.no_grad():
            scale = ctx.saved_tensors[0].cos()
        return gradient * scale


class WhollyConstant(Cubed):
    backward = staticmethod(torch.no_grad()(Cubed.backward))


class Once(Cubed):
    backward = staticmethod(torch.autograd.function.once_differentiable(Cubed.backward))


class Asking(Cubed):
    @staticmethod
    def backward(ctx, gradient):
        return gradient * (2 if torch.is_grad_enabled() else 3)


@pytest.mark.parametrize("kind", [PartlyConstant, WhollyConstant, Once, Asking])
def test_a_backward_that_minds_the_grad_mode_is_differentiated_once_only(kind):
    x, function = rows(3).requires_grad_(), compiled(lambda x: kind.apply(x))
    assert_close(*(torch.autograd.grad(f(x).sum(), x) for f in (function, kind.apply)))
    with pytest.raises(CompileError, match="sets or reads the grad mode"):
        slope(function(x), x)


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(scale)
        return x * scale

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0], None


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: Scaled.apply(x, x.exp()), "gives no gradient"),
        (lambda x: Sine.apply(x), "neither an input nor an output"),
        (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, [x]), "calls cond"),
    ],
)
def test_what_has_no_second_derivative_says_so(function, reason):
    x = rows(3).requires_grad_()
    with pytest.raises(CompileError, match=reason):
        slope(compiled(function)(x), x)


OPS = [
    *(lambda a, b, w: a * b, lambda a, b, w: a + b.sin(), lambda a, b, w: (a @ w).tanh()),
    *(lambda a, b, w: a.relu() * b, lambda a, b, w: F.silu(a), lambda a, b, w: a.softmax(-1)),
    *(lambda a, b, w: F.layer_norm(a, [4], w[0]), lambda a, b, w: a.clamp(-0.5, 0.5).cos()),
    *(lambda a, b, w: a / (b.square() + 1), lambda a, b, w: F.dropout(a, 0.3) * b),
    *(lambda a, b, w: a * b.detach(), lambda a, b, w: a.cumsum(0).sigmoid()),
    *(lambda a, b, w: torch.cat([a[1:], b[:1]]), lambda a, b, w: a * b.amax(0).abs()),
    *(lambda a, b, w: (a @ b.t()).log_softmax(0) @ a, lambda a, b, w: F.gelu(a) - b.mean()),
    *(lambda a, b, w: (a + torch.randn_like(a)).sin(), lambda a, b, w: a.where(b > 0, b.exp())),
]
NUMBERS = st.integers(0, 99)


@slow
@settings(max_examples=4, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
@given(st.lists(st.tuples(st.sampled_from(OPS), NUMBERS), min_size=2, max_size=4), st.booleans())
def test_random_programs_to_the_third_order(program, dynamic):
    def function(x, w):
        values = [x]
        for op, other in program:
            values.append(op(values[-1], values[other % len(values)], w))
        return values[-1] @ w

    def run(call):
        torch.manual_seed(0)
        x, w = rows(3, 4).requires_grad_(), rows(4, 4).requires_grad_()
        found = [call(x * 1, w * 1)]
        for _ in range(2):
            found.append(slope(found[-1].sin(), x))
        return found, torch.autograd.grad(sum(found).square().sum(), [x, w])

    torch.compiler.reset()
    assert_close(run(compiled(function, dynamic, eager_random=True)), run(function))
