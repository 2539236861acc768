"""The past values that synapses with delays still have to deliver.

A history is [B, lags - 1, sources], newest first. A recurrent one starts a step before `state.s`.
"""

import torch
from torch import Tensor
from torch.nn import functional

from ..base.blame import bad_return, blaming
from ..contracts.synapse_model import SynapseModel

ARRIVING, GAIN = "history.arriving", "history.gain"
"""Signals: what reaches the recurrent weights, in a kernel; and the factor on their current."""


def checked_taps(model: SynapseModel) -> Tensor:
    """The model's taps, with at least two lags so that no history is empty."""
    with blaming(type(model)):
        taps = model.taps()
    shapes = [[model.sources], *[[model.targets, model.sources]] * (model.acts_on == "recurrent")]
    found = list(taps.shape) if isinstance(taps, Tensor) else []
    if found[1:] not in shapes or not found[0]:
        expected = " or ".join(f"[lags, {str(shape)[1:]}" for shape in shapes)
        raise bad_return(model.taps, f"returned the shape {found}; expected {expected}.")
    return taps if len(taps) > 1 else torch.cat([taps, torch.zeros_like(taps)])


def resized(history: Tensor, like: Tensor) -> Tensor:
    """Cut a history, or extend it with silence, since learning changes the longest delay."""
    if history.dim() != like.dim() or history.shape[1] == like.shape[1]:
        return history
    return functional.pad(history, (0, 0, 0, like.shape[1] - history.shape[1]))


def filtered(x: Tensor, history: Tensor, taps: Tensor) -> Tensor:
    """y[t] = Σ_k taps[k] · x[t − k] for x [T, B, sources], which follows `history`."""
    # As a channels-last picture of T rows and B columns, the sequence needs no transposing.
    picture = torch.cat([history.flip(1).transpose(0, 1), x])[None].permute(0, 3, 1, 2)
    y = functional.conv2d(picture, taps.flip(0).T[:, None, :, None], groups=x.shape[2])
    return y.permute(0, 2, 3, 1).squeeze(0).to(x.dtype)


def advanced(history: Tensor, x: Tensor) -> Tensor:
    """The history after the steps x [T, B, sources]."""
    length = history.shape[1]
    return torch.cat([x[-length:].flip(0).transpose(0, 1), history], 1)[:, :length]
