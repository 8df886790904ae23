import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_geometric.data import Batch, Data

from bdgcnn.nn import (
    BayesianDGCNN,
    Clouds,
    draw_weights,
    kl_divergence,
    mean_weights,
    use_weights,
)
from bdgcnn.nn.backends import cpu, plain


def make_clouds(sizes, features=3, event_features=0):
    """On a grid, so that the first graph is full of ties."""
    pos, ptr = torch.randint(0, 9, (sum(sizes), 2)).float(), torch.tensor([0, *np.cumsum(sizes)])
    return Clouds(
        torch.randn(sum(sizes), features), pos, ptr, torch.randn(len(sizes), event_features), max(sizes)
    )


def small_network(**options):
    return BayesianDGCNN(3, 4, **{"widths": [16, 32], "fused_width": 16, "initial_sigma": 0.3} | options)


def draws(network, count):
    return torch.stack([draw_weights(network, 0, index) for index in range(count)]).detach()


def in_double(clouds):
    return Clouds(clouds.x.double(), clouds.pos.double(), clouds.ptr, clouds.event_x.double(), clouds.largest)


@settings(max_examples=30)
@given(
    sizes=st.lists(st.integers(0, 70), min_size=1, max_size=12).filter(any),
    widths=st.lists(st.sampled_from([16, 32, 48]), min_size=1, max_size=3),
    features=st.sampled_from([1, 3, 8, 19]),
    k=st.integers(1, 20),
    graph_features=st.sampled_from([0, 5, 64]),
    seed=st.integers(0, 999),
)
def test_the_compiled_trunk_equals_plain_torch(sizes, widths, features, k, graph_features, seed):
    torch.manual_seed(seed)
    options = {"widths": widths, "k": k, "graph_features": graph_features, "fused_width": 32}
    network, clouds = BayesianDGCNN(features, 4, event_features=2, **options), make_clouds(sizes, features, 2)
    assert network.compiled_trunk is not None
    weights = draws(network, 2).requires_grad_()
    compiled, plain = network.logits(clouds, weights), network.logits(in_double(clouds), weights.double())
    torch.testing.assert_close(compiled, plain.float(), atol=1e-4, rtol=1e-4)
    with torch.no_grad():
        assert torch.equal(network.logits(clouds, weights), compiled)
    upstream = torch.randn_like(compiled) * (clouds.sizes > 0).unsqueeze(1)
    actual, expected = (torch.autograd.grad((out * upstream).sum(), weights)[0] for out in (compiled, plain))
    # Rounding can tip a single ReLU or maximum the other way, so the whole vector is compared.
    assert (actual - expected).norm() <= 2e-3 * expected.norm()


@pytest.mark.parametrize("sizes", [[1, 2, 30, 8, 9], [3]])
def test_with_pairs_the_compiled_trunk_equals_plain_torch(sizes):
    network, clouds = small_network(pair_features=3), make_clouds(sizes)
    graph = network.plain_trunk.first_graph(clouds).table
    clouds = replace(clouds, graph=graph, pairs=torch.randn(*graph.shape, 3))
    weights = draws(network, 2)[:, : network.architecture.trunk_size].requires_grad_()
    results = [trunk(clouds, weights) for trunk in (network.compiled_trunk, network.plain_trunk)]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(
        *(torch.autograd.grad(own.square().sum(), weights) for own in results), atol=1e-2, rtol=1e-3
    )


@pytest.mark.parametrize("options", [{}, {"widths": [10, 12]}, {"edge_layers": 2, "aggregation": "mean"}])
def test_a_cloud_scores_the_same_alone_in_any_batch_and_under_batched_draws(options, monkeypatch):
    monkeypatch.setattr(plain, "EDGES_AT_ONCE", 1000)
    network, clouds = small_network(**options), make_clouds([1, 7, 8, 9, 30])
    weights = draws(network, 5)
    with torch.no_grad():
        alone = [
            torch.cat(
                [network.logits(one, w[None]) for one in clouds.split([1] * 5, clouds.sizes.numpy())], 1
            )
            for w in weights
        ]
        torch.testing.assert_close(network.logits(clouds, weights), torch.cat(alone))


def test_gradients_do_not_depend_on_the_number_of_cores(monkeypatch):
    network, clouds, gradients = small_network(), make_clouds([20] * 30), []
    for cores in (1, 5):
        monkeypatch.setattr(cpu, "granted_cores", lambda cores=cores: cores)
        weights = draws(network, 1).requires_grad_()
        gradients += torch.autograd.grad(network.logits(clouds, weights).square().sum(), weights)
    assert torch.equal(*gradients)


def test_a_pyg_batch_scores_the_same_in_any_order_of_points():
    network = small_network()
    events = [
        Data(x=c.x, pos=c.pos) for c in make_clouds([40, 3, 25]).split([1, 1, 1], np.array([40, 3, 25]))
    ]
    orders = [torch.randperm(len(event.x)) for event in events]
    shuffled = [
        Data(x=event.x[order], pos=event.pos[order]) for event, order in zip(events, orders, strict=True)
    ]
    with use_weights(network, draw_weights(network, 0, 0)):
        logits = network(Batch.from_data_list(events))
        assert torch.equal(network(Batch.from_data_list(shuffled)), logits)
        torch.testing.assert_close(network(events[2]), logits[2:])
        batch = Batch.from_data_list(events)
        assert torch.equal(network(Data(x=batch.x, pos=batch.pos, batch=batch.batch)), logits)


def test_every_parameter_is_bayesian_and_gets_a_gradient():
    network = small_network()
    assert {name.rpartition(".")[2] for name, _ in network.named_parameters()} == {"mean", "log_sigma"}
    network(make_clouds([12, 20])).square().sum().backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in network.parameters())


def test_inputs_get_gradients_when_asked():
    network, clouds = small_network(), make_clouds([12])
    clouds.x.requires_grad_()
    assert torch.autograd.grad(network(clouds).sum(), clouds.x)[0].abs().sum() > 0


def test_later_graphs_follow_the_hidden_features():
    dynamic, static, clouds = small_network(), small_network(graph_features=0), make_clouds([40])
    weights = draws(dynamic, 1)
    assert not torch.allclose(dynamic.logits(clouds, weights), static.logits(clouds, weights), atol=1e-3)


def test_wrong_shapes_never_reach_the_kernels():
    network = small_network()
    with pytest.raises(ValueError, match="Expected x of shape"):
        network(make_clouds([5], features=2))
    with pytest.raises(ValueError, match="not this network's"):
        network.logits(make_clouds([5]), draws(network, 1)[:, 1:])


@pytest.mark.parametrize("options", [{}, {"edge_layers": 2, "aggregation": "mean"}])
def test_the_gpu_path_never_reads_a_value_back(options):
    # Meta tensors have shapes and no values, so anything that would wait for a GPU raises here.
    meta = torch.device("meta")
    network = small_network(**options).to(meta)
    (network(make_clouds([1, 30, 9]).to(meta)).sum() + kl_divergence(network)).backward()
    assert all(parameter.grad.shape == parameter.shape for parameter in network.parameters())


@pytest.mark.cuda
def test_a_gpu_gives_the_cpus_draws_logits_and_gradients():
    network, clouds, gpu = small_network(), make_clouds([1, 7, 8, 60]), torch.device("cuda")
    results = []
    for model, batch in ((network, clouds), (copy.deepcopy(network).to(gpu), clouds.to(gpu))):
        weights = draws(model, 3).requires_grad_()
        logits = model.logits(batch, weights)
        results.append([weights, logits, *torch.autograd.grad(logits.square().sum(), weights)])
    torch.testing.assert_close(*results, check_device=False, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("options", [{}, {"edge_layers": 3, "widths": [7, 12], "head": []}])
def test_the_description_is_that_of_the_modules(options):
    network = small_network(**options)
    architecture, vector = network.architecture, mean_weights(network)
    assert architecture.layout.size == len(vector)
    for layer, module in zip(architecture.layers, network.named_layers.values(), strict=True):
        stored = vector[architecture.start_of(layer) :][: (layer.inputs + 1) * layer.outputs]
        assert torch.equal(stored.view(layer.inputs + 1, layer.outputs), module.mean)
