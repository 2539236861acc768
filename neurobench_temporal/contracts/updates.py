"""Lets components act on their parameters after each step of an optimiser."""

import torch
from torch import nn

from ..plugin.component import Component


def call_after_update(optimizer: torch.optim.Optimizer, *modules: nn.Module) -> None:
    """Make each `optimizer.step()` end with `after_update` of every component in the modules.

    A run does this itself. In your own training loop, call it once:

        ntb.call_after_update(optimizer, model)
    """
    components = [
        part
        for part in nn.ModuleList(modules).modules()
        if isinstance(part, Component) and type(part).after_update is not Component.after_update
    ]

    @torch.no_grad()
    def hook(*_: object) -> None:
        for component in components:
            component.after_update()

    if components:
        optimizer.register_step_post_hook(hook)
