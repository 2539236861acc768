"""The checks of a backend."""

from contextlib import suppress

import torch

from ..base.errors import Incompatible
from ..layers.agreement import disagreement
from ..layers.factory import spiking_layer
from ..plugin.registry import installed
from .outcomes import NotApplicable, require
from .subject import Subject


def agrees_with_the_plain_loop(subject: Subject) -> str:
    backend = subject.component()
    if reason := backend.unavailable():
        raise NotApplicable(reason)
    like, refused, ran = torch.empty(0, device=backend.device_type or "cpu"), 0, 0
    for neuron in installed().of_kind("neuron"):
        for recurrent in (False, True):
            with suppress(Incompatible):
                layer = spiking_layer(neuron, 19, in_features=5, recurrent=recurrent, max_steps=9)
                layer.to(like).backend = subject.component
                if backend.refusal(layer, like):
                    refused += 1
                    continue
                fault = disagreement(layer, subject.component, like.device)
                require(not fault, f"With {'recurrent ' * recurrent}{neuron}, {fault}.")
                ran += 1
    require(ran, "It refuses every installed neuron.")
    return f"{ran} kinds of layer, and it refuses {refused}"


CHECKS = [agrees_with_the_plain_loop]
