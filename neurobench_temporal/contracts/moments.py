"""Statistics over all steps and samples, as a batch norm uses them."""

from typing import NamedTuple

from torch import Tensor


class Moments(NamedTuple):
    """Of each current [width], over all `rows`. The variance is the biased one."""

    mean: Tensor
    variance: Tensor
    rows: int


def mean_and_covariance(x: Tensor) -> tuple[Tensor, Tensor]:
    """Of the rows of x [T, B, N]."""
    columns = x.permute(2, 0, 1).flatten(1).contiguous()
    centred = columns - (mean := columns.mean(1))[:, None]
    return mean, centred @ centred.T / columns.shape[1]
