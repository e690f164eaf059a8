"""Results that share memory in eager share it here, also after being given eager's strides."""

import pytest
import torch

VIEWS = {
    "detached": lambda y: (y, y.detach()),
    "row": lambda y: (y, y[1]),
    "overlapping": lambda y: (y[:, :3], y[:, 1:], y[0, 2]),
    "chunks and whole": lambda y: (*y.chunk(2, 1), y.mT),
    "expanded": lambda y: (y[0], y[:1].expand(5, -1, -1)),
}


@pytest.mark.parametrize(
    ("views", "grad", "dynamic"),
    [(views, False, False) for views in VIEWS]
    + [("overlapping", True, True), ("row", True, False), ("detached", True, False)],
)
def test_views_of_a_result_that_was_updated_through_a_view(views, grad, dynamic):
    def function(x):
        y = (x + 1).mT
        y.tril_()  # Its functional form gives another layout.
        return VIEWS[views](y)

    x = torch.randn(2, 3, 4, requires_grad=grad)
    got, wanted = torch.compile(function, backend="firesteel", dynamic=dynamic)(x), function(x)
    torch.testing.assert_close(got, wanted, check_stride=True)
    if grad:
        losses = (sum(y.sin().sum() for y in results) for results in (got, wanted))
        torch.testing.assert_close(*(torch.autograd.grad(loss, x) for loss in losses))
    for results in (got, wanted):
        results[0].detach().fill_(7)
    torch.testing.assert_close(got, wanted)
