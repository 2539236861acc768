"""Ridge regression, for architectures that solve their weights in closed form."""

import torch
from torch import Tensor

PENALTIES = torch.logspace(-4, 2, 13).tolist()
"""Those that are tried, for each feature of variance 1."""


def centred(values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return rows less their weighted mean, times the root of their weight; and that mean."""
    weights = weights.to(values)
    mean = weights @ values / weights.sum().clamp(min=1e-30)
    return (values - mean).mul_(weights.sqrt()[:, None]), mean


class Ridge:
    """Weighted least squares of y [n, outputs] on x [n, features], under any penalty.

    The intercept has no penalty.
    """

    def __init__(self, x: Tensor, y: Tensor, weights: Tensor) -> None:
        self.weights = weights.double()
        self.x, self.x_mean = centred(x.double(), weights)
        self.y, self.y_mean = centred(y.double(), weights)
        self.variances, self.axes = torch.linalg.eigh(self.x.T @ self.x)
        self.covariances = self.axes.T @ (self.x.T @ self.y)

    def solution(self, penalty: float) -> tuple[Tensor, Tensor]:
        """Return the coefficients [features, outputs] and the intercept [outputs]."""
        slopes = self.axes @ (self.covariances / (self.variances + penalty)[:, None])
        return slopes, self.y_mean - self.x_mean @ slopes

    def left_out_errors(self, penalties: list[float]) -> Tensor:
        """Return each row's error [penalties, n, outputs] when it is left out of the fit.

        An error is the target less the prediction, times the root of the row's weight.
        """
        turned, errors = self.x @ self.axes, []
        for penalty in penalties:
            shrunk = turned / (self.variances + penalty)
            leverage = (shrunk * turned).sum(1) + self.weights / self.weights.sum().clamp(min=1e-30)
            residuals = self.y - shrunk @ self.covariances
            errors.append(residuals / (1 - leverage).clamp(min=1e-12)[:, None])
        return torch.stack(errors)


def strongest_features(x: Tensor, y: Tensor, count: int, penalty: float) -> Tensor:
    """Return `count` columns of centred x, by repeatedly dropping those of least coefficients.

    `penalty` is for each column that is left.
    """
    kept = torch.arange(x.shape[1])
    while len(kept) > count:
        own = x[:, kept]
        is_wide = len(own) < len(kept)
        gram = own @ own.T if is_wide else own.T @ own
        gram.diagonal().add_(penalty * len(kept))
        factor = torch.linalg.cholesky(gram)
        slopes = own.T @ y.cholesky_solve(factor) if is_wide else (own.T @ y).cholesky_solve(factor)
        order = slopes.square().sum(1).argsort(descending=True, stable=True)
        kept = kept[order[: max(count, int(0.7 * len(kept)))]]
    return kept
