"""Triton's kernels: on a card if there is one, and otherwise in Triton's interpreter and its compiler.

Triton chooses between those two when it is imported, so each has a process of its own, which runs this file.
"""

import os
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial

import pytest
import torch

from bdgcnn.errors import JobError
from bdgcnn.nn import BayesianDGCNN, Clouds, knn
from bdgcnn.nn.backends import checked

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is made for Linux alone")

NETWORKS = {
    "usual": {"widths": [16, 32], "fused_width": 16, "k": 4},
    "uneven": {"widths": [40, 10], "fused_width": 35, "k": 3, "pair_features": 2, "graph_features": 0},
}


def agrees(name, device):
    from bdgcnn.nn.backends import gpu

    network = BayesianDGCNN(3, 4, **NETWORKS[name])
    trunk = partial(gpu.trunk, network.architecture)
    for with_gradients in (True, False):
        assert not checked.disagreement(
            trunk, network.plain_trunk, network.architecture, torch.device(device), with_gradients
        )


def finds_neighbours_and_ignores_spare_room(device):
    from bdgcnn.nn.backends import gpu

    ptr = torch.tensor([0, 0, 1, 4, 4, 104, 111, 111])
    pos = torch.randint(5, (111, 2)) * (1 + 1e-5 * torch.rand(111, 2))
    for k, tolerance in ((5, 1e-3), (8, 0.0)):
        found = gpu.search(pos.to(device), ptr.to(device), k, tolerance).cpu()
        assert torch.equal(found.sort().values, knn(pos, ptr, k, tolerance).table.sort().values)
    architecture = BayesianDGCNN(3, 4, widths=[16], fused_width=16).architecture
    clouds = Clouds(torch.randn(11, 3), torch.randn(11, 2), torch.tensor([0, 2, 2, 11]), torch.zeros(3, 0), 9)
    roomy = replace(
        clouds,
        **{
            name: torch.nn.functional.pad(getattr(clouds, name), (0, 0, 0, 70), value=torch.nan)
            for name in ("x", "pos")
        },
    )
    weights = torch.randn(1, architecture.trunk_size, device=device, requires_grad=True)
    results = [gpu.trunk(architecture, own.to(torch.device(device)), weights) for own in (clouds, roomy)]
    assert torch.equal(*results) and not results[0][0, 1].any()
    assert torch.equal(*(torch.autograd.grad(own.sum(), weights)[0] for own in results))


def launches_of(with_gradients, **options):
    """Each launch's kernel and arguments, for a pass that runs nothing."""
    from bdgcnn.nn.backends import gpu

    launches = []
    architecture = BayesianDGCNN(8, 8, **options).architecture
    clouds = Clouds(torch.zeros(9, 8), torch.zeros(9, 2), torch.tensor([0, 4, 9]), torch.zeros(2, 0), 5)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gpu, "launch", lambda kernel, grid, *arguments: launches.append((kernel, arguments)))
        pooled = gpu.trunk(
            architecture, clouds, torch.zeros(4, architecture.trunk_size, requires_grad=with_gradients)
        )
        if with_gradients:
            pooled.sum().backward()
    return launches


def compiles(capability):
    import triton
    from triton.backends.compiler import GPUTarget

    from bdgcnn.nn.backends import gpu

    kinds = {torch.float32: "*fp32", torch.int32: "*i32", torch.int64: "*i64", int: "i32", float: "fp32"}
    done = set()
    for kernel, arguments in launches_of(True, widths=[32, 32], pair_features=4):
        given = list(zip(kernel.params, arguments, strict=True))
        constants = {own.name: value for own, value in given if own.is_constexpr}
        if (key := (kernel, *constants.values())) in done:
            continue
        done.add(key)
        signature = {
            own.name: "constexpr" if own.is_constexpr else kinds[getattr(value, "dtype", type(value))]
            for own, value in given
        }
        compiled = triton.compile(
            triton.compiler.ASTSource(kernel, signature, constants),
            GPUTarget("cuda", int(capability), 32),
            gpu.options_of(kernel),
        )
        with tempfile.NamedTemporaryFile() as file:
            file.write(compiled.asm["cubin"])
            file.flush()
            usage = subprocess.check_output(
                [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name], text=True
            )
        registers, spilled = (int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK"))
        print(kernel.__name__, registers, spilled, compiled.metadata.shared)
        assert registers <= 255 and spilled <= 64 and compiled.metadata.shared <= 48 * 1024, kernel
    assert len(done) == 14


def in_a_process(*words, **environment):
    result = subprocess.run(
        [sys.executable, __file__, *words], env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    "words", ["agrees usual", "agrees uneven", "finds_neighbours_and_ignores_spare_room"]
)
def test_the_interpreter_gives_what_plain_torch_does(words):
    in_a_process(*words.split(), "cpu", TRITON_INTERPRET="1")


@pytest.mark.parametrize("capability", ["80", "90"])
def test_each_kernel_compiles_within_a_cards_registers_and_shared_memory(capability):
    in_a_process("compiles", capability)


def test_a_pass_takes_few_launches_however_many_draws_it_has():
    assert len(launches_of(with_gradients=False)) == 15
    assert len(launches_of(with_gradients=True)) == 29


@pytest.mark.parametrize("fault", ["values", "gradients", "no Triton"])
def test_kernels_that_disagree_stop_the_job_and_name_the_way_out(monkeypatch, fault):
    network = BayesianDGCNN(3, 4, **NETWORKS["usual"])

    def trunk(clouds, weights):
        if fault == "no Triton":
            raise ImportError(fault)
        pooled = network.compiled_trunk(clouds, weights)
        return pooled * 1.001 if fault == "values" else 1.01 * pooled - 0.01 * pooled.detach()

    monkeypatch.setattr(checked, "_kernels", lambda architecture: trunk)
    with pytest.raises(JobError, match=f"{fault}.*BDGCNN_PLAIN_GPU=1"):
        checked.gpu_trunk(network.architecture, network.plain_trunk, None, torch.zeros(1, requires_grad=True))
    monkeypatch.setenv("BDGCNN_PLAIN_GPU", "1")
    assert not checked.fits_gpu(network.architecture)


@pytest.mark.cuda
def test_a_card_gives_what_plain_torch_does():
    for name in NETWORKS:
        agrees(name, "cuda")
    finds_neighbours_and_ignores_spare_room("cuda")


if __name__ == "__main__":
    torch.manual_seed(0)
    globals()[sys.argv[1]](*sys.argv[2:])
