"""The training loop as it runs on a GPU: rehearsed on the CPU."""

import contextlib
import itertools
import random
from unittest import mock

import pytest
import torch
from cuda_emulator import emulate
from torch.utils._python_dispatch import TorchDispatchMode
from twins import tiny_trainer

import neurobench_temporal as ntb
from neurobench_temporal.plugin.registry import installed
from neurobench_temporal.runs.train import replay
from neurobench_temporal.runs.train.replay import WARM_UP_STEPS, CudaRecorder, Replayed

# Their results have a value or a shape that only the device knows.
WAITING = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)


class Waits(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.found = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        indexes = operator is torch.ops.aten.index.Tensor
        if indexes and all(i is None or i.dtype != torch.bool for i in args[1]):
            return operator(*args)
        if any(tag in operator.tags for tag in WAITING):
            self.found.add(str(operator))
        return operator(*args, **(kwargs or {}))


def queueing_trainer(plugins, **settings):
    trainer = tiny_trainer(
        plugins, **{"hidden": (6,), "grad_clip": 1.0, "device": "cpu"} | settings
    )
    trainer.steps_ahead = 4
    return trainer


def losses(trainer):
    return list(trainer.train_steps(torch.Generator().manual_seed(0)))


@pytest.mark.parametrize(
    "plugins",
    [[name] for name in installed().of_kind("neuron")] + [["tebn", "asgl"], ["eprop"]],
    ids="-".join,
)
def test_a_training_step_never_waits_for_the_device(plugins, monkeypatch):
    driver = emulate(monkeypatch)
    monkeypatch.setattr(driver, "launch", lambda *_: None)
    steps = queueing_trainer(plugins, backend="cupy").queued_steps(torch.Generator())
    next(steps)
    with Waits() as waits:
        next(steps)
    assert not waits.found


def test_a_wait_would_be_noticed():
    with Waits() as waits:
        losses(tiny_trainer(["lif"], device="cpu"))
    assert waits.found


def test_a_split_moves_to_the_device_only_if_it_fits():
    data, meta = tiny_trainer(["lif"], device="cpu").data, torch.device("meta")
    moved = data.to(meta, room=data.valid.inputs.nbytes + data.valid.targets.nbytes)
    assert moved.train is data.train
    assert all(tensor.is_meta for tensor in next(moved.valid.batches(7))[:2])


def test_queued_steps_learn_the_same():
    queued, waiting = (queueing_trainer(["plif"], train_size=130) for _ in range(2))
    waiting.steps_ahead = 1
    assert losses(queued) == pytest.approx(losses(waiting), rel=1e-5)


def test_a_gradient_that_is_not_finite_stops_queued_steps():
    trainer = queueing_trainer(["lif"])
    calls = itertools.count(1)
    trainer.network.decoder.bias.register_hook(lambda g: g / 0 if next(calls) == 2 else g)
    steps = trainer.train_steps(torch.Generator())
    next(steps)
    with pytest.raises(FloatingPointError, match="loss or its gradient is nan"):
        next(steps)


class CountingRecorder:
    """Like a graph, its recording sees only the tensors that it was made with."""

    replays = 0

    def warm_up(self, work):
        return work(), True

    def record(self, work):
        def replay():
            self.replays += 1
            return work()

        return replay


@pytest.mark.parametrize("draws_in_python", [False, True])
def test_only_a_repeatable_step_of_one_shape_is_replayed(draws_in_python):
    replayed, plain = (queueing_trainer(["lif"], train_size=130) for _ in range(2))
    replayed.recorder = CountingRecorder()
    if draws_in_python:
        replayed.network.decoder.bias.register_hook(lambda g: g + 0 * random.random())
    assert losses(replayed) == losses(plain)
    assert replayed.recorder.replays == (0 if draws_in_python else 6 - WARM_UP_STEPS)


def test_a_failed_recording_falls_back_once_and_learns_the_same(monkeypatch, caplog):
    failing, plain = (queueing_trainer(["lif"], train_size=130) for _ in range(2))
    bias, update = failing.network.decoder.bias, failing.update
    cuda = mock.MagicMock()
    cuda.max_memory_allocated.return_value = 0
    cuda.get_device_properties.return_value.total_memory = 100

    def refused():
        bias.grad.fill_(torch.nan)  # A recorded step computes nothing.
        raise RuntimeError("operation not permitted when stream is capturing")

    @contextlib.contextmanager
    def capture(*_, **__):
        failing.update = refused
        try:
            yield
        finally:
            failing.update = update
            raise RuntimeError("operation failed due to a previous error during capture")

    cuda.graph.side_effect = capture
    monkeypatch.setattr(replay, "torch", mock.Mock(cuda=cuda, get_rng_state=torch.get_rng_state))
    failing.recorder = CudaRecorder(torch.device("cuda"))
    for _ in range(2):
        assert losses(failing) == losses(plain)
    assert cuda.graph.call_count == 1
    generator = cuda.default_generators[0]
    generator.graphsafe_set_state.assert_called_once_with(generator.clone_state())
    assert caplog.text.count("without CUDA graphs, as recording failed: operation not perm") == 1


@pytest.mark.parametrize(
    ("after", "is_replayed"),
    [
        (lambda x, state: ntb.State(a=x + state.b, b=state.a), True),
        (lambda x, state: ntb.State(a=torch.cat([x, state.a]), b=state.b), False),
        (lambda x, state: ntb.State(a=x + state.b, b=state.a, calls=0), False),
    ],
    ids=["swapping", "growing", "with a number"],
)
def test_state_stays_where_a_recording_reads_it(after, is_replayed):
    def results(recorder):
        addresses = []

        def step(batch, state):
            state = state[0] if state else ntb.State(a=torch.zeros(1), b=torch.ones(1))
            addresses.append(state.a.data_ptr())
            new = after(batch.inputs, state)
            return new.a.sum(), [new, new.pop("calls", None)]

        replayed = Replayed(step, recorder, continuous=True)
        batches = [ntb.Batch(torch.full((1,), n), torch.zeros(1)) for n in torch.arange(7.0)]
        return [float(replayed(batch)) for batch in batches], addresses

    found, addresses = results(recorder := CountingRecorder())
    assert found == results(None)[0]
    assert bool(recorder.replays) == is_replayed
    assert not is_replayed or len(set(addresses[1:])) == 1
