"""Turns a layer's call into what its program's kernels take, and their result back."""

import itertools
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from ..contracts.backend import LayerCall
from ..contracts.state import HISTORY, RECORDED, State
from ..layers.history import ARRIVING, advanced, filtered
from .program import Program


def kernel_call(program: Program, call: LayerCall, steps: int) -> LayerCall:
    """Return the call with the signals that only kernels need, and without a history.

    The step's random numbers are drawn here, in the order and the sizes of the plain loop.
    A kernel's ring buffer starts empty. Delays are linear, so what earlier calls left on its way
    is a signal that adds to the ring's output.
    """
    if program.draws:
        like = call.state.s
        drawn = {f.name: like.new_empty(steps, len(like), f.width) for f in program.draws}
        for t, (field, draw) in itertools.product(range(steps), program.draws.items()):
            draw(len(like), field.width, out=drawn[field.name][t])
        call = replace(call, signals={**call.signals, **drawn})
    if call.taps is None:
        return call
    state, taps = State(call.state), call.taps
    history = state.pop(HISTORY)
    arriving = taps.new_zeros(1, 1, taps.shape[1])
    if history.requires_grad or history.any():
        silence = history.new_zeros(min(steps, history.shape[1]), *state.s.shape)
        early = filtered(silence, history, taps)
        arriving = functional.pad(early, (0, 0, 0, 0, 0, steps - len(early)))
    return replace(call, state=state, signals={**call.signals, ARRIVING: arriving})


def output_names(call: LayerCall) -> list[str]:
    """Return the names in a kernel call's final state: its variables, then those recorded."""
    return [*call.state, *(RECORDED + name for name in call.layer.recorded)]


def with_history(call: LayerCall, spikes: Tensor, final: State) -> State:
    """Return the kernels' final state, with the history that follows `call` if it has one."""
    if call.taps is None:
        return final
    sent = torch.cat([call.state.s[None], spikes[-len(call.taps) : -1]])
    return State(final, **{HISTORY: advanced(call.state[HISTORY], sent)})
