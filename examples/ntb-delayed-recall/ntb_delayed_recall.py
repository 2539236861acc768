from typing import ClassVar

import torch

import neurobench_temporal as ntb

ntb.require_contract(1)

SYMBOLS, CUE_STEPS = 4, 5


class DelayedRecall(ntb.Task):
    """Name the channel that fired at the start, after a delay full of stray spikes."""

    name = "delayed-recall"
    training: ClassVar = {"epochs": 10, "batch_size": 50, "hidden": (64,), "readout": "last"}

    steps: int = ntb.option(40, "Sequence length", gt=CUE_STEPS)
    noise: float = ntb.option(0.1, "Rate of stray spikes", gt=0, lt=1)
    train_size: int = ntb.option(5_000, "Training samples", gt=0)

    def load(self, data_dir):
        random = torch.Generator().manual_seed(0)

        def split(samples):
            labels = torch.randint(SYMBOLS, (samples,), generator=random)
            spikes = torch.rand(samples, self.steps, SYMBOLS, generator=random) < self.noise
            spikes[torch.arange(samples), :CUE_STEPS, labels] = True
            return ntb.TensorSplit(spikes, labels)

        # Drawn first, so that they stay the same whatever train_size is.
        valid, test = split(500), split(500)
        return ntb.Data(split(self.train_size), valid, test, SYMBOLS, SYMBOLS, self.steps)


@ntb.hookimpl
def register_tasks(register):
    register(DelayedRecall)
