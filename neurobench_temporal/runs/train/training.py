"""The training loop."""

import copy
import functools
import itertools
import math
import random
import statistics
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...base.errors import RunError
from ...base.precision import without_tf32
from ...base.torch_private import quick_step, skip_steps_while, total_norm, tree_map_only
from ...contracts.rule import LearningRule
from ...contracts.synapse_model import SynapseModel
from ...contracts.updates import call_after_update
from ...data.batches import Batch, Data
from ...network.network import Network
from ...network.plan import StepPlan
from ...plugin.component import Component
from ..config.assembly import training_plan
from ..config.keys import RunKeys
from ..config.solved import is_solved
from .augmentation import augmented, check_augmentation
from .compression import Compressor, pruning_epochs
from .divergence import explain_forward_pass, require_finite_gradients
from .evaluation import evaluate, metric_and_loss
from .optimization import aligned_gradients, follow_schedule, make_optimizer
from .progress import Progress
from .replay import CudaRecorder, Replayed
from .solving import learns_from_valid, solve
from .taping import SHORTEST_RUN, Tapes
from .targets import balance_classes, chosen_metric

_STEPS_AHEAD_ON_CUDA = 32
# PyTorch adds the first to a norm. Under this share of the limit, its factor is exactly 1.
_CLIP_EPSILON, _SURELY_UNCLIPPED = 1e-6, 0.999

Row = dict[str, float]
"""One epoch's line of `history.csv`."""


def seed_everything(seed: int, epoch: int) -> torch.Generator:
    """Seed PyTorch, NumPy and Python for an epoch, so that resuming needs no random state.

    Epoch 0 is initialisation. Returns a separate generator for shuffling, so that the methods'
    draws do not change the order.
    """
    for_methods, for_order = np.random.SeedSequence([seed, epoch]).generate_state(2).tolist()
    torch.manual_seed(for_methods)
    np.random.seed(for_methods)
    random.seed(for_methods)
    return torch.Generator().manual_seed(for_order)


def _norm_without_overflow(gradients: Sequence[Tensor]) -> Tensor:
    joined = torch.cat([gradient.flatten() for gradient in gradients])
    return torch.linalg.vector_norm(joined, dtype=torch.float64)


def _median_step_seconds(timestamps: Sequence[float], group_size: int) -> float:
    """The median duration of a step, where steps are reported in groups of `group_size`."""
    group_size = min(group_size, len(timestamps) - 1)
    return float(np.median(np.diff(timestamps[::group_size]))) / group_size


class Trainer:
    """Trains a network epoch by epoch, and keeps its history and its best weights."""

    def __init__(self, network: Network, rule: LearningRule, data: Data, keys: RunKeys) -> None:
        self.network, self.rule, self.data, self.keys = network, rule, data, keys
        self.metric = chosen_metric(network.task, keys)
        """What the columns `valid` and `test` of the history hold."""
        balance_classes(network.task, data, keys)
        check_augmentation(keys, network, data)
        self.parameters = [p for p in network.parameters() if p.requires_grad]
        self.device = network.decoder.weight.device
        rule.to(self.device)
        self.steps_ahead = 1
        """How many steps are queued before their losses are read, which waits for the device."""
        self.recorder: CudaRecorder | None = None
        if self.device.type == "cuda":
            self.steps_ahead = _STEPS_AHEAD_ON_CUDA
            self.recorder = CudaRecorder(self.device) if self.plan().replayable else None
            self.data = data.to(self.device, torch.cuda.mem_get_info(self.device)[0] / 8)
        self._diverged = torch.zeros((), device=self.device)
        """1 once a queued step has had a gradient that is not finite."""
        delays = [module for module in network.modules() if isinstance(module, SynapseModel)]
        self.groups = [*network.body.parameter_groups(keys.lr)]
        self.groups += [group for model in delays for group in model.parameter_groups(keys.lr)]
        self.optimizer = make_optimizer(self.parameters, self.groups, keys)
        # Steps that are queued behind a failure must leave the weights for its diagnosis.
        skip_steps_while(self.optimizer, self._diverged)
        call_after_update(self.optimizer, network, rule)
        self.compressor = Compressor(network, keys, self.optimizer)
        self.history: list[Row] = []
        self.best_weights: dict[str, Any] = {}

    @functools.cached_property
    def tapes(self) -> Tapes | None:
        """What replays steps on the CPU, in a run that is long enough to gain from it."""
        steps = self.keys.epochs * self.data.train.batch_count(self.keys.batch_size)
        is_worth_it = self.device.type == "cpu" and steps >= SHORTEST_RUN
        return Tapes(self.network, self.rule) if is_worth_it else None

    @property
    def candidates(self) -> list[Row]:
        """The epochs that may be kept: those with the run's sparsity, or until then the latest."""
        return self.history[pruning_epochs(self.keys) :] or self.history[-1:]

    @property
    def best(self) -> Row:
        """The epoch that `keep_epoch` chooses. The lower validation loss breaks a tie of scores."""
        if self.keys.keep_epoch == "last":
            return self.history[-1]
        if self.keys.keep_epoch == "lowest-loss":
            return min(self.candidates, key=lambda row: row["valid_loss"])
        score = self.best_by("valid")["valid"]
        tied = [row for row in self.candidates if row["valid"] == score]
        return min(tied, key=lambda row: row["valid_loss"])

    @property
    def is_finished(self) -> bool:
        """Whether all epochs have run, or `patience` of them since the best."""
        done, patience = len(self.history), self.keys.patience
        has_stalled = 0 < patience < done and done - self.best["epoch"] >= patience
        return done >= self.keys.epochs or has_stalled

    def best_by(self, column: str) -> Row:
        choose = max if self.metric.higher_is_better else min
        return choose(self.candidates, key=lambda row: row[column])

    def plan(self) -> StepPlan:
        """How a training step on a full batch runs."""
        return training_plan(self.network, self.rule, self.data, self.keys.batch_size)

    def update(self) -> None:
        """Check, clip and apply the accumulated gradients, then clear them."""
        gradients = aligned_gradients(self.parameters)
        is_quick, clip = self.device.type == "cpu" and self.steps_ahead == 1, self.keys.grad_clip
        # A spike hides a non-finite potential from the loss, but not from the gradient.
        if self.steps_ahead > 1:
            norm = _norm_without_overflow(gradients)
            self._diverged.masked_fill_(0 * norm != 0, 1)  # Fewer kernels than `isfinite`.
        else:
            measure = total_norm if is_quick and gradients else torch.nn.utils.get_total_norm
            if not math.isfinite(size := (norm := measure(gradients)).item()):
                require_finite_gradients(self.network)
                norm = _norm_without_overflow([gradient.cpu() for gradient in gradients])
            elif size + _CLIP_EPSILON < _SURELY_UNCLIPPED * clip:
                clip = 0
        if clip:
            torch.nn.utils.clip_grads_with_norm_(self.parameters, clip, norm.float())
        quick_step(self.optimizer) if is_quick else self.optimizer.step()
        for group in self.optimizer.param_groups:  # Quicker than `zero_grad`.
            for parameter in group["params"]:
                parameter.grad = None

    def queued_steps(self, order: torch.Generator) -> Iterator[Tensor]:
        """Learn from the training split, and yield each batch's loss without waiting for it."""
        network = self.network.train()

        def learn(batch: Batch, state: Any) -> tuple[Tensor, Any]:
            if self.tapes and (loss := self.tapes.backward(batch)) is not None:
                self.update()
            else:
                with without_tf32(self.device):
                    loss, state = self.rule.train_step(network, batch, state, self.update)
            if self.steps_ahead > 1:
                loss = loss.masked_fill(self._diverged.bool(), math.nan)
            return loss, state

        for group in self.optimizer.param_groups:
            group["capturable"] = self.recorder is not None
        step = Replayed(learn, self.recorder, network.task.continuous, self.optimizer.zero_grad)
        for batch in self.training_batches(order):
            yield step(batch).detach()

    def training_batches(self, order: torch.Generator) -> Iterator[Batch]:
        """An epoch's batches, on the device and augmented."""
        batches = (b.to(self.device) for b in self.data.train.batches(self.keys.batch_size, order))
        return augmented(batches, self.keys, self.network.task.per_step, order.initial_seed())

    def train_steps(self, order: torch.Generator) -> Iterator[float]:
        """Yield the losses of `queued_steps`. Raise `FloatingPointError` if one is not finite."""
        queued = self.queued_steps(order)
        while losses := list(itertools.islice(queued, self.steps_ahead)):
            for value in torch.stack(losses).tolist() if losses[1:] else [losses[0].item()]:
                if not math.isfinite(value):
                    what = "loss" if self.steps_ahead == 1 else "loss or its gradient"
                    raise FloatingPointError(f"The {what} is {value}")
                yield value

    def epoch_steps(self, epoch: int, order: torch.Generator) -> Iterator[float]:
        """Yield the losses of `train_steps`, or the one loss of an epoch that is solved."""
        if epoch == 1 and is_solved(self.network.body, self.keys):
            yield solve(self.network, [self.data.train], self.keys)
        else:
            yield from self.train_steps(order)

    def run_epoch(self, progress: Progress) -> Row:
        """Train for an epoch and evaluate. Raise a `RunError` with a diagnosis if it diverges."""
        started = time.perf_counter()
        network, keys, epoch = self.network, self.keys, len(self.history) + 1
        order = seed_everything(keys.seed, epoch)
        sign = 1 if self.metric.higher_is_better else -1
        scores = [sign * row["valid"] for row in self.history[pruning_epochs(keys) :]]
        lr = follow_schedule(self.optimizer, self.groups, keys, epoch - 1, scores)
        self._start_epoch(epoch)
        self.compressor.start_epoch(epoch - 1)
        losses: list[float] = []
        clock = [time.perf_counter()]
        try:
            for loss in self.epoch_steps(epoch, order):
                losses.append(loss)
                progress.advance()
                clock.append(time.perf_counter())
        except FloatingPointError as error:
            raise self._training_error(error, epoch, len(losses)) from None
        self.compressor.end_epoch()

        metric = self.metric.name
        valid = evaluate(network, self.data.valid, keys.batch_size, metric)
        if not math.isfinite(valid.loss + valid.metric):
            found = f"loss is {valid.loss:.3g} and its {metric} {valid.metric:.3g}"
            cause = explain_forward_pass(network, self.data.valid.batches(keys.batch_size))
            raise RunError(f"The validation {found} after epoch {epoch}. {cause} {self._advice()}")
        if learns_from_valid(network, self.data, keys):
            solve(network, [self.data.train, self.data.valid], keys)
        self.seed_test()
        test, _ = metric_and_loss(network, self.data.test, keys.batch_size, self.recorder, metric)
        rates = zip(network.spiking_layers(), valid.activities, strict=True)
        row = {
            "epoch": epoch,
            "lr": lr,
            "train_loss": statistics.fmean(losses),
            "valid_loss": valid.loss,
            "valid": valid.metric,
            "test": test,
            **{f"rate.{name}": activity.output.rate for name, activity in rates},
            "seconds_per_step": _median_step_seconds(clock, self.steps_ahead),
            "seconds": time.perf_counter() - started,
        }
        self.history.append(row)
        if self.best is row:
            self.best_weights = copy.deepcopy(network.state_dict())
        return row

    def seed_test(self) -> None:
        """Give every pass over the test split the same random numbers, so that its scores agree."""
        seed_everything(self.keys.seed, self.keys.epochs + 1)

    def return_to_best(self) -> None:
        """Make the network what it was after the chosen epoch."""
        self._start_epoch(int(self.best["epoch"]))
        self.network.load_state_dict(self.best_weights)

    def _start_epoch(self, epoch: int) -> None:
        for module in (self.rule, *self.network.modules()):
            if isinstance(module, Component):
                module.start_epoch(epoch - 1, self.keys.epochs)

    def _training_error(self, error: FloatingPointError, epoch: int, index: int) -> RunError:
        """Diagnose the failure of the batch at `index`, by running it again."""
        network, keys = self.network, self.keys

        def batches(first: int) -> Iterable[Batch]:
            order = seed_everything(keys.seed, epoch)
            return itertools.islice(self.training_batches(order), first, index + 1)

        cause = explain_forward_pass(network, batches(0 if network.task.continuous else index))
        if self._diverged:  # Queued steps do not record which gradient it was.
            (batch,) = batches(index)
            check = functools.partial(require_finite_gradients, network)
            try:
                self.rule.train_step(network, batch.to(self.device), None, check)
            except FloatingPointError as named:
                error = named
        # The optimiser cannot be the cause of a failure in the very first batch.
        advice = "" if (epoch, index) == (1, 0) else f" {self._advice()}"
        return RunError(f"{error} in epoch {epoch}, batch {index + 1}. {cause}{advice}")

    def _advice(self) -> str:
        return "Try a lower lr." if self.keys.grad_clip else "Try a lower lr, or set grad_clip."

    def checkpoint(self) -> dict[str, Any]:
        content = {
            "model": self.best_weights,
            "last_model": self.network.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "rule": self.rule.state_dict(),
            "remainders": self.compressor.remainders,
            "seen": dict(self.data.seen or {}),
            "history": self.history,
        }
        return tree_map_only(Tensor, Tensor.cpu, content)

    def restore(self, checkpoint: dict[str, Any]) -> None:
        self.best_weights = checkpoint["model"]
        self.network.load_state_dict(checkpoint["last_model"])
        self.optimizer.load_state_dict(checkpoint["optimizer"])
        self.rule.load_state_dict(checkpoint.get("rule", {}))
        self.compressor.restore(checkpoint.get("remainders", []))
        self.history = checkpoint["history"]
