"""The GPU backend. CuPy is imported when a kernel is first needed, not when plugins load."""

import importlib.util
import weakref

import torch
from torch import Tensor

import neurobench_temporal as ntb
from neurobench_temporal import compiler

from .driver import Driver
from .functions import run_layer
from .stages import Compiled


class CupyCuda(ntb.Backend):
    """Generated CUDA kernels, with the whole time loop in one launch."""

    name = "cupy"
    priority = 20
    device_type = "cuda"
    replayable = True
    records = True
    driver = Driver()

    def __init__(self) -> None:
        super().__init__()
        self._compiled: weakref.WeakKeyDictionary[compiler.Program, Compiled]
        self._compiled = weakref.WeakKeyDictionary()

    def unavailable(self) -> str | None:
        if not torch.cuda.is_available() or torch.version.cuda is None:
            return "PyTorch sees no NVIDIA GPU"
        if importlib.util.find_spec("cupy") is None:
            major = torch.version.cuda.partition(".")[0]
            return f'it needs CuPy: pip install "cupy-cuda{major}x>=14.2"'
        return None

    def refusal(self, layer: ntb.SpikingLayer, x: Tensor) -> str | None:
        for tensor in (x, *layer.parameters()):
            if tensor.device.type != self.device_type or tensor.dtype != torch.float32:
                return f"it takes float32 on an NVIDIA GPU, not {tensor.dtype} on {tensor.device}"
            if tensor.device != x.device:
                return f"its input is on {x.device}, and a parameter on {tensor.device}"
        try:
            return compiler.kernel_refusal(self, layer, x, tried=layer.backend != self.name)
        except (ImportError, OSError) as error:
            return f"CuPy does not load: {str(error).strip()}"

    def run_layer(self, call: ntb.LayerCall, x: Tensor) -> tuple[Tensor, ntb.State]:
        device = x.device
        program = compiler.compile_layer(call.layer, device)
        return run_layer(program, self._compile(call.layer, device), call, x)

    def source(self, layer: ntb.SpikingLayer) -> str:
        tensors = compiler.layer_tensors(layer).values()
        device = next(iter(tensors), torch.empty(0, device=self.device_type)).device
        return self._compile(layer, device).source

    def _compile(self, layer: ntb.SpikingLayer, device: torch.device) -> Compiled:
        program = compiler.compile_layer(layer, device)
        if program not in self._compiled:
            self._compiled[program] = Compiled(program, self.driver, device)
        return self._compiled[program]


@ntb.hookimpl
def register_backends(register: ntb.Register) -> None:
    register(CupyCuda)
