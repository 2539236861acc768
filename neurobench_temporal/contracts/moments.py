"""Statistics over all steps and samples, as a batch norm uses them."""

from typing import NamedTuple

from torch import Tensor


class Moments(NamedTuple):
    """The mean and biased variance [width] of a layer's currents, over `rows` steps × samples."""

    mean: Tensor
    variance: Tensor
    rows: int


def mean_and_covariance(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean [N] and the covariance [N, N] of x [T, B, N] over steps and samples."""
    columns = x.permute(2, 0, 1).flatten(1).contiguous()
    centred = columns - (mean := columns.mean(1))[:, None]
    return mean, centred @ centred.T / columns.shape[1]
