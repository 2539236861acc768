"""The training loop."""

import copy
import math
import statistics
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ..component import Component
from ..contracts.rule import LearningRule
from ..data import Data
from ..errors import RunError
from ..network import Network
from ..state import detached
from .evaluation import evaluate
from .keys import RunKeys
from .progress import Progress

Row = dict[str, float]
"""One epoch's line of `history.csv`."""


def seed_everything(seed: int, epoch: int) -> torch.Generator:
    """Seed an epoch from its number, so that resuming needs no random state. Epoch 0 is the start.

    The returned generator orders the samples, whatever random numbers the methods draw.
    """
    for_methods, for_order = np.random.SeedSequence([seed, epoch]).generate_state(2).tolist()
    torch.manual_seed(for_methods)
    return torch.Generator().manual_seed(for_order)


def learning_rate(keys: RunKeys, epochs_done: int) -> float:
    if keys.schedule == "step":
        return keys.lr * 0.8 ** (epochs_done // 10)
    if keys.schedule == "cosine":
        return keys.lr * (1 + math.cos(math.pi * epochs_done / keys.epochs)) / 2
    return keys.lr


class Trainer:
    def __init__(self, network: Network, rule: LearningRule, data: Data, keys: RunKeys) -> None:
        self.network, self.rule, self.data, self.keys = network, rule, data, keys
        self.parameters = [p for p in network.parameters() if p.requires_grad]
        optimizer = {"adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}[keys.optimizer]
        self.optimizer = optimizer(
            self.parameters, keys.lr, weight_decay=keys.weight_decay, fused=True
        )
        self.history: list[Row] = []
        self.best_weights: dict[str, Any] = {}

    @property
    def best(self) -> Row:
        """The first epoch with the best validation score."""
        return self.best_by("valid")

    def best_by(self, column: str) -> Row:
        choose = max if self.network.task.higher_is_better else min
        return choose(self.history, key=lambda row: row[column])

    def update(self) -> None:
        gradients = [p.grad for p in self.parameters if p.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients)
        # A spike hides a non-finite potential from the loss, but not from the gradient.
        if not norm.isfinite():
            self._stop_unless_finite()
            norm = torch.nn.utils.get_total_norm([g.double() for g in gradients]).float()
        if self.keys.grad_clip:
            torch.nn.utils.clip_grads_with_norm_(self.parameters, self.keys.grad_clip, norm)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def _stop_unless_finite(self) -> None:
        for name, parameter in self.network.named_parameters():
            if parameter.grad is not None and not parameter.grad.isfinite().all():
                raise FloatingPointError(f"The gradient of {name} is not finite")

    def train_steps(self, order: torch.Generator) -> Iterator[float]:
        """Learn from the training split, and yield each batch's loss."""
        network, state = self.network.train(), None
        for batch in self.data.train.batches(self.keys.batch_size, order):
            batch = batch.to(network.decoder.weight.device)
            loss, state = self.rule.train_step(network, batch, state, self.update)
            state = detached(state, next_window=True) if network.task.continuous else None
            if not math.isfinite(value := loss.item()):
                raise FloatingPointError(f"The loss is {value}")
            yield value

    def run_epoch(self, progress: Progress) -> Row:
        started = time.perf_counter()
        network, keys, epoch = self.network, self.keys, len(self.history) + 1
        order = seed_everything(keys.seed, epoch)
        lr = self.optimizer.param_groups[0]["lr"] = learning_rate(keys, epoch - 1)
        for module in (self.rule, *network.modules()):
            if isinstance(module, Component):
                module.start_epoch(epoch - 1, keys.epochs)
        losses: list[float] = []
        clock = [time.perf_counter()]
        try:
            for loss in self.train_steps(order):
                losses.append(loss)
                progress.advance()
                clock.append(time.perf_counter())
        except FloatingPointError as error:
            raise RunError(f"{error} in epoch {epoch}, batch {len(losses) + 1}.") from None

        valid = evaluate(network, self.data.valid, keys.batch_size)
        if not math.isfinite(valid.loss + valid.metric):
            raise RunError(f"The validation loss is {valid.loss:.3g} after epoch {epoch}.")
        rates = zip(network.spiking_layers(), valid.activities, strict=True)
        row = {
            "epoch": epoch,
            "lr": lr,
            "train_loss": statistics.fmean(losses),
            "valid_loss": valid.loss,
            "valid": valid.metric,
            "test": evaluate(network, self.data.test, keys.batch_size).metric,
            **{f"rate.{name}": activity.output.rate for name, activity in rates},
            "seconds_per_step": float(np.median(np.diff(clock))),
            "seconds": time.perf_counter() - started,
        }
        self.history.append(row)
        if self.best is row:
            self.best_weights = copy.deepcopy(network.state_dict())
        return row

    def checkpoint(self) -> dict[str, Any]:
        return {
            "model": self.best_weights,
            "last_model": self.network.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "history": self.history,
        }

    def restore(self, checkpoint: dict[str, Any]) -> None:
        self.best_weights = checkpoint["model"]
        self.network.load_state_dict(checkpoint["last_model"])
        self.optimizer.load_state_dict(checkpoint["optimizer"])
        self.history = checkpoint["history"]
