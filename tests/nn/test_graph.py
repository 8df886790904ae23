import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.neighbors import NearestNeighbors

from bdgcnn.model.reference import _panels
from bdgcnn.nn import Neighbours, graph, knn
from bdgcnn.nn.kernels.ranked import ranked_distances

cloud_sizes = st.lists(st.integers(0, 140), min_size=1, max_size=4).filter(any)


def offsets(sizes):
    return torch.tensor([0, *np.cumsum(sizes)])


def as_sets(neighbours):
    return [sorted(index for index in row if index >= 0) for row in neighbours.table.tolist()]


def both_paths(x, sizes, k, tolerance=0.0):
    ptr = offsets(sizes)
    return knn(x, ptr, k, tolerance), graph.plain_knn(x, ptr, k, tolerance, max(sizes))


@given(cloud_sizes, st.integers(1, 40), st.integers(1, 20), st.integers(1, 9), st.integers(0, 99))
def test_ties_go_to_the_earlier_point_for_any_k_and_size(sizes, k, axes, grid, seed):
    x = np.random.default_rng(seed).integers(0, grid, (sum(sizes), axes))
    expected = []
    for start, size in zip(offsets(sizes).tolist(), sizes, strict=False):
        cloud = x[start : start + size]
        distances = np.square(cloud[:, None] - cloud[None]).sum(-1)
        expected += [sorted(start + row[:k]) for row in np.argsort(distances, kind="stable")]
    for neighbours in both_paths(torch.tensor(x, dtype=torch.float32), sizes, k):
        assert as_sets(neighbours) == expected


def test_a_cloud_of_5000_points_matches_scikit_learn(monkeypatch):
    monkeypatch.setattr(graph, "DIFFERENCES_AT_ONCE", 2**22)
    x = torch.randn(5000, 3)
    expected = NearestNeighbors(n_neighbors=11).fit(x.numpy()).kneighbors(x.numpy())[1]
    for neighbours in both_paths(x, [5000], 11):
        assert as_sets(neighbours) == np.sort(expected).tolist()


def test_distances_one_rounding_step_apart_are_told_apart():
    x = torch.tensor([[0.0], [1 + 2**-23], [-1.0], *[[9.0 + 2.0**n] for n in range(30)]])
    for neighbours in both_paths(x, [33], 2):
        assert as_sets(neighbours)[0] == [0, 2]


def test_a_tolerance_keeps_rounding_from_breaking_ties():
    grid = torch.cartesian_prod(torch.arange(9.0), torch.arange(9.0))
    exact, rounded = as_sets(knn(grid, offsets([81]), 8)), grid * 0.0061 + 3.0
    assert as_sets(knn(rounded, offsets([81]), 8)) != exact
    for neighbours in both_paths(rounded, [81], 8, tolerance=1e-3):
        assert as_sets(neighbours) == exact


@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf, 3e38])
def test_wild_coordinates_still_give_neighbours_within_the_cloud(value):
    x = torch.randn(90, 2)
    x[5:45:2] = value
    for k, tolerance in ((9, 1e-3), (8, 0)):
        table = knn(x, offsets([50, 40]), k, tolerance).table
        assert ((table[:50] >= 0) & (table[:50] < 50)).all()
        assert torch.equal(table[50:], knn(x[50:], offsets([40]), k, tolerance).table + 50)


@given(cloud_sizes, st.integers(1, 12), st.integers(1, 40))
def test_compiled_gather_max_equals_plain_with_ties(sizes, k, width):
    neighbours = knn(torch.randn(sum(sizes), 2), offsets(sizes), k)
    values = torch.randint(-3, 3, (sum(sizes), width)).float().requires_grad_()
    compiled, plain = neighbours.gather_max(values), neighbours.reduce(neighbours.gather(values), "max")
    assert torch.equal(compiled, plain)
    upstream = torch.randn_like(plain)
    torch.testing.assert_close(*(torch.autograd.grad(out, values, upstream) for out in (compiled, plain)))


def test_kernels_are_never_handed_indices_out_of_bounds():
    with pytest.raises(ValueError, match="ptr must rise"):
        knn(torch.randn(5, 2), torch.tensor([0, 9]), 2)
    for row in ([0, 7], [0, -1, 0], [-1, -1]):
        with pytest.raises(ValueError, match="not built from these"):
            Neighbours(torch.tensor([row])).gather_max(torch.randn(1, 4))


@given(known=st.integers(1, 200), width=st.integers(1, 20), share=st.floats(0, 1), copies=st.integers(1, 3))
def test_the_ranked_distance_is_that_of_scipy(known, width, share, copies):
    random = np.random.default_rng(known)
    reference, events = (
        random.normal(5, 1, (known, width)).repeat(copies, axis=0),
        random.normal(5, 2, (30, width)),
    )
    rank, (centre, panels) = 1 + int(share * (len(reference) - 1)), _panels(reference)
    found = np.empty(30, np.float32)
    ranked_distances(np.float32(events - centre), panels, len(reference), rank, found)
    np.testing.assert_allclose(
        found**2, np.sort(cdist(events, reference))[:, rank - 1] ** 2, rtol=1e-5, atol=1e-5
    )
