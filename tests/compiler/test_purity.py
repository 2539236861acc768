"""Under `auto`, any step gives what the plain loop gives, whatever it does in Python."""

import collections
import copy
import itertools
import logging
import os
import random
import threading
import time
import types

import numpy as np
import pytest
import torch
from torch import nn
from twins import assert_same, coarse, coarsen_weights, gradients

import neurobench_temporal as ntb

SIZE = 9
GAIN = 1.0
CALLS = 0
HISTORY = []
GENERATOR = np.random.default_rng(0)
settings = types.ModuleType("settings")


class Slotted:
    __slots__ = ("offset",)


class Generated(ntb.Neuron):
    """A leaky neuron whose drive is `drive(self, current, v)`. It has things to read and change."""

    name = "generated"
    bias = 0.0

    def build(self):
        self.decay = nn.Parameter(torch.full((self.size,), 0.75))
        self.register_buffer("mean", torch.zeros(self.size))
        self.line, self.seen, self.count = collections.deque([0.0] * 2), {}, 0
        self.array, self.tensor = np.zeros(self.size, np.float32), torch.zeros(self.size)
        self.nested = types.SimpleNamespace(inner={"offsets": [0.0]})
        self.slotted = Slotted()
        self.slotted.offset = 0.0
        self.numpy, self.python = np.random.default_rng(1), random.Random(1)
        self.torch, self.ticks = torch.Generator().manual_seed(1), itertools.count()
        self.iterator, self.lock = (n % 3 for n in itertools.count()), threading.Lock()

    def initial_state(self, batch):
        return {"v": 0.0}

    def step(self, current, state):
        v = self.decay * state.v + self.drive(current, state.v)
        s = self.spike(v - 0.5)
        return s, ntb.State(v=v * (1 - s))


def counts_globally(self, x, v):
    global CALLS
    CALLS += 1
    return x + CALLS % 2


def counts_on_itself(self, x, v):
    self.count += 1
    return x + self.count % 2


def counts_on_its_class(self, x, v):
    type(self).bias += 0.125
    return x + self.bias


def counts_in_a_default(self, x, v, seen=HISTORY):
    seen.append(None)
    return x + len(seen) % 2


def keeps_the_potential(self, x, v):
    self.last = v
    return x


def rebinds_a_buffer(self, x, v):
    self.mean = 0.5 * self.mean + 0.125
    return x + self.mean


def rebinds_data(self, x, v):
    self.decay.data = self.decay.data.clamp(0, 1)
    return x


def changes_an_array(self, x, v):
    self.array += 0.125
    return x + torch.from_numpy(self.array.copy())


def imports_a_clock(self, x, v):
    import time

    return x + 0 * time.time()


IMPURE = [
    counts_globally,
    counts_on_itself,
    counts_on_its_class,
    counts_in_a_default,
    keeps_the_potential,
    rebinds_a_buffer,
    rebinds_data,
    changes_an_array,
    imports_a_clock,
    lambda self, x, v: (self.line.append(x), self.line.popleft() + 0 * x)[1],
    lambda self, x, v: x + self.seen.setdefault(len(self.seen), len(self.seen) % 2),
    lambda self, x, v: (HISTORY.append(1), x + len(HISTORY) % 2)[1],
    lambda self, x, v: (self.decay.data.clamp_(0, 1), x)[1],
    lambda self, x, v: x + self.mean.add_(0.125).clone(),
    lambda self, x, v: x + self.tensor.add_(0.125).clone(),
    lambda self, x, v: x + np.random.randn(),
    lambda self, x, v: x + random.random(),
    lambda self, x, v: x + GENERATOR.normal(),
    lambda self, x, v: x + self.numpy.normal(),
    lambda self, x, v: x + self.python.random(),
    lambda self, x, v: x + torch.rand(SIZE, generator=self.torch),
    lambda self, x, v: x + torch.rand(x.shape),
    lambda self, x, v: x + next(self.iterator),
    lambda self, x, v: x + 1e-30 * np.random.default_rng().normal(),
    lambda self, x, v: x + 0 * time.perf_counter(),
    lambda self, x, v: x + float(os.environ.get("NTB_TEST_OFFSET", 0)),
    lambda self, x, v: (print(end=""), x)[1],
    lambda self, x, v: (logging.getLogger("step").debug("here"), x)[1],
    lambda self, x, v: x * 4 / len(x),
    lambda self, x, v: x + 1 if x.shape[0] > 6 else x,
    lambda self, x, v: x + torch.tensor(len(x) / 8),
    lambda self, x, v: x if torch.is_grad_enabled() else 2 * x,
    lambda self, x, v: x * self.decay.mean().item(),
    lambda self, x, v: x - v.mean(1, keepdim=True).cumsum(0),
]


def pure_drive(draw, depth=3):
    """A random expression of the current and the potential."""
    if depth == 0:
        number = draw.randrange(-8, 9) / 8
        leaves = [lambda n, x, v: x, lambda n, x, v: v * number, lambda n, x, v: x * n.decay]
        return draw.choice([*leaves, lambda n, x, v: x + n.nested.inner["offsets"][0] + number])
    left, right = pure_drive(draw, depth - 1), pure_drive(draw, depth - 1)
    combine = draw.choice(
        [
            *(torch.add, torch.sub, torch.maximum),
            lambda a, b: a * b.clamp(-1, 1),
            lambda a, b: torch.where(a > 0.3, b, a.detach()),
            lambda a, b: a / (1 + b.abs()),
            lambda a, b: a * b.sigmoid(),
        ]
    )
    return lambda n, x, v: combine(left(n, x, v), right(n, x, v))


def layer_with(drive, backend="auto", **options):
    neuron = type("Driven", (Generated,), {"name": "driven", "drive": drive})
    torch.manual_seed(0)
    layer = ntb.spiking_layer(neuron, SIZE, in_features=3, backend=backend, **options)
    coarsen_weights(layer)
    return layer


def outcome(drive, backend, **options):
    """Two calls with gradients and one without, from the same random state; and the layer."""
    global CALLS
    CALLS, HISTORY[:], GENERATOR.bit_generator.state = 0, [], np.random.PCG64(0).state
    random.seed(0)
    np.random.seed(0)
    layer, found = layer_with(drive, backend, **options), {}
    x = coarse(torch.rand(6, 7, 3)).requires_grad_()
    first, second = layer(x), layer(x)
    with torch.no_grad():
        found["third"] = layer(x)[0]
    found |= {"first": first[0], "v": first[1].v, "second": second[0], **layer.state_dict()}
    return found | gradients(first[0].sum(), {"x": x, **dict(layer.named_parameters())}), layer


@pytest.mark.parametrize("seed", range(5))
def test_a_generated_pure_step_is_compiled_and_equals_the_plain_loop(seed):
    drive = pure_drive(random.Random(seed))
    found, layer = outcome(drive, "auto", recurrent=seed % 2 == 1)
    assert layer.backend_used == "numba"
    assert_same(found, outcome(drive, "torch", recurrent=seed % 2 == 1)[0])


@pytest.mark.parametrize("number", range(len(IMPURE)))
def test_a_generated_impure_step_keeps_to_the_plain_loop_and_its_line_is_named(number, caplog):
    impure, pure = IMPURE[number], pure_drive(random.Random(number), depth=2)

    def drive(self, x, v):
        return impure(self, x, v) + pure(self, x, v) / 4

    found, layer = outcome(drive, "auto")
    assert layer.backend_used == "torch"
    assert_same(found, outcome(drive, "torch")[0], tolerance=0)
    (message,) = (r.message for r in caplog.records if r.name == "neurobench_temporal")
    lines = {line for *_, line in impure.__code__.co_lines()}
    assert any(f"{__file__}, line {line})" in message for line in lines), message


def in_closure():
    offset = 0.0

    def edit(_):
        nonlocal offset
        offset = 100.0

    return lambda self, x, v: x - offset, edit


EDITS = {
    "nested": (
        lambda self, x, v: x - self.nested.inner["offsets"][0],
        lambda n: n.nested.inner["offsets"].insert(0, 100.0),
    ),
    "slot": (
        lambda self, x, v: x - self.slotted.offset,
        lambda n: setattr(n.slotted, "offset", 99.0),
    ),
    "array": (lambda self, x, v: x - torch.tensor(self.array), lambda n: n.array.fill(100)),
    "array element": (lambda self, x, v: x - float(self.array[2]), lambda n: n.array.fill(100)),
    "tensor": (lambda self, x, v: x - self.tensor, lambda n: n.tensor.data.fill_(100)),
    "class": (lambda self, x, v: x - self.bias, lambda n: setattr(type(n), "bias", 100.0)),
    "instance": (lambda self, x, v: x - self.bias, lambda n: setattr(n, "bias", 100.0)),
    "optional": (
        lambda self, x, v: x - getattr(self, "extra", 0.0),
        lambda n: setattr(n, "extra", 100.0),
    ),
    "method": (lambda self, x, v: x, lambda n: setattr(type(n), "drive", lambda *a: a[1] - 100.0)),
    "global": (lambda self, x, v: x * GAIN, lambda _: globals().update(GAIN=0.0)),
    "module": (lambda self, x, v: x * settings.gain, lambda _: setattr(settings, "gain", 0.0)),
    "closure": in_closure(),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_to_anything_that_the_step_reads_takes_effect(name, monkeypatch):
    monkeypatch.setitem(globals(), "GAIN", 1.0)
    settings.gain = 1.0
    drive, edit = EDITS[name]
    layer, x = layer_with(drive), torch.rand(6, 4, 3)
    if name == "optional":  # With `getattr`, the step might read any attribute.
        del layer.neuron.iterator, layer.neuron.lock
    assert layer(x)[0].any()
    edit(layer.neuron)
    assert not layer(x)[0].any()
    assert layer.backend_used == "numba"


def test_an_unchanged_layer_is_traced_once():
    layer, cpu = layer_with(lambda self, x, v: x), torch.device("cpu")
    program = ntb.compiler.compile_layer(layer, cpu)
    layer(torch.rand(6, 4, 3))[0].sum().backward()
    torch.optim.SGD(layer.parameters(), 0.1).step()
    assert ntb.compiler.compile_layer(layer, cpu) is program


def test_noise_from_an_own_generator_in_signals_stays_fused_and_is_not_used_up_by_tracing():
    class Jittered(Generated):
        name = "jittered"

        def signals(self, t, batch):
            return {"noise": coarse(torch.tensor(self.numpy.normal(size=(len(t), batch, SIZE))))}

        def step(self, current, state):
            return self.spike(current + state.noise), ntb.State(v=state.v)

    x, layers = torch.zeros(5, 4, SIZE), [ntb.spiking_layer(Jittered, SIZE) for _ in range(2)]
    layers[1].backend = "torch"
    assert all(torch.equal(layers[0](x)[0], layers[1](x)[0]) for _ in range(2))
    assert layers[0].backend_used == "numba"


def test_a_value_that_each_call_sets_for_the_step_is_not_frozen(caplog):
    class Redrawn(Generated):
        name = "redrawn"

        def initial_state(self, batch):
            self.tensor = torch.randn(SIZE)
            return {"v": 0.0}

        def drive(self, x, v):
            return x + self.tensor

    layer, x = ntb.spiking_layer(Redrawn, SIZE), torch.zeros(3, 2, SIZE)
    assert not torch.equal(layer(x)[1].v, layer(x)[1].v)
    assert "changes `tensor` at every call" in caplog.text


def test_a_boolean_variable_stays_boolean_in_the_step():
    class Refractory(ntb.Neuron):
        name = "refractory"

        def initial_state(self, batch):
            return {"resting": False}

        def step(self, current, state):
            s = self.spike(current) * ~state.resting
            return s, ntb.State(resting=s > 0)

    for backend in ("torch", "numba"):
        spikes, _ = ntb.spiking_layer(Refractory, 1, backend=backend)(torch.ones(4, 1, 1))
        assert spikes.flatten().tolist() == [1, 0, 1, 0]


def test_a_kernel_that_fails_its_trial_is_not_used(monkeypatch, caplog):
    from ntb_backends.numba_cpu import functions

    def drops_a_gradient(call, x, run=functions.run_layer):
        return run(call, x.detach() + 0 * x)

    monkeypatch.setattr(functions, "run_layer", drops_a_gradient)
    layer = layer_with(lambda self, x, v: 1e-6 * x.sinh())
    layer(torch.rand(3, 2, 3))
    assert layer.backend_used == "torch"
    assert "failed a trial against the plain loop: grad.x differs" in caplog.text


def test_a_copy_of_a_layer_has_a_program_of_its_own():
    layer, x = ntb.spiking_layer("lif", 4), torch.ones(3, 2, 4)
    layer(x)
    twin = copy.deepcopy(layer)
    twin.neuron.threshold = 100.0
    assert (bool(layer(x)[0].any()), bool(twin(x)[0].any())) == (True, False)
