import pytest
import torch
import torch.nn.functional as F

from firesteel.aot import bits, cheap_maps
from firesteel.graph.losses import log_probabilities
from tests.support import assert_matches_eager, compiled


def stem(x, w):
    return F.max_pool2d(F.conv2d(x, w).relu(), 3, 2)


@pytest.mark.parametrize("dynamic", [False, True])
def test_gradients_come_from_a_mask_and_narrow_indices(dynamic):
    x, w = torch.randn(2, 3, 9, 8), torch.randn(4, 3, 1, 1)
    x[0, 0, 2, 2] = torch.nan
    assert_matches_eager(stem, x.requires_grad_(), w.requires_grad_(), dynamic=dynamic)


@pytest.mark.parametrize(("side", "indices"), [(9, torch.int16), (200, torch.int32)])
def test_what_is_saved(side, indices):
    x, w = torch.randn(1, 1, side, side), torch.randn(2, 1, 1, 1, requires_grad=True)
    result = compiled(stem)(x, w)
    saved = result.grad_fn.saved_tensors
    assert [t.dtype for t in saved if t.shape[1] == 2] in (
        [torch.bool, indices],
        [indices, torch.bool],
    )


@pytest.mark.parametrize(
    "shape, dynamic", [((3, 16, 5), False), ((3, 5, 24), False), ((3, 5, 24), True)]
)
@pytest.mark.parametrize("target", ["llvm", "triton"])
def test_a_dropouts_mask_is_saved_as_bits(monkeypatch, shape, dynamic, target):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(bits, "FEWEST_ELEMENTS", 1)
    x = (torch.rand(shape) + 1).requires_grad_()
    if dynamic:
        torch._dynamo.mark_dynamic(x, 1)
    dropout = torch.compile(
        lambda x: torch.dropout(x, 0.5, True), backend="firesteel", options={"target": target}
    )
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        result = dropout(x)
    result.sum().backward()
    assert [mask.nbytes for mask in saved] == [x.numel() // 8]
    assert torch.equal(x.grad, (result != 0) * 2.0) and 0.3 < x.grad.mean() / 2 < 0.7


@pytest.mark.parametrize("classes_last", [True, False])
def test_whole_logits_are_saved_as_they_are(monkeypatch, classes_last):
    monkeypatch.setattr(log_probabilities, "FEWEST_LOGITS", 1)

    def loss(x, labels):
        logits = (x * 2).float()
        if classes_last:
            return torch.nn.functional.cross_entropy(logits.view(-1, 40), labels.view(-1))
        return torch.nn.functional.cross_entropy(logits.transpose(1, 2), labels)

    x = torch.randn(2, 3, 40, dtype=torch.bfloat16, requires_grad=True)
    labels, saved = torch.randint(40, (2, 3)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        ours = torch.compile(loss, backend="firesteel")(x, labels)
    assert [t.dtype for t in saved if t.numel() == x.numel()] == [torch.bfloat16]
    results = [(y, *torch.autograd.grad(y, x)) for y in (ours, loss(x, labels))]
    torch.testing.assert_close(*results)


def gated(x, up, gate, down):
    return (F.silu(x @ gate) * (x @ up)) @ down


def masked_attention(x, mask):
    return F.scaled_dot_product_attention(x, x, x, mask)


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_activations_result_is_not_saved(monkeypatch, dynamic):
    monkeypatch.setattr(cheap_maps, "FEWEST_ELEMENTS", 1)
    args = [torch.randn(s, requires_grad=True) for s in ((2, 3, 4), (4, 9), (4, 9), (9, 5))]
    assert_matches_eager(gated, *args, dynamic=dynamic, rtol=1e-4, atol=1e-4)
    result = compiled(gated, dynamic)(*args)
    saved = result.grad_fn.saved_tensors
    assert sum(x.numel() == 2 * 3 * 9 for x in saved) == 2


def test_a_mask_is_saved_as_booleans(monkeypatch):
    monkeypatch.setattr(cheap_maps, "FEWEST_ELEMENTS", 1)
    x, mask = torch.randn(1, 2, 7, 8, requires_grad=True), torch.ones(1, 1, 7, 7).tril().bool()
    assert_matches_eager(masked_attention, x, mask, rtol=1e-4, atol=1e-4)
    result = compiled(masked_attention)(x, mask)
    saved = result.grad_fn.saved_tensors
    assert [t.dtype for t in saved if t.shape[-2:] == (7, 7)] == [torch.bool]


def test_repeated_keys_are_saved_once(monkeypatch):
    def grouped_attention(query, key):
        key = key.sin()[:, :, None].expand(-1, -1, 3, -1, -1).reshape(1, 6, 5, 8)
        return F.scaled_dot_product_attention(query, key, key)

    monkeypatch.setattr(cheap_maps, "FEWEST_ELEMENTS", 1)
    args = [torch.randn(s, requires_grad=True) for s in ((1, 6, 7, 8), (1, 2, 5, 8))]
    assert_matches_eager(grouped_attention, *args, rtol=1e-4, atol=1e-4)
    result = compiled(grouped_attention)(*args)
    saved = result.grad_fn.saved_tensors
    assert not [x for x in saved if x.numel() == 6 * 5 * 8]
