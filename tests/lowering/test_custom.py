import pytest
import torch
from torch._inductor import config as functionalization

import firesteel
from firesteel.errors import CompileError
from tests.support import assert_matches_eager, compiled

seen = []


@torch.library.custom_op("fs_test::scale", mutates_args=())
def scale(x: torch.Tensor, by: float, label: str = "") -> torch.Tensor:
    seen.append((x.stride(), label))
    return x * by


scale.register_fake(lambda x, by, label="": torch.empty_like(x))
scale.register_autograd(
    lambda ctx, grad: (grad * ctx.by, None, None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "by", inputs[1]),
)


@torch.library.custom_op(
    "fs_test::dense", mutates_args=(), tags=[torch.Tag.needs_contiguous_strides]
)
def dense(x: torch.Tensor) -> torch.Tensor:
    seen.append(x.stride())
    return x.contiguous() + 1


dense.register_fake(lambda x: x.new_empty(x.shape))


@torch.library.custom_op("fs_test::bump", mutates_args={"first", "others", "maybe"})
def bump(
    first: torch.Tensor, others: list[torch.Tensor], maybe: torch.Tensor | None
) -> torch.Tensor:
    seen.append(first.data_ptr())
    for tensor in (first, *others, *([] if maybe is None else [maybe])):
        tensor.add_(1)
    return first.sum()


bump.register_fake(lambda first, others, maybe: first.new_empty(()))


@torch.library.custom_op("fs_test::misdescribed", mutates_args=())
def misdescribed(x: torch.Tensor, shorter: bool) -> torch.Tensor:
    return x[1:].clone() if shorter else x.t().contiguous().t()


misdescribed.register_fake(lambda x, shorter: torch.empty_like(x))


@pytest.fixture(autouse=True)
def forget_calls():
    seen.clear()


def test_an_op_gets_eagers_strides_and_its_text_unchanged():
    label = "'\"\n\\ é {0} #"
    x = torch.randn(3, 5)
    assert_matches_eager(
        lambda x: scale(x.t() + 1, 2.0, label) - 1, x, fallbacks={"fs_test.scale.default"}
    )
    assert seen == [((1, 5), label)] * 2


def test_an_op_that_needs_contiguous_strides_gets_them():
    compiled(lambda x: dense(x.t() * 2))(torch.randn(3, 5))
    assert seen == [(3, 1)]


def test_a_result_with_other_strides_than_traced_is_mended():
    x = torch.randn(3, 5)
    torch.testing.assert_close(compiled(lambda x: misdescribed(x, False) * 2)(x), x * 2)


def test_a_result_with_another_shape_than_traced_is_refused():
    with pytest.raises(
        RuntimeError, match=r"\[2, 5\] from fs_test.misdescribed.*promised.*\[3, 5\]"
    ):
        compiled(lambda x: misdescribed(x, True) * 2)(torch.randn(3, 5))


@pytest.mark.parametrize("on_bases", [True, False])
def test_a_mutating_op_writes_views_lists_and_optionals(on_bases):
    def fn(x, y):
        before, z = x * 2, y + 1
        total = bump(x[0], [x[1, 1:], z], None) + bump(y, [], z)
        return before, total, z

    with functionalization.patch(enable_auto_functionalized_v2=on_bases):
        assert_matches_eager(
            fn, torch.randn(2, 4), torch.randn(3), fallbacks={"fs_test.bump.default"}
        )


def test_a_mutating_op_writes_an_input_with_no_copy():
    x = torch.zeros(9)
    compiled(lambda x: bump(x, [], None))(x)
    assert seen == [x.data_ptr()]
    assert firesteel.stats().kernels == 0


def test_the_old_value_of_a_mutated_tensor_survives():
    def fn(x):
        y = x + 1
        old = y.clone()
        bump(y, [], None)
        return old @ y

    assert_matches_eager(fn, torch.randn(4, 4), fallbacks={"fs_test.bump.default"})


def test_tensors_that_kernels_cannot_address_go_through_aten():
    def fn(x):
        spectrum = torch.fft.rfft(x * 2)
        return (spectrum * spectrum.conj()).real + spectrum.conj().imag

    x = torch.randn(3, 8)
    torch.testing.assert_close(compiled(fn)(x), fn(x))
    assert "aten._fft_r2c.default" in firesteel.stats().fallback_ops


@pytest.mark.parametrize("op", [torch.ops.fs_test.scale, torch.ops.fs_test.scale.default])
def test_a_registered_lowering_fuses_and_can_be_removed(op):
    def fn(x):
        return scale(x.t() + 1, 3.0).relu()

    x = torch.randn(3, 5, requires_grad=True)
    with firesteel.register_lowering(op, lambda x, by, label="": x.contiguous().mul_(by)):
        assert assert_matches_eager(fn, x.detach(), dynamic=True).kernels == 1
        assert_matches_eager(fn, x)
    assert_matches_eager(fn, x, fallbacks={"fs_test.scale.default"})


def test_a_registered_lowering_replaces_a_built_in_one_and_may_use_it():
    x = torch.randn(7)
    torch.testing.assert_close(compiled(lambda x: x.sin())(x), x.sin())
    torch.compiler.reset()
    with firesteel.register_lowering(torch.ops.aten.sin, lambda x: x.sin() + 1):
        torch.testing.assert_close(compiled(lambda x: x.sin())(x), x.sin() + 1)


def test_a_wrong_lowering_is_an_error_that_names_the_op_and_the_line():
    def fn(x):
        return scale(x, 2.0)

    with (
        firesteel.register_lowering(torch.ops.fs_test.scale, lambda x, by: x[:, 1:]),
        pytest.raises(torch._dynamo.exc.BackendCompilerFailed) as failure,
    ):
        compiled(fn)(torch.randn(8, 128))
    error = failure.value.inner_exception
    assert isinstance(error, CompileError)
    for part in ("fs_test.scale.default", "float32[8, 127]", "float32[8, 128]", "scale(x, 2.0)"):
        assert part in str(error)


def test_a_lazily_negated_gradient_keeps_its_sign():
    x = torch.randn(5, requires_grad=True)
    grad = torch._neg_view(torch.randn(5))
    (got,) = torch.autograd.grad(compiled(lambda x: x * 3)(x), x, grad)
    torch.testing.assert_close(got, grad.resolve_neg() * 3)


def test_nothing_reads_a_tensor_after_its_memory_is_freed():
    def fn(x, w):
        doubled = x * 2
        x.untyped_storage().resize_(0)
        return doubled + w @ w

    x, w = torch.randn(4, 4), torch.randn(4, 4)
    want = x * 2 + w @ w
    torch.testing.assert_close(compiled(fn)(x, w), want)
    assert x.untyped_storage().size() == 0
