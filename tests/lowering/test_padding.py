import torch
from torch.nn.functional import pad

from tests.lowering.samples import floats, integers, leaf, transposed
from tests.lowering.tracing import assert_all_match_eager, assert_matches_eager


def test_constant_padding():
    def padded(x, empty, whole):
        return (
            (pad(x, (2, 9, 1, 0), value=-torch.inf), pad(x, (-1, 2, 3, -2)), pad(x, (-5, 0))),
            1 / pad(x, (1, 0), value=-0.0),
            (pad(empty, (1, 1, 2, 0), value=3), pad(whole, (0, 1), value=7)),
            pad(whole > 0, (1, 1), value=True),
        )

    assert_matches_eager(padded, transposed(3, 5), floats(0, 3), integers(-5, 5, 1))


def test_padding_fuses_and_hides_what_its_input_computes_outside():
    assert assert_matches_eager(lambda x: pad(x.exp(), (3, 2)) + 1, floats(4, 9)).kernels == 1


def test_edges_and_their_gradients():
    def padded(line, plane, volume):
        return (
            (pad(line, (3, 1), "reflect"), pad(line, (6, -1), "replicate")),
            (pad(plane, (-1, 2, 1, 2), "reflect"), pad(volume, (1, 2, 0, 1, 2, 2), "replicate")),
        )

    assert_matches_eager(padded, leaf(2, 4), leaf(1, 2, 3, 5), leaf(1, 1, 1, 2, 3))


def test_dynamic_sizes_and_widths():
    def padded(x):
        return pad(x, (1, x.shape[0]), value=2), pad(x, (2, 1), "reflect")

    calls = [(floats(3, 5),), (floats(9, 17),)]
    assert assert_all_match_eager(padded, calls, dynamic=True).graphs == 1


def test_wide_ends_are_written_apart_from_the_rows():
    def padded(x):
        return (
            (pad(x, (13, 20), value=-0.5), pad(x.bfloat16(), (0, 19, 1, 2)), pad(x, (1, 11))),
            (pad(x, (9, 10, 2, 1), "reflect"), pad(x, (17, 0, -1, 3), "replicate")),
        )

    assert_matches_eager(padded, floats(2, 5, 21), atol=0, rtol=0)
