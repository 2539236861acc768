"""The CPU backend. Numba is imported when a kernel is first needed, not when plugins load."""

from collections.abc import Sequence

import torch
from torch import Tensor

import neurobench_temporal as ntb
from neurobench_temporal import compiler

# Elsewhere, the library may have matrix units that these kernels lack.
_BEATS_BLAS = torch.backends.mkl.is_available()
_FEWEST_ROWS, _FEWEST_PRODUCTS = 64, 1 << 23
_SPARSE_SHARE = 0.25
_FEWEST_SHARED_WEIGHTS = 1 << 16


class NumbaCpu(ntb.StackBackend):
    """Generated CPU kernels, with the time loop and the synapses inside."""

    name = "numba"
    priority = 10
    device_type = "cpu"
    replayable = True
    records = True

    def refusal(self, layer: ntb.SpikingLayer, x: Tensor) -> str | None:
        for tensor in (x, *layer.parameters()):
            if not tensor.is_cpu or tensor.dtype != torch.float32:
                return f"it takes float32 on the CPU, not {tensor.dtype} on {tensor.device}"
        return compiler.kernel_refusal(self, layer, x)

    def source(self, layer: ntb.SpikingLayer) -> str:
        from .render import render

        return render(compiler.compile_layer(layer, torch.device("cpu"))).source

    def activation_bytes(self, layer: ntb.SpikingLayer, steps: int, batch: int) -> int:
        output_and_gradient = 2 * steps * batch * layer.spec.size * torch.float32.itemsize
        return output_and_gradient + super().activation_bytes(layer, steps, 1)

    def run_layer(self, call: ntb.LayerCall, x: Tensor) -> tuple[Tensor, ntb.State]:
        from . import functions

        return functions.run_layer(call, x)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if weight.dim() != 2 or not _suits_kernel(x, weight, bias):
            return super().linear(x, weight, bias)
        from .linear import Linear

        dense = torch.float32
        if torch.is_autocast_enabled("cpu"):
            dense = torch.get_autocast_dtype("cpu")
            if x.count_nonzero() > _SPARSE_SHARE * x.numel():
                return super().linear(x, weight, bias)
        return Linear.apply(x.flatten(0, -2), weight, bias, dense).unflatten(0, x.shape[:-1])

    def convolve(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        stride: Sequence[int],
        padding: Sequence[int],
    ) -> Tensor:
        if x.dim() == 4 and _suits_kernel(x.movedim(1, -1), weight, bias):
            from . import convolution

            if convolution.pays(x, weight):
                return convolution.Convolution.apply(x, weight, bias, stride, padding)
        return super().convolve(x, weight, bias, stride, padding)

    def prefers_current(self, layer: ntb.SpikingLayer, shape: Sequence[int]) -> bool:
        """A time loop has one thread for each sample, and `linear` has them all."""
        (steps, batch), weights = shape, (layer.spec.in_features or 0) * layer.width
        return (
            2 * batch <= torch.get_num_threads()
            and _BEATS_BLAS
            and weights >= _FEWEST_SHARED_WEIGHTS
            and steps * batch >= max(_FEWEST_ROWS, _FEWEST_PRODUCTS // weights)
            and not layer.rule.alters_time()
        )

    def pool_stack(self, stack: ntb.Stack) -> Sequence[Tensor]:
        from . import functions

        return functions.pool_stack(stack)

    def stack_covariance(self, calls: Sequence[ntb.LayerCall], x: Tensor) -> tuple[Tensor, Tensor]:
        from . import functions

        return functions.stack_covariance(calls, x) or super().stack_covariance(calls, x)

    def backward_pooled(self, stack: ntb.Stack, head: ntb.CrossEntropyHead) -> Tensor:
        from . import training

        return training.backward_pooled(stack, head)

    def backward_steps(self, stack: ntb.Stack, targets: Tensor, label_smoothing: float) -> Tensor:
        from . import training

        return training.backward_steps(stack, targets, label_smoothing)


def _suits_kernel(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether the product is large, of plain tensors, and not being traced or transformed."""
    tensors = [x, weight] if bias is None else [x, weight, bias]
    return (
        _BEATS_BLAS
        and not compiler.is_transformed()
        and all(
            (t.is_cpu, t.dtype, t.layout) == (True, torch.float32, torch.strided) for t in tensors
        )
        and x.shape[-1:] == weight.shape[1:2]
        and (bias is None or bias.shape == weight.shape[:1])
        and x.shape[:-1].numel() >= _FEWEST_ROWS
        and x.shape[:-1].numel() * weight.numel() >= _FEWEST_PRODUCTS
    )


@ntb.hookimpl
def register_backends(register: ntb.Register) -> None:
    register(NumbaCpu)
