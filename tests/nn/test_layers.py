import pytest
import torch
from torch.distributions import Normal
from torch.distributions import kl_divergence as reference_kl
from torch_geometric.nn import EdgeConv, MessagePassing

from bdgcnn.nn import (
    BayesianEdgeConv,
    BayesianLinear,
    BayesianMLP,
    GaussianPrior,
    draw_weights,
    kl_divergence,
    knn,
    mean_weights,
    use_weights,
)


def test_outputs_have_the_closed_form_mean_and_variance():
    layer, x = BayesianLinear(3, 2, initial_sigma=0.5).eval(), torch.tensor([1.0, -2.0, 0.5])
    with torch.no_grad():
        outputs = torch.stack([layer(x) for _ in range(4000)])
        with_bias = torch.cat([x, torch.ones(1)])
        torch.testing.assert_close(outputs.mean(0), with_bias @ layer.mean, atol=0.04, rtol=0)
        variance = with_bias.square() @ (2 * layer.log_sigma).exp()
        torch.testing.assert_close(outputs.var(0), variance, atol=0, rtol=0.08)


def test_kl_is_summed_over_every_weight_and_bias_with_each_layers_prior():
    mlp = BayesianMLP([4, 5, 2])
    mlp[1].set_prior(GaussianPrior(mean=0.3, scale=2.0))
    expected = sum(
        reference_kl(Normal(layer.mean, layer.log_sigma.exp()), prior).sum()
        for layer, prior in zip(mlp, [Normal(0.0, 0.5), Normal(0.3, 2.0)], strict=True)
    )
    torch.testing.assert_close(kl_divergence(mlp), expected)
    assert len(mean_weights(mlp)) == 5 * 5 + 6 * 2


def test_a_learned_prior_reaches_the_empirical_bayes_optimum():
    layer = BayesianLinear(20, 20, GaussianPrior("learned", "learned"), initial_sigma=1.0)
    layer.mean.data += 0.4
    optimiser = torch.optim.Adam([layer.prior_mean, layer.prior_log_scale], lr=0.03)
    for _ in range(400):
        optimiser.zero_grad()
        kl_divergence(layer).backward()
        optimiser.step()
    variance = layer.mean.var(correction=0) + (2 * layer.log_sigma).exp().mean()
    assert layer.prior_mean.item() == pytest.approx(layer.mean.mean().item(), abs=1e-3)
    assert layer.prior_log_scale.exp().item() == pytest.approx(variance.sqrt().item(), rel=1e-2)


def test_the_prior_is_saved_with_the_weights():
    saved, restored = BayesianLinear(3, 2, GaussianPrior(0.2, 3.0)), BayesianLinear(3, 2)
    restored.load_state_dict(saved.state_dict())
    assert kl_divergence(restored) == kl_divergence(saved)


@pytest.mark.parametrize("prior", [{"scale": 0}, {"scale": "wide"}, {"mean": float("nan")}])
def test_an_impossible_prior_is_refused(prior):
    with pytest.raises(ValueError, match="prior"):
        GaussianPrior(**prior)


def test_two_passes_before_one_backward_keep_their_own_noise():
    layer, x = BayesianLinear(3, 2), torch.randn(4, 3)
    torch.manual_seed(1)
    apart = sum(torch.autograd.grad(layer(x).square().sum(), layer.log_sigma)[0] for _ in range(2))
    torch.manual_seed(1)
    (together,) = torch.autograd.grad(layer(x).square().sum() + layer(x).square().sum(), layer.log_sigma)
    torch.testing.assert_close(together, apart)


def test_fixed_weights_hold_in_train_and_eval_and_end_with_the_block():
    mlp, x = BayesianMLP([3, 8, 2]), torch.randn(5, 3)
    with use_weights(mlp, draw_weights(mlp, seed=1, index=2)):
        assert torch.equal(mlp.train()(x), mlp.eval()(x))
    assert not torch.equal(mlp(x), mlp(x))


def test_the_noise_of_a_draw_never_changes():
    layer = BayesianLinear(1, 1, initial_sigma=1.0)
    layer.mean.data.zero_()
    assert draw_weights(layer, seed=1, index=2).tolist() == pytest.approx([-1.5452676, 0.5408459], abs=1e-6)


@pytest.mark.parametrize("aggr", ["max", "mean"])
@pytest.mark.parametrize("widths", [[16], [7], [6, 9, 5]])
@pytest.mark.parametrize("path", ["compiled", "plain", "edge_index"])
def test_edgeconv_equals_pyg_in_value_and_gradient(path, widths, aggr):
    dtype = torch.float64 if path == "plain" else torch.float32
    conv = BayesianEdgeConv(5, widths, aggr).to(dtype)
    assert isinstance(conv, MessagePassing)
    x = torch.randn(60, 5, dtype=dtype)
    x[21] = x[20]  # a tie in every maximum that one of them wins
    graph = knn(x[:, :2], torch.tensor([0, 1, 4, 10, 60]), 6)
    x.requires_grad_()
    weights = draw_weights(conv, 0, 0).detach().requires_grad_()

    def reference_mlp(edges):
        parts = weights.split([layer.mean.numel() for layer in conv.mlp])
        for depth, (part, width) in enumerate(zip(parts, widths, strict=True)):
            matrix = part.view(-1, width)
            edges = torch.nn.functional.linear(edges.relu() if depth else edges, matrix[:-1].T, matrix[-1])
        return edges

    expected = EdgeConv(reference_mlp, aggr)(x, graph.edge_index())
    with use_weights(conv, weights):
        actual = conv(x, graph.edge_index() if path == "edge_index" else graph)
    torch.testing.assert_close(actual, expected)
    upstream = torch.randn_like(actual)
    gradients = (torch.autograd.grad(out, [x, weights], upstream) for out in (actual, expected))
    torch.testing.assert_close(*gradients, atol=2e-5, rtol=1e-4)
