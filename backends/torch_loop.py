"""The reference backend."""

from typing import Any

import torch
from torch import Tensor

import neurobench_temporal as ntb


class TorchLoop(ntb.Backend):
    """A plain PyTorch loop over time, on any device. It defines the right answer."""

    name = "torch"
    priority = 0
    replayable = True
    records = True

    def run_layer(
        self, call: ntb.LayerCall, x: Tensor, **step_options: Any
    ) -> tuple[Tensor, ntb.State]:
        layer, state = call.layer, call.state
        if layer.fuses_input:
            x, state = layer.feed(x, state, call.start)
        steps, batch = x.shape[:2]
        t = torch.arange(steps, dtype=x.dtype, device=x.device) + call.start
        signals = {**call.signals, "t": t[:, None, None].expand(-1, -1, layer.spec.size)}
        # Unbound once: indexing at each step would make the backward pass quadratic in T.
        rows = {k: v.expand(steps, batch, *v.shape[2:]).unbind() for k, v in signals.items()}
        outputs: dict[str, list[Tensor]] = {name: [] for name in ("s", *layer.recorded)}
        # Contiguous, since what `torch.randn_like` draws depends on the strides.
        for step, current in enumerate(x.contiguous().unbind()):
            now = {name: row[step] for name, row in rows.items()}
            state = layer.step(current, state, now, taps=call.taps, **step_options)
            for name, values in outputs.items():
                values.append(state[name])
        recorded = {f"recorded.{name}": torch.stack(outputs[name]) for name in layer.recorded}
        return torch.stack(outputs["s"]), ntb.State(state, **recorded)

    def activation_bytes(self, layer: ntb.SpikingLayer, steps: int, batch: int) -> int:
        lags = len(layer.taps()) if layer.delayed == "recurrent" else 0
        histories = steps * batch * lags * layer.spec.size * torch.float32.itemsize
        return histories + super().activation_bytes(layer, steps, batch)


@ntb.hookimpl
def register_backends(register: ntb.Register) -> None:
    register(TorchLoop)
