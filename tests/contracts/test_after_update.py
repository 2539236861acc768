"""A component's `after_update` follows every step of the optimiser."""

import pytest
import torch
from twins import tiny_trainer

import neurobench_temporal as ntb


class Clipped(ntb.Neuron):
    name = "clipped"

    def build(self):
        self.decay = torch.nn.Parameter(torch.full((self.size,), 0.5))
        self.updates = 0

    def initial_state(self, batch):
        return {"v": 0.0}

    def step(self, current, state):
        v = self.decay * state.v + current
        return self.spike(v - 0.25), ntb.State(v=v)

    def after_update(self):
        self.decay.clamp_(0.375, 0.625)
        self.updates += 1


@pytest.mark.parametrize("resumed", [False, True])
def test_a_run_bounds_parameters_after_each_update(resumed):
    trainer = tiny_trainer([Clipped], hidden=(8, 8), lr=0.5, backend="torch")
    if resumed:
        trainer.restore(trainer.checkpoint())
    neurons = [layer.neuron for layer in trainer.network.spiking_layers().values()]
    for step, _ in enumerate(trainer.train_steps(torch.Generator()), 1):
        decays = torch.cat([neuron.decay for neuron in neurons])
        assert (decays.min(), decays.max()) == (0.375, 0.625)
        assert [neuron.updates for neuron in neurons] == [step, step]


def test_an_own_loop_calls_a_shared_component_once_per_update():
    layer = ntb.spiking_layer(Clipped, 4, backend="torch")
    optimizer = torch.optim.SGD(layer.parameters(), lr=10)
    ntb.call_after_update(optimizer, torch.nn.Sequential(layer), layer)
    layer(torch.ones(3, 2, 4))[1].v.sum().backward()
    optimizer.step()
    assert (layer.neuron.decay.tolist(), layer.neuron.updates) == ([0.375] * 4, 1)
