"""The CPU backend. Numba is imported when a kernel is first needed, not when plugins load."""

from collections.abc import Sequence

import torch
from torch import Tensor

import neurobench_temporal as ntb
from neurobench_temporal import compiler


class NumbaCpu(ntb.StackBackend):
    """Generated CPU kernels, with the time loop and the synapses inside."""

    name = "numba"
    priority = 10
    device_type = "cpu"

    def refusal(self, layer: ntb.SpikingLayer, x: Tensor) -> str | None:
        for tensor in (x, *layer.parameters()):
            if tensor.device.type != "cpu" or tensor.dtype != torch.float32:
                return f"it takes float32 on the CPU, not {tensor.dtype} on {tensor.device}"
        try:
            compiler.compile_layer(layer, x.device)
        except compiler.Unsupported as error:
            return str(error)
        return None

    def source(self, layer: ntb.SpikingLayer) -> str:
        from .render import render

        return render(compiler.compile_layer(layer, torch.device("cpu"))).source

    def activation_bytes(self, layer: ntb.SpikingLayer, steps: int, batch: int) -> int:
        output_and_gradient = 2 * steps * batch * layer.spec.size * torch.float32.itemsize
        return output_and_gradient + super().activation_bytes(layer, steps, 1)

    def run_layer(self, call: ntb.LayerCall, x: Tensor) -> tuple[Tensor, ntb.State]:
        from . import functions

        return functions.run_layer(call, x)

    def pool_stack(self, stack: ntb.Stack) -> Sequence[Tensor]:
        from . import functions

        return functions.pool_stack(stack)

    def train_stack(self, stack: ntb.Stack, head: ntb.CrossEntropyHead) -> Tensor:
        from . import functions

        return functions.train_stack(stack, head)


@ntb.hookimpl
def register_backends(register: ntb.Register) -> None:
    register(NumbaCpu)
