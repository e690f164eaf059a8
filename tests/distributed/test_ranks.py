"""What needs a process group. The test runs these checks as two gloo ranks on loopback."""

import threading
import warnings

import pytest
import torch

from tests.distributed.ranks import run_ranks


def check_gathered_shapes(fd, mesh, rank):
    from torch.distributed.tensor import Replicate, Shard, _utils, init_device_mesh

    for shapes in [(2, 3), (2, 1)], [(2, 4), (2, 0)]:
        shape = torch.Size(shapes[rank])
        expected = _utils.compute_global_tensor_shape(shape, mesh, [Shard(1)])
        assert fd.gather_global_shape(shape, mesh, [Shard(-1)]) == expected == (2, 4)
    for shapes in [(2, 3), (1, 3)], [(2, 3), (2, 3, 1)], [(2, 3), (2,)]:
        with pytest.raises(ValueError, match=r"may differ only in dim 1|out of range"):
            fd.gather_global_shape(shapes[rank], mesh, [Shard(1)])
    with pytest.raises(ValueError, match="shards dim 0, but rank 1 dim 1"):
        fd.gather_global_shape((2, 2), mesh, [Shard(rank)])
    with pytest.raises(ValueError, match="1-D mesh"):
        fd.gather_global_shape((2, 2), init_device_mesh("cpu", (2, 1)), [Shard(0), Shard(1)])
    if rank == 0:  # alone, so it would hang if anything were sent
        assert fd.gather_global_shape((2, 3), mesh, [Replicate()]) == (2, 3)


def check_finding_the_mesh(fd, mesh, rows):
    op = torch.ops.aten.cat.default
    assert fd.find_mesh(op, (1, [], rows)) is fd.find_mesh(op, ([rows, rows], 0)) is mesh
    with pytest.raises(ValueError, match=r"aten\.cat\.default"):
        fd.find_mesh(op, ([torch.ones(1)], 0))


def refuses(guard, f, *args):
    try:
        with guard:
            f(*args)
    except RuntimeError as error:
        assert "redistribut" in str(error)
        return True
    return False


def check_the_guard(fd, rows, columns, whole):
    from torch.distributed.tensor import _utils

    guard, reference = fd.explicit_redistribution, _utils.ExplicitRedistributionContext
    verdicts = []
    for other in rows, whole, columns:
        for strict in False, True:
            verdicts.append(refuses(guard(strict=strict), torch.add, rows, other))
            assert verdicts[-1] == refuses(reference(strict=strict), torch.add, rows, other)
    assert verdicts == [False, False, False, True, True, True]

    named = r"aten\.add\.Tensor .* from \[Shard\(dim=\d\)\] to \[Shard\(dim=\d\)\]"
    with guard(strict=True):
        rows + columns.redistribute(placements=rows.placements)
        with guard(enable=False):
            rows + columns
        with pytest.warns(UserWarning, match=named) as caught, guard(mode="warn"):
            rows + columns
        assert caught[0].filename == __file__
        results = []
        thread = threading.Thread(target=lambda: results.append(rows + columns))
        thread.start()
        thread.join()
        assert results
        with pytest.raises(RuntimeError, match=named):
            rows + columns
    rows + columns


def check_the_guard_around_compiled_code(fd, rows, columns, whole):
    import firesteel

    guard = fd.explicit_redistribution
    compiled = torch.compile(lambda a, b: a + b, backend="firesteel", fullgraph=True)
    assert refuses(guard(), compiled, rows, columns)  # while it is traced
    for other in columns, whole:
        torch.testing.assert_close(compiled(rows, other).full_tensor(), 2 * whole.to_local())
    assert refuses(guard(), compiled, rows, columns)
    assert not refuses(guard(), compiled, rows, whole)
    assert refuses(guard(strict=True), compiled, rows, whole)
    with warnings.catch_warnings(record=True) as caught, guard(mode="warn"):
        warnings.simplefilter("always")
        for _ in range(2):
            torch.testing.assert_close(compiled(rows, columns).full_tensor(), 2 * whole.to_local())
    assert sum("aten.add.Tensor implicitly" in str(w.message) for w in caught) == 2
    assert firesteel.stats().graphs == 2


def check_all(rank, folder):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    from firesteel import distributed as fd

    mesh = init_device_mesh("cpu", (2,))
    data = torch.arange(16.0).view(4, 4)
    tensors = [distribute_tensor(data, mesh, [p]) for p in (Shard(0), Shard(1), Replicate())]
    check_gathered_shapes(fd, mesh, rank)
    check_finding_the_mesh(fd, mesh, tensors[0])
    check_the_guard(fd, *tensors)
    check_the_guard_around_compiled_code(fd, *tensors)


@pytest.mark.slow
def test_two_ranks(tmp_path):
    run_ranks(check_all, 2, tmp_path)


def test_the_guard_checks_its_mode():
    from firesteel.distributed import explicit_redistribution

    with pytest.raises(ValueError, match="'raise' or 'warn'"):
        explicit_redistribution(mode="log")
