"""Neurons that the compiler was not written for. Between them they use all of the contract."""

import torch
from torch import nn
from torch.nn import functional

import neurobench_temporal as ntb


class Quadratic(ntb.Neuron):
    name = "quadratic"
    rest: float = ntb.option(-0.25, "Potential after a spike")

    def build(self):
        self.gain = nn.Parameter(torch.rand(self.size))
        self.rate = nn.Parameter(torch.tensor(-1.0))
        self.start = nn.Parameter(torch.rand(self.size))

    def initial_state(self, batch):
        return {"v": self.start, "w": 0.0}

    def step(self, current, state):
        v = (0.5 * state.v + 0.25 * state.v**2 - state.w + current).clamp(-2, 2)
        s = self.spike(v - 0.5)
        w = torch.lerp(state.w, self.gain * torch.tanh(v), functional.softplus(self.rate))
        return s, ntb.State(v=torch.where(s > 0, self.rest, v), w=w + 0.1 * s)


class Gated(ntb.Neuron):
    name = "gated"

    def build(self):
        self.gates = nn.Linear(2 * self.size, 2 * self.size)
        self.squeeze = nn.Linear(self.size, 3)
        self.widen = nn.Linear(3, self.size, bias=False)

    def initial_state(self, batch):
        return {"v": 0.0}

    def step(self, current, state):
        keep, write = self.gates(torch.cat([current, state.v], -1)).chunk(2, -1)
        v = torch.sigmoid(keep) * state.v + self.widen(torch.relu(self.squeeze(write))) + current
        s = self.spike(v - 0.3)
        return s, ntb.State(v=v * (1 - s))


class Branched(ntb.Neuron):
    name = "branched"
    branch_count = 3

    def build(self):
        self.keep = nn.Parameter(torch.rand(self.size, 3))

    def initial_state(self, batch):
        return {"d": torch.zeros(batch, self.size, 3)}

    def step(self, current, state):
        d = self.keep * state.d + current - state.s[..., None]
        return self.spike(d.mean(-1) + d[..., 0] * d[..., 2] - 0.2), ntb.State(d=d)


class Clocked(ntb.Neuron):
    name = "clocked"

    def build(self):
        self.table = nn.Parameter(torch.randn(200, self.size))

    def initial_state(self, batch):
        return {"v": 0.0}

    def signals(self, t, batch):
        return {
            "gain": self.table[t, None].sigmoid(),
            "noise": torch.randn(len(t), batch, self.size),
        }

    def step(self, current, state):
        v = 0.7 * state.v + state.gain * current + 0.1 * state.noise + 0.2 * torch.sin(state.t)
        s = self.spike(v - 0.4)
        return s, ntb.State(v=v - s)


class _TripleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 0.5

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 3


class Ternary(ntb.Neuron):
    name = "ternary"

    def initial_state(self, batch):
        return {"v": 0.0}

    def step(self, current, state):
        v = state.v * 0.75
        v += _TripleGradient.apply(current)
        s = self.spike(v - 0.3) - self.spike(-v - 0.3)
        with torch.no_grad():
            reset = 0.3 * s
        return 0.5 * s, ntb.State(v=v - reset)


STRANGERS = [Quadratic, Gated, Branched, Clocked, Ternary]


def neuron_with(function):
    """A neuron whose state and output are `function(current, state.v)`."""

    class Custom(ntb.Neuron):
        name = "custom"

        def initial_state(self, batch):
            return {"v": 0.0}

        def step(self, current, state):
            v = function(current, state.v)
            return v, ntb.State(v=v)

    return Custom
