"""Causal filters along the time axis of [T, B, features]."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

MOST_DIRECT_TAPS = 8


def strided(x: Tensor, stride: int) -> Tensor:
    """The steps of x [copies, T, ...] that are a whole number of strides before the last."""
    return x if stride == 1 else x[:, (x.shape[1] - 1) % stride :: stride]


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, dilation: int = 1, stride: int = 1
) -> Tensor:
    """A causal `conv1d` with weights [n, m or 1, taps] on x [copies, T, B, m], then `strided`."""
    if dilation > 1 and x.is_cpu and torch.is_autocast_enabled("cpu"):
        # oneDNN's dilated gradient in bf16 overruns its memory. Interleaved sequences need none.
        steps, batch = x.shape[1:3]
        x = functional.pad(x, (0, 0, 0, 0, 0, -steps % dilation))
        y = convolve(x.reshape(len(x), -1, dilation * batch, x.shape[3]), weight, bias)
        return strided(y.reshape(len(y), -1, batch, y.shape[3])[:, :steps], stride)
    # As a channels-last picture of T rows and B columns, the sequence needs no transposing.
    past = (weight.shape[2] - 1) * dilation - (x.shape[1] - 1) % stride
    picture = functional.pad(x, (0, 0, 0, 0, past, 0)).permute(0, 3, 1, 2)
    weight = weight[..., None].contiguous(memory_format=torch.channels_last)
    groups = x.shape[3] // weight.shape[1]
    y = functional.conv2d(picture, weight, bias, (stride, 1), 0, (dilation, 1), groups)
    return y.permute(0, 2, 3, 1)


def causal_filter(x: Tensor, kernel: Tensor, steps: int, *, direct: bool = False) -> Tensor:
    """y[t] = Σ_lag x[t − lag] · kernel[lag] for t < steps, with x zero outside its own steps.

    The kernel is [lags, m, n], or [lags, m] to filter each feature alone. Long ones go by FFT,
    whose rounding errors reach earlier steps, unless `direct` forbids it.
    """
    x, kernel = x[:steps], kernel[:steps]
    if len(kernel) > MOST_DIRECT_TAPS and not direct:
        y = _FourierFilter.apply(x, kernel, min(steps, len(x) + len(kernel) - 1))
        return _extended(y, steps)
    weight = (kernel if kernel.dim() == 3 else kernel[:, None]).flip(0).permute(2, 1, 0)
    return convolve(_extended(x, steps)[None], weight).squeeze(0)


def _extended(x: Tensor, steps: int) -> Tensor:
    return x if len(x) == steps else functional.pad(x, (0, 0, 0, 0, 0, steps - len(x)))


class _FourierFilter(torch.autograd.Function):
    """Autograd would take each real transform back through a complex one of twice the cost."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, kernel: Tensor, steps: int) -> Tensor:
        ctx.steps, ctx.lags, ctx.mixes = len(x), len(kernel), kernel.dim() == 3
        # Any shorter, and the end of the sequence would wrap around to its start.
        ctx.size = _smooth_size(len(x) + len(kernel) - 1)
        signal, response = (_spectrum(ctx, part) for part in (x, kernel))
        ctx.save_for_backward(signal, response)
        return _sequence(ctx, signal @ response if ctx.mixes else signal * response[:, None], steps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, None]:
        signal, response = ctx.saved_tensors
        error, x_gradient = _spectrum(ctx, gradient), None
        if ctx.needs_input_grad[0]:
            back = error @ response.mH if ctx.mixes else error * response.conj()[:, None]
            x_gradient = _sequence(ctx, back, ctx.steps)
        correlation = signal.mH @ error if ctx.mixes else (signal.conj() * error).sum(1)
        return x_gradient, _sequence(ctx, correlation, ctx.lags), None


def _spectrum(ctx: Any, sequence: Tensor) -> Tensor:
    sequence = sequence.to(torch.promote_types(sequence.dtype, torch.float32))
    spectrum = torch.fft.rfft(sequence.movedim(0, -1), ctx.size).movedim(-1, 0)
    return spectrum.contiguous() if ctx.mixes else spectrum


def _sequence(ctx: Any, spectrum: Tensor, steps: int) -> Tensor:
    return torch.fft.irfft(spectrum, ctx.size, 0)[:steps].contiguous()


def _smooth_size(least: int) -> int:
    """A size from `least` up that has small prime factors only."""
    return min(odd << (-(-least // odd) - 1).bit_length() for odd in (1, 3, 5, 7, 9, 15))
