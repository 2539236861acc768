"""Compares the NeuroBench metrics with those that the `neurobench` package computes."""

import pytest
import torch
from bodies import network_for
from torch import nn

import neurobench_temporal as ntb

pytest.importorskip("neurobench", reason="needs the neurobench package")

from neurobench.benchmarks import Benchmark
from neurobench.metrics import static, workload
from neurobench.models import TorchModel

STEPS = 9


class Fires(nn.Module):
    def forward(self, v):
        return (v > 0.1).float()


class StepwiseLIF(nn.Module):
    """An `mlp` of LIF neurons, step by step in modules that the package can see."""

    def __init__(self, network):
        super().__init__()
        self.inputs = nn.ModuleList(layer.input for layer in network.body.layers)
        self.recurrent = nn.ModuleList(layer.recurrent for layer in network.body.layers)
        self.fires, self.decoder = Fires(), network.decoder

    def forward(self, x):
        for synapses, recurrent in zip(self.inputs, self.recurrent, strict=True):
            v = s = torch.zeros(len(x), synapses.out_features)
            spikes = []
            for row in x.unbind(1):
                v = 0.5 * v * (1 - s) + synapses(row) + recurrent(s)
                spikes.append(s := self.fires(v))
            x = torch.stack(spikes, 1)
        return self.decoder(x)


class Mixed(ntb.Architecture):
    """Convolutions with padding, stride, dilation and groups, and a recurrent loop."""

    name = "mixed"
    uses = ()
    out_features = 5

    def build(self, blueprint):
        self.along_time = nn.Sequential(nn.Conv1d(3, 18, 3, padding=2, dilation=2), nn.ReLU())
        self.pictures = nn.Sequential(
            nn.Conv2d(2, 4, 2, stride=2, padding=1, groups=2), nn.BatchNorm2d(4), nn.ReLU()
        )
        self.input, self.recurrent, self.gate = nn.Linear(16, 5), nn.Linear(5, 5), nn.Sigmoid()

    def forward(self, x, state, lengths):
        y = self.along_time(x.permute(1, 2, 0)).permute(2, 0, 1)
        y = self.pictures(y.reshape(-1, 2, 3, 3)).view(*x.shape[:2], -1)
        outputs = [torch.zeros(x.shape[1], 5)]
        for row in y:
            outputs.append(self.gate(self.input(row) + self.recurrent(outputs[-1])))
        return torch.stack(outputs[1:]), None


class BatchFirst(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.body, self.decoder = network.body, network.decoder

    def forward(self, x):
        return self.decoder(self.body(x.transpose(0, 1), None, None)[0]).transpose(0, 1)


RECURRENT = {"recurrent": True, "recurrent_last": True, "threshold": 0.1, "decay": 0.5}


@pytest.mark.parametrize("spiking_input", [False, True])
@pytest.mark.parametrize(
    ("plugin", "settings", "wrapper"),
    [("lif", RECURRENT, StepwiseLIF), (Mixed, {}, BatchFirst), ("transformer", {}, BatchFirst)],
)
def test_metrics_match_the_neurobench_package(plugin, settings, wrapper, spiking_input):
    network = network_for([plugin], shape=(3, 4, STEPS), hidden=(6, 8), backend="torch", **settings)
    with torch.no_grad():
        for weight in (p for p in network.parameters() if p.dim() > 1):
            weight.mul_(torch.rand_like(weight) > 0.3)
    inputs = torch.randn(12, STEPS, 3).relu()
    inputs, targets = inputs.sign() if spiking_input else inputs, torch.zeros(12, dtype=torch.int64)

    model = TorchModel(wrapper(network))
    model.add_activation_module(Fires)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(inputs, targets), 4)
    metrics = [
        [static.Footprint, static.ParameterCount, static.ConnectionSparsity],
        [workload.ActivationSparsity, workload.SynapticOperations],
    ]
    expected = Benchmark(model, loader, [], [], metrics).run(quiet=True)

    found = ntb.estimate_energy(network, ntb.TensorSplit(inputs, targets), 5)["neurobench"]
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert found[name] == pytest.approx(value, rel=1e-12), name
        assert value  # The package gives 0 for a metric that failed.
