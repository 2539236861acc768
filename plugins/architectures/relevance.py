"""Weighs groups of features by how well they explain the targets, before a ridge regression."""

from collections.abc import Sequence

import torch
from torch import Tensor

_UPDATES = 5
"""Few, so that a handful of samples cannot move the weights far from where they start."""


def group_scales(
    x: Tensor, y: Tensor, groups: Tensor, start: Tensor, penalties: Sequence[float]
) -> Tensor:
    """Return a factor for each column of centred x, under which the columns' mean variance is 1.

    Ridge regression is a Gaussian process whose kernel sums those of the `groups`. From the factors
    `start`, each update moves a group's share towards the most marginal likelihood of centred y.
    """
    x, y, scales = x.double(), y.double(), start.double()
    variances, noise = x.square().mean(0), x.new_tensor(penalties)
    for _ in range(_UPDATES):
        scales = _of_unit_variance(scales, variances)
        z = x * scales / len(scales) ** 0.5
        spectrum, axes = torch.linalg.eigh(z @ z.T)
        # Centring has emptied the first axis.
        z, wanted, totals = axes[:, 1:].T @ z, axes[:, 1:].T @ y, spectrum[1:] + noise[:, None]
        misfits = totals.reciprocal() @ wanted.square().sum(1) / len(z)
        best = (misfits.log() + totals.log().mean(1)).argmin()
        weighed = z / totals[best, :, None]
        explained = (weighed.T @ wanted).square().sum(1) / misfits[best]
        ratios = groups.bincount(explained) / groups.bincount((weighed * z).sum(0))
        scales = scales * ratios.where((ratios > 0) & ratios.isfinite(), 1).sqrt()[groups]
    return _of_unit_variance(scales, variances).float()


def _of_unit_variance(scales: Tensor, variances: Tensor) -> Tensor:
    deviation = (scales.square() * variances).mean().sqrt()
    return scales / deviation.where(deviation > 0, 1)
