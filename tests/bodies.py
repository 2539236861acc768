"""Small networks of any architecture, without loading a task's data."""

import neurobench_temporal as ntb
from neurobench_temporal.runs.config.assembly import build_network
from neurobench_temporal.runs.config.grid import expand

SHAPES = {"binary-adding": (2, 10, 100), "ps-mnist": (1, 10, 784), "ptb": (1, 10_000, 70)}
MODELS = [
    *("dcls-delays", "tcn", "spiking-tcn", "lstm", "gsn"),
    *("transformer", "spike-driven-transformer", "ssm"),
]


class EachStep(ntb.Task):
    """A target at every step."""

    name = "each-step"
    per_step = True

    def load(self, data_dir):
        raise NotImplementedError


def network_for(plugins, task="binary-adding", shape=None, **settings):
    """`shape` is features, classes and steps."""
    (cell,) = expand([task], plugins, settings).cells
    data = ntb.Data(None, None, None, *(shape or SHAPES[task]))
    return build_network(cell, cell.task.create(), data)


def small(name, *plugins, task="binary-adding", steps=24, **settings):
    """With three input features, and thresholds at which every layer fires."""
    lively = {
        "dcls-delays": {"max_delay": 13},
        "gsn": {"threshold": 0.05},
        "spiking-tcn": {} if plugins else {"threshold": 0.1},
        "spike-driven-transformer": {} if plugins else {"threshold": 0.2},
    }
    settings = {"hidden": (6, 6), "backend": "torch", **lively.get(name, {}), **settings}
    return network_for([name, *plugins], task, (3, 4, steps), **settings)
