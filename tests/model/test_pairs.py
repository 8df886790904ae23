import awkward as ak
import numpy as np
import pytest
import torch
from toy import toy_config, write_tree

import bdgcnn
from bdgcnn.config.extras import PairsSection
from bdgcnn.model.pairs import pair_values
from bdgcnn.nn import knn


def test_the_kinematic_features_are_those_of_four_vectors():
    random = np.random.default_rng(0)
    pt, eta, phi = random.uniform(1, 20, 6), random.normal(0, 0.02, 6), np.pi + random.normal(0, 0.02, 6)
    ends = torch.tensor(np.stack([pt, eta, (phi + np.pi) % (2 * np.pi) - np.pi], axis=1), dtype=torch.float32)
    graph = knn(ends[:, 1:2], torch.tensor([0, 6]), 6)
    found = pair_values(PairsSection(energy="pt", direction=["eta", "phi"]), ends, graph).exp().numpy()
    momenta = pt * np.array([np.cosh(eta), np.cos(phi), np.sin(phi), np.sinh(eta)])
    for i, slot in np.ndindex(6, 6):
        j = graph.table[i, slot].item()
        if i != j:
            both, softer = momenta[:, i] + momenta[:, j], min(pt[i], pt[j])
            angle = np.hypot(eta[i] - eta[j], phi[i] - phi[j])
            expected = [angle, softer * angle, softer / (pt[i] + pt[j]), both[0] ** 2 - both[1:] @ both[1:]]
            np.testing.assert_allclose(found[i, slot], expected, rtol=2e-3)


def test_a_network_learns_what_only_pairs_show_and_exports_it(tmp_path, no_figures):
    random = np.random.default_rng(0)
    sizes = random.integers(2, 5, 1200)
    label = random.integers(0, 2, len(sizes))
    charge = np.repeat(random.choice([-1.0, 1.0], len(sizes)), sizes)
    charge[(np.cumsum(sizes) - 1)[label == 1]] *= -1
    lists = {name: random.uniform(1, 2, sizes.sum()) for name in ("x", "y", "e")} | {"q": charge}
    file = write_tree(
        tmp_path / "a.root",
        {"label": label} | {name: ak.unflatten(own, sizes) for name, own in lists.items()},
    )
    points = {"coordinates": ["x", "y"], "features": ["e"]}
    points["pairs"] = {
        "energy": "e",
        "direction": ["x", "y"],
        "features": ["q.i * q.j", "q.i != q.j", "-abs(x.i - x.j)"],
    }
    data = {"files": str(file), "label": "label"}
    run = bdgcnn.train(
        toy_config(file, tmp_path / "run", data=data, points=points, channels={"same": 0, "mixed": 1})
    )
    assert bdgcnn.evaluate(bdgcnn.load(run.folder), output=tmp_path / "report")["accuracy"] > 0.97
    assert bdgcnn.export(run, output=tmp_path / "m.onnx").exists()


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        ({"energy": "hit_e"}, "two angles"),
        ({"features": "hit_e * 2"}, "at which end"),
        ({"features": "sum(hit_e.i)"}, "cannot use sum"),
    ],
)
def test_pairs_that_mean_nothing_are_refused(pairs, message):
    with pytest.raises(bdgcnn.InputError, match=message):
        bdgcnn.load_config(toy_config("a", "b", points__pairs=pairs))
