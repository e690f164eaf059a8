import pytest
import torch

from firesteel import pipeline
from tests.support import compiled, recorded_results


def library_calls(function, x):
    """Gives the name and the arguments of each ATen call that a compiled call makes."""
    ours = compiled(function)
    torch.testing.assert_close(ours(x), function(x), atol=1e-4, rtol=1e-4)
    with torch.profiler.profile(record_shapes=True) as profile:
        ours(x)
    return {event.name: event for event in profile.events() if event.name.startswith("aten::")}


@pytest.mark.parametrize(
    ("function", "op"),
    [(torch.linalg.svdvals, "aten::_linalg_svd"), (torch.linalg.eigvalsh, "aten::_linalg_eigh")],
)
def test_vectors_are_computed_only_for_a_gradient(function, op):
    x = torch.randn(2, 5, 5)
    assert library_calls(function, x)[op].concrete_inputs[2] is False
    assert library_calls(function, x.requires_grad_())[op].concrete_inputs[2] is not False


def test_eigenvalues_alone():
    assert "aten::linalg_eig" not in library_calls(torch.linalg.eigvals, torch.randn(4, 4))


def test_only_the_start_of_a_signal_is_made_complex(monkeypatch):
    def transformed(x):
        return torch.fft.fft2(x, s=(3, 4))

    plans = recorded_results(monkeypatch, pipeline, "schedule")
    assert "aten::_fft_c2c" in library_calls(transformed, torch.randn(2, 9, 10))
    made = [x for x in plans[0].buffers.values() if x.source == "temporary"]
    assert max(x.view().numel for x in made) <= 2 * (2 * 3 * 4)
