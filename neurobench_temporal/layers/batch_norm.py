"""Batch norm for sequences [T, B, N]."""

from collections.abc import Callable

from torch import Tensor, nn

from ..contracts.moments import Moments


class SequenceBatchNorm(nn.BatchNorm1d):
    """Batch norm of x [T, B, N] over steps and samples. `norm(x, mask)` leaves padding out."""

    def forward(self, input: Tensor, mask: Tensor | None = None) -> Tensor:
        if mask is None:
            return super().forward(input.flatten(0, 1)).view(input.shape)
        return input.new_zeros(input.shape).index_put((mask,), super().forward(input[mask]))

    def scale_and_shift(self, moments: Callable[[], Moments]) -> tuple[Tensor, Tensor]:
        """What `forward` multiplies by and then adds. It updates the running statistics too."""
        mean, variance = self.running_mean, self.running_var
        if self.training or mean is None or variance is None:
            mean, variance, _ = found = moments()
            self._track(found)
        scale = (variance + self.eps).rsqrt() * (1 if self.weight is None else self.weight)
        return scale, (0 if self.bias is None else self.bias) - mean * scale

    def _track(self, moments: Moments) -> None:
        mean, variance, batches = self.running_mean, self.running_var, self.num_batches_tracked
        if self.track_running_stats and not (mean is None or variance is None or batches is None):
            batches += 1
            share = 1 / int(batches) if self.momentum is None else self.momentum
            mean.lerp_(moments.mean.detach(), share)
            variance.lerp_(moments.variance.detach() * (moments.rows / (moments.rows - 1)), share)
