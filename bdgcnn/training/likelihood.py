"""The probability of an event's label and targets, given a network's outputs."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from bdgcnn.config import Config
from bdgcnn.stats.regression import LOG_WIDTH_LIMIT


def _of_the_mixture(log_likelihoods: Tensor) -> Tensor:
    """−ln of the mean likelihood over the first axis, which is the draws."""
    draws = len(log_likelihoods)
    return -log_likelihoods[0] if draws == 1 else math.log(draws) - log_likelihoods.logsumexp(dim=0)


def label_nll(logits: Tensor, labels: Tensor, noise: float) -> Tensor:
    """[events]: minus the log of each label's probability, −ln((1 − ε) p + ε (1 − p) / (channels − 1)).

    Args:
        logits: [draws, events, channels]. p is their softmax at the label, averaged over the draws.
        labels: [events], the channels that the labels name.
        noise: ε, the share of the labels that are wrong. Those name any other channel equally often.
    """
    # A mask, since a gather's gradient is a scatter, which a GPU sums in any order.
    is_named = labels.unsqueeze(1) == torch.arange(logits.shape[2], device=logits.device)
    nll = _of_the_mixture((logits.log_softmax(dim=2) * is_named).sum(dim=2))
    if not noise or logits.shape[2] == 1:
        return nll
    stray = noise / (logits.shape[2] - 1)
    return -torch.log(stray + (1 - noise - stray) * torch.exp(-nll))


def _gaussians(outputs: Tensor, targets: int) -> tuple[Tensor, Tensor, Tensor]:
    """The means, the logarithms of the widths, and the periodic targets' cosines."""
    means, raw, cosines = outputs.tensor_split([targets, 2 * targets], dim=-1)
    return means, LOG_WIDTH_LIMIT * torch.tanh(raw / LOG_WIDTH_LIMIT), cosines


def target_nll(outputs: Tensor, truths: Tensor, is_steadied: bool, periodic: Sequence[int] = ()) -> Tensor:
    """[events, targets]: the Gaussian NLL, less its constant, and 0 where a target is not known.

    Args:
        outputs: [draws, events, ·], the means, what gives the widths, and the periodic targets' cosines.
        truths: [events, targets], scaled; NaN where one is not known.
        is_steadied: multiply each by its width, held fixed (β-NLL with β = ½; Seitzer et al. 2022,
            arXiv:2203.09168). The optimum stays, and the events that are measured best no longer drown the
            gradient of the others.
        periodic: the positions of the angles. Each is a point on the unit circle, and what is missed is the
            distance to it from the predicted sine and cosine.
    """
    means, log_widths, cosines = _gaussians(outputs, truths.shape[1])
    known = truths.nan_to_num(0.0)
    squares = (known - means).square()
    if periodic:
        columns = list(squares.unbind(2))
        for at, cosine in zip(periodic, cosines.unbind(2), strict=True):
            columns[at] = (known[:, at].sin() - means[:, :, at]).square() + (
                known[:, at].cos() - cosine
            ).square()
        squares = torch.stack(columns, dim=2)
    nll = _of_the_mixture(-0.5 * squares * torch.exp(-2 * log_widths) - log_widths)
    if is_steadied:
        nll = nll * log_widths.detach().exp().mean(dim=0)
    return nll * truths.isfinite()


class Likelihood:
    """That of the channels and targets of `config`.

    An event's truths are its channel's position and then its scaled targets, all as floats.

    The factors `balancing[channels]` on the event weights enter the logits too, on `device`. So the network's
    own stay those of the sample's mix, and nothing has to be undone afterwards.
    """

    def __init__(self, config: Config, balancing: np.ndarray, device: torch.device) -> None:
        self._offsets = (
            torch.tensor(np.log(balancing)).float().to(device) if config.training.balance else None
        )
        self._channels = len(config.channels)
        self._periodic = config.periodic_targets
        self._noise = config.training.label_noise
        # With no channels, there is nothing to weigh a single target against.
        is_alone = not config.classifies and len(config.targets) == 1
        self.target_weights = [1.0 if is_alone else target.weight for target in config.targets.values()]

    def _logits(self, outputs: Tensor) -> Tensor:
        logits = outputs[..., : self._channels] if self.target_weights else outputs
        return logits if self._offsets is None else logits + self._offsets.to(logits)

    def of_labels(self, outputs: Tensor, truths: Tensor) -> Tensor:
        """[events]: the labels' part of the `nll` of those `outputs` and `truths`."""
        return label_nll(self._logits(outputs), truths[:, 0], self._noise)

    def of_targets(self, outputs: Tensor, truths: Tensor, is_steadied: bool) -> Tensor:
        """[events]: the targets' part of the `nll` of those `outputs`, `truths` and `is_steadied`."""
        each = target_nll(outputs[:, :, self._channels :], truths[:, 1:], is_steadied, self._periodic)
        weighted = [weight * own for weight, own in zip(self.target_weights, each.T, strict=True)]
        return torch.stack(weighted).sum(dim=0)

    def nll(self, outputs: Tensor, truths: Tensor, is_steadied: bool) -> Tensor:
        """[events], from `outputs[draws, events, ·]` and `truths`. `is_steadied` is for `target_nll`."""
        nll = self.of_labels(outputs, truths)
        return nll + self.of_targets(outputs, truths, is_steadied) if self.target_weights else nll

    def simulate(self, outputs: Tensor, generator: torch.Generator) -> Tensor:
        """Truths drawn by `generator` from what the first draw of `outputs` predicts."""
        logits, of_targets = self._logits(outputs[0]), outputs[0, :, self._channels :]
        labels = torch.multinomial(logits.softmax(dim=1), 1, generator=generator)
        means, log_widths, cosines = _gaussians(of_targets, len(self.target_weights))
        means = means.clone()
        for at, cosine in zip(self._periodic, cosines.unbind(1), strict=True):
            means[:, at] = torch.atan2(means[:, at], cosine)
        noise = torch.randn(means.shape, generator=generator, device=means.device)
        return torch.cat([labels.to(means.dtype), means + log_widths.exp() * noise], dim=1)
