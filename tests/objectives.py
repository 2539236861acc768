"""A small task for each objective, whose targets follow from its inputs."""

from typing import ClassVar

import torch

import neurobench_temporal as ntb

STEPS, SCALING = 12, ((100.0, -3.0), (0.004, 20.0))
OBJECTIVES = ["classify", "multi-label", "regress", "forecast"]


class Sums(ntb.Task):
    """Targets from the running mean of two channels. Its class says nothing about them."""

    name = "sums"
    training: ClassVar = {"epochs": 2, "batch_size": 16, "hidden": (9, 7), "lr": 0.02}

    objective: str = ntb.option("classify", "What is predicted")
    each_step: bool = ntb.option(False, "Whether each step has a target, or a third of them none")

    def load(self, data_dir):
        real = self.objective in ("regress", "forecast")
        target = ntb.Target(
            self.objective,
            ("$a_", "<b>", "c") if self.objective == "classify" else ("$a_", "<b>"),
            self.each_step,
            horizon=6 * (self.objective == "forecast"),
            scaling=SCALING if real else None,
        )
        splits = [self.split(size) for size in (48, 24, 24)]
        schema = ntb.Schema(("<b>", "$a_"))
        scaling = ((1.0, 100.0), (10.0, 0.002))
        return ntb.Data(
            *splits, 2, target.outputs, STEPS, scaling=scaling, target=target, schema=schema
        )

    def split(self, size):
        inputs = torch.randn(size, 1, 2) + 0.3 * torch.randn(size, STEPS, 2)
        means = inputs.cumsum(1) / torch.arange(1, STEPS + 1)[:, None]
        targets = {
            "classify": (means > 0.5).sum(-1),
            "multi-label": (means > 0.5).float(),
            "regress": means.exp() / 2,
            "forecast": means.flip(-1).repeat(1, 1, 6),  # As many outputs as steps.
        }[self.objective]
        if not self.each_step:
            return ntb.TensorSplit(inputs, targets[:, -1])
        targets[torch.rand(size, STEPS) < 1 / 3] = unlabelled(targets)
        return ntb.TensorSplit(inputs, targets)


def unlabelled(targets):
    return torch.nan if targets.is_floating_point() else ntb.UNLABELLED
