import numpy as np
import pytest
import torch

from bdgcnn.config.schema import Posterior as Settings
from bdgcnn.nn import BayesianLinear, BayesianMLP, GaussianPrior, use_weights
from bdgcnn.posterior import METHODS, make_posterior
from bdgcnn.training.optimiser import orthogonalise


@pytest.mark.parametrize("method", METHODS)
def test_a_draw_depends_on_its_seed_and_index_alone(method):
    posterior, restored = (make_posterior(BayesianMLP([3, 4, 2]), Settings(method=method)) for _ in range(2))
    restored.load_state_dict(posterior.state_dict())
    draws = posterior.train().draws(seed=5, count=6)
    assert torch.equal(restored.eval().draws(seed=5, count=3), draws[:3])
    assert len(draws.unique(dim=0)) == (1 if method == "point" else 6)


@pytest.mark.parametrize("method", METHODS)
def test_linear_regression_gives_the_known_posterior(method):
    # Orthogonal inputs make the exact posterior a product of Gaussians, which mean-field can match.
    x = torch.cartesian_prod(*[torch.tensor([-1.0, 1.0])] * 2).repeat(3, 1) * torch.tensor([1.0, 0.3])
    y = x @ torch.tensor([1.5, -2.0]) + 0.7 + torch.randn(12)
    design = torch.cat([x, torch.ones(12, 1)], dim=1)
    precision = design.square().sum(0) + 1 / 0.8**2
    exact_mean = (design.T @ y + 0.2 / 0.8**2) / precision

    layer = BayesianLinear(2, 1, GaussianPrior(0.2, 0.8), initial_sigma=0.5)
    posterior = make_posterior(layer, Settings(method=method))
    fitting, generator = posterior.start_fitting(), torch.Generator().manual_seed(0)
    optimiser = torch.optim.Adam([fitting.mean, *fitting.log_sigmas])
    for rate in np.linspace(0.02, 0, 3000):
        weights, penalty = fitting.step(generator)
        with use_weights(layer, weights):
            loss = 0.5 * (layer(x)[:, 0] - y).square().sum() + penalty
        optimiser.param_groups[0]["lr"] = rate
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    draws = posterior.draws(seed=0, count=1000)
    torch.testing.assert_close(draws.mean(0), exact_mean, atol=0.08, rtol=0)
    spread = precision.rsqrt() if method == "variational" else torch.zeros(3)
    torch.testing.assert_close(draws.std(0), spread, atol=1e-6, rtol=0.12)


@pytest.mark.parametrize("shape", [(20, 50), (50, 20)])
def test_muons_direction_keeps_the_singular_vectors_and_levels_the_values(shape):
    matrix = torch.randn(shape) * 1e-4
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    rotated = left.T @ orthogonalise(matrix) @ right.T
    torch.testing.assert_close(rotated, torch.diag(rotated.diag()), atol=1e-4, rtol=0)
    assert ((rotated.diag() > 0.65) & (rotated.diag() < 1.25)).all()
