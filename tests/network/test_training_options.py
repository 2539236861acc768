"""Online learning, the leaky readout and the rate penalty."""

import pytest
import torch
from torch.nn import functional
from twins import assert_same, coarse, coarsen_weights, network_outcome, tiny_trainer

import neurobench_temporal as ntb
from neurobench_temporal.runs.config.grid import expand
from neurobench_temporal.runs.train.runner import prepare
from ntb_backends.numba_cpu.plan import workspace
from ntb_tasks.binary_adding import BinaryAdding


class EveryStep(BinaryAdding):
    name = "every-step"
    per_step = True
    training = {}  # noqa: RUF012


def batch_for(task, steps, *, padded=False):
    targets = torch.randint(10, (steps, 4) if task is EveryStep else (4,))
    lengths = torch.tensor([steps, 3, steps - 30, 70]) if padded else None
    return ntb.Batch(coarse(torch.rand(steps, 4, 2)), targets, lengths)


@pytest.mark.parametrize("backend", ["torch", "numba"])
@pytest.mark.parametrize(
    ("task", "plugins", "settings"),
    [
        ("binary-adding", [], {"readout": "last"}),
        ("binary-adding", [], {"readout": "mean"}),
        ("binary-adding", [], {"readout": "last", "readout_decay": 0.9, "rate_penalty": 0.5}),
        ("binary-adding", ["asgl"], {"readout": "sum", "dropout": 0.5, "asgl_init_p": 0.5}),
        (EveryStep, ["layernorm"], {"dropout": 0.5, "rate_penalty": 0.5}),
    ],
)
@pytest.mark.parametrize("padded", [False, True])
def test_chunks_give_the_gradient_of_the_whole(task, plugins, settings, backend, padded):
    trainer = tiny_trainer(
        ["eprop", *plugins], task, hidden=(9, 7), recurrent=True, threshold=0.21, **settings
    )
    coarsen_weights(trainer.network)
    batch = batch_for(task, 2 * ntb.Network.chunk_steps + 7, padded=padded)
    whole = network_outcome(trainer.network, batch, "torch")
    assert whole["body.layers.0.recurrent.weight"].any()
    assert_same(network_outcome(trainer.network, batch, backend, trainer.rule), whole)


@pytest.mark.parametrize(("task", "backend"), [("binary-adding", "torch"), (EveryStep, "numba")])
def test_online_rules_hold_no_more_for_a_longer_sequence(task, backend, monkeypatch):
    trainer = tiny_trainer(["ottt"], task, hidden=(9, 7), readout="mean", backend=backend)
    lengths, trainer.network.switched_off = [], frozenset(["stack"])
    monkeypatch.setattr(trainer.network, "embed", lambda x: lengths.append(len(x)) or x)
    trainer.rule.train_step(trainer.network, batch_for(task, 500), None, trainer.update)
    assert max(lengths) == ntb.Network.chunk_steps


@pytest.mark.parametrize("task", ["binary-adding", EveryStep])
def test_online_kernels_hold_no_more_for_a_longer_sequence(task, monkeypatch):
    def floats(rule, steps):
        monkeypatch.setattr(workspace, "memory", torch.empty(0))
        trainer = tiny_trainer([rule], task, readout="mean")
        trainer.rule.train_step(trainer.network, batch_for(task, steps), None, trainer.update)
        return workspace.memory.numel()

    assert floats("ottt", 100) == floats("ottt", 10_000) < floats("stbp", 10_000) / 50


def test_updating_at_every_step_equals_a_loop_over_steps():
    settings = {"hidden": (9,), "optimizer": "sgd", "lr": 2, "threshold": 0.1}
    online = tiny_trainer(["ottt"], EveryStep, update_every_step=True, **settings)
    by_hand = tiny_trainer(["ottt"], EveryStep, backend="torch", **settings)
    batch, state = batch_for(EveryStep, 6), None
    for x, target in zip(batch.inputs, batch.targets, strict=True):
        logits, state = by_hand.network(x[None], state)
        (functional.cross_entropy(logits[0], target, label_smoothing=0.2) / 6).backward()
        by_hand.update()
    online.rule.train_step(online.network, batch, None, online.update)
    assert_same(online.network.state_dict(), by_hand.network.state_dict())


@pytest.mark.parametrize(
    ("task", "plugin", "reason"),
    [("binary-adding", "lif", "target at every step"), ("ptb", "tebn", "tebn needs the whole")],
)
def test_updating_at_every_step_is_refused_where_it_cannot_work(task, plugin, reason):
    with pytest.raises(ntb.UserError, match=reason):
        prepare(expand([task], ["sltt", plugin], {"update_every_step": True}).cells[0], None)


@pytest.mark.parametrize("readout", ["last", "mean", "sum"])
def test_the_leaky_readout_integrates_the_logits(readout):
    settings = {"hidden": (9,), "threshold": 0.1}
    plain = tiny_trainer([], EveryStep, **settings).network
    x, y, outputs = torch.rand(12, 4, 2), 0, []
    for logits in plain(x)[0]:
        outputs.append(y := 0.8 * y + 0.2 * logits)
    expected = torch.stack(outputs)
    pooled = {"last": expected[-1], "mean": expected.mean(0), "sum": expected.sum(0)}[readout]

    settings |= {"readout_decay": 0.8, "decay": 0.5}
    network = tiny_trainer([], readout=readout, **settings).network
    torch.testing.assert_close(network.predict(ntb.Batch(x, None))[0], pooled)
    network = tiny_trainer([], EveryStep, **settings).network
    first, state = network(x[:5])
    torch.testing.assert_close(torch.cat([first, network(x[5:], state)[0]]), expected)


def test_the_rate_penalty_is_the_mean_rate_and_lowers_it():
    trainers = [
        tiny_trainer([], hidden=(9, 7), threshold=0.1, lr=0.05, rate_penalty=p) for p in (0, 3)
    ]
    batch = batch_for(None, 12)

    def rate(network):
        first, second = network.body.layers
        spikes = first(batch.inputs)[0]
        return (spikes.mean() + second(spikes)[0].mean()).item() / 2

    plain, penalised = (network_outcome(t.network, batch, "numba")["loss"] for t in trainers)
    assert (penalised - plain).item() == pytest.approx(3 * rate(trainers[0].network), rel=1e-4)
    for trainer in trainers * 5:
        list(trainer.train_steps(torch.Generator()))
    assert rate(trainers[1].network) < rate(trainers[0].network) / 2
