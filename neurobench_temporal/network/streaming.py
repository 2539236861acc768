"""Running a network in evaluation one step at a time, and on its own predictions."""

import torch
from torch import Tensor

from ..base.draws import one_sequence
from ..base.errors import UserError
from ..contracts.state import HISTORY, TRACES
from ..layers.layer import SpikingLayer
from .model import Model, NetworkState
from .plan import body_refusal, parts_refusal


def streams_in_evaluation(model: Model, steps: int) -> bool:
    """Whether single steps with carried state give what a whole sequence of `steps` gives."""
    return not (body_refusal(model) or single_step_refusal(model, steps))


def single_step_refusal(model: Model, steps: int) -> str | None:
    """Why the encoder or a layer cannot take a sequence of `steps` one step at a time, or None."""
    own, like = model.body_steps(steps), model.decoder.weight
    return parts_refusal(model, lambda layer: layer.streams or _layer_streams(layer, own, like))


def free_run(
    model: Model, inputs: Tensor, state: NetworkState | None, given: int
) -> tuple[Tensor, NetworkState]:
    """Return outputs [T, B, F] and the state, with each input after `given` the output before it.

    A network that cannot stream runs the whole sequence so far for each step.
    """
    seen, streams = inputs[:given], streams_in_evaluation(model, len(inputs))
    with one_sequence():
        outputs, after = model(seen, state)
        if outputs.shape != seen.shape:
            raise UserError(
                f"{model.task.name} has given_steps, so it needs a target at every step with the "
                f"shape of its inputs, {list(seen.shape)}. The outputs are {list(outputs.shape)}."
            )
        parts = [outputs]
        for _ in range(len(inputs) - len(seen)):
            latest = parts[-1][-1:]
            if streams:
                outputs, after = model(latest, after)
            else:
                outputs, after = model(seen := torch.cat([seen, latest]), state)
            parts.append(outputs[-1:].clone())
    return torch.cat(parts), after


@torch.no_grad()
def _layer_streams(layer: SpikingLayer, steps: int, like: Tensor) -> bool:
    """Whether a layer that needs whole sequences in training, as for batch norm, streams now."""
    if not (layer.neuron.stepwise and layer.neuron.carries_state):
        return False
    shape = (steps, 1, layer.spec.in_features or layer.width)
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(like)
    state = layer.initial_state(1, like)
    whole, after = layer.feed(x, state)
    if any(after[name] is not state[name] for name in state if name not in (*TRACES, HISTORY)):
        return False
    stepped = []
    for t in range(steps):
        current, state = layer.feed(x[t : t + 1], state, t)
        stepped.append(current)
    return torch.allclose(whole, torch.cat(stepped), rtol=1e-3, atol=1e-4)
