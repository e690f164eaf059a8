import torch

from tests.support import assert_matches_eager


def test_equal_matmuls_run_once():
    stats = assert_matches_eager(lambda x: (x @ x).sin() + (x @ x).cos(), torch.randn(4, 4))
    assert stats.library_ops == {"aten.mm.default": 1}


def test_equal_results_stay_apart_also_behind_views():
    assert_matches_eager(lambda x: (x @ x, x @ x, (x + 1).t(), (x + 1)[0]), torch.randn(4, 4))


def test_constants_that_python_calls_equal_are_not():
    def fn(x, counts):
        return 1 / (x * 0.0) - 1 / (x * -0.0), (counts * 1 // 2) + (counts * 1.0 / 2)

    assert_matches_eager(fn, torch.ones(3), torch.arange(3))
