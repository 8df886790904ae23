"""The last layer's exact posterior, by Pyro's NUTS, with the other layers held at the point estimate."""

import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from bdgcnn.config.schema import PosteriorSection
from bdgcnn.errors import InputError
from bdgcnn.nn.weights import bayesian_layers
from bdgcnn.posterior.base import Problem
from bdgcnn.posterior.last_layer import LastLayerSamples
from bdgcnn.progress import log

LARGEST_GOOD_R_HAT = 1.01

#: Minus the log posterior, as a function of the last layer's weights.
Potential = Callable[[Tensor], Tensor]


class Hmc(LastLayerSamples):
    """Hamiltonian Monte Carlo, by the No-U-Turn Sampler (Hoffman and Gelman 2011, arXiv:1111.4246).

    It samples prior × likelihood^(effective events / events / β), with β = `posterior.hmc.beta`. `network`
    and `spec` are as for `Posterior`.
    """

    def __init__(self, network: nn.Module, spec: PosteriorSection) -> None:
        super().__init__(network, spec, spec.hmc.chains * spec.hmc.samples)

    def check_can_train(self) -> None:
        """Raise InputError if Pyro is not installed."""
        if not importlib.util.find_spec("pyro"):
            raise InputError("posterior.method: hmc needs Pyro. Install bdgcnn with its extra 'hmc'.")

    def _potential(self, problem: Problem) -> Potential:
        """Minus the log posterior of the last layer's weights. The layers below it are run only once."""
        last = bayesian_layers(self.network)[-1]
        features, targets, event_weights = self.last_layer_inputs(problem, problem.events)
        prior_mean = last.prior_mean.detach().double().cpu().flatten()
        scale = last.prior_log_scale.exp().item()
        power = problem.effective_events / problem.events / self.spec.hmc.beta

        def potential(vector: Tensor) -> Tensor:
            nll = problem.nll((features @ vector.view(last.mean.shape)).unsqueeze(0), targets)
            prior = 0.5 * ((vector - prior_mean) / scale).square().sum()
            return power * problem.total(nll, event_weights) + prior

        return potential

    def _run_chains(self, potential: Potential, start: Tensor, seed: int) -> tuple[Tensor, int]:
        """The samples [chains, samples, last layer's weights], and how many trajectories diverged."""
        from pyro.infer import MCMC, NUTS

        spec = self.spec.hmc
        centre, to_weights = _whitening(potential, start)

        def whitened(position: dict[str, Tensor]) -> Tensor:
            return potential(centre + to_weights @ position["white"])

        chains = []
        divergences = 0
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            for _ in range(spec.chains):
                kernel = NUTS(potential_fn=whitened, adapt_mass_matrix=False, max_tree_depth=8)
                # Each chain starts farther out than the posterior reaches, as R-hat assumes.
                begin = {"white": 2 * torch.randn_like(centre)}
                chain = MCMC(kernel, spec.samples, spec.warmup, initial_params=begin, disable_progbar=True)
                chain.run()
                chains.append(centre + chain.get_samples()["white"] @ to_weights.T)
                divergences += len(chain.diagnostics()["divergences"]["chain 0"])
        return torch.stack(chains), divergences

    def finish(self, problem: Problem, seed: int) -> dict[str, Any]:
        """Sample the last layer on `problem`, with that `seed`, and warn if the chains have not converged.

        Returns the largest R-hat, which nears 1 as the chains agree, the smallest effective sample size, and
        the number of divergences.
        """
        from pyro.ops.stats import effective_sample_size, split_gelman_rubin

        start = bayesian_layers(self.network)[-1].mean.detach().view(-1).double().cpu()
        samples, divergences = self._run_chains(self._potential(problem), start, seed)
        self.offsets.copy_(samples.flatten(0, 1) - start)
        r_hat = split_gelman_rubin(samples).max().item()
        sizes = effective_sample_size(samples)
        # Anticorrelated samples can make the estimate negative, which means better than independent.
        smallest = sizes.where(sizes > 0, len(self.offsets)).min().item()
        log.info("NUTS: largest R-hat %.3f, smallest effective sample size %.0f", r_hat, smallest)
        if not r_hat <= LARGEST_GOOD_R_HAT or divergences:
            log.warning(
                f"NUTS has not converged: R-hat is {r_hat:.3f} (at most {LARGEST_GOOD_R_HAT:.2f} is good), "
                f"with {divergences} divergences. Raise posterior.hmc.samples."
            )
        return {"r_hat": r_hat, "effective_sample_size": smallest, "divergences": divergences}


def _whitening(potential: Potential, start: Tensor) -> tuple[Tensor, Tensor]:
    """The mode, and a matrix that maps a unit Gaussian to about the posterior: NUTS then needs few steps."""
    mode = start.clone().requires_grad_()
    optimiser = torch.optim.LBFGS([mode], max_iter=200, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimiser.zero_grad()
        value = potential(mode)
        value.backward()
        return value.detach()

    optimiser.step(closure)
    values, vectors = torch.linalg.eigh(torch.autograd.functional.hessian(potential, mode.detach()))
    return mode.detach(), vectors * values.abs().clamp(min=1e-6).rsqrt()
