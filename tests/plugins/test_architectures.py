import copy
import runpy

import pytest
import torch
from bodies import MODELS, EachStep, small
from places import ROOT
from twins import TINY, TINY_FLAGS, assert_same, gradients, tiny_trainer

import neurobench_temporal as ntb
from neurobench_temporal.plugin.registry import installed
from neurobench_temporal.runs.config.grid import expand
from neurobench_temporal.runs.train.optimization import follow_schedule
from ntb_plugins.architectures.spike_driven_transformer import spike_attention

PLAIN = runpy.run_path(str(ROOT / "benchmarks" / "transcriptions.py"))
NEURONS = sorted(installed().of_kind("neuron"))
TAKE_NEURONS = ["dcls-delays", "spiking-tcn", "spike-driven-transformer"]
VARIANTS = [
    *((name, {}) for name in MODELS),
    ("dcls-delays", {"max_delay": 40, "anneal_widths": True}),
    ("spiking-tcn", {"t_in": 3}),
    ("spike-driven-transformer", {"t_in": 1}),
]
variants = pytest.mark.parametrize(("name", "options"), VARIANTS, ids=str)


@variants
@pytest.mark.parametrize("task", ["ps-mnist", EachStep])
def test_architecture_matches_its_plain_pytorch_transcription(name, options, task):
    body = small(name, task=task, steps=70, **options).body.double()
    plain = copy.deepcopy(body)
    PLAIN["transcribe"](plain)
    x = torch.randn(70, 2, 3, dtype=torch.float64, requires_grad=True)
    outcomes = []
    for side in (body, plain):
        output, _ = side(x, None, None)
        weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
        learned = {key: p for key, p in side.named_parameters() if p.requires_grad}
        outcomes.append({"y": output} | gradients((output * weights).sum(), {"x": x, **learned}))
    assert_same(*outcomes, tolerance=1e-5)
    assert outcomes[0]["y"].any()
    assert outcomes[0]["grad.x"].any()


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("steps", "width"), [(3, 5), (64, 5), (65, 5), (131, 40)])
def test_every_form_of_spiking_attention_is_exact(steps, width, causal):
    q, k, v = torch.rand(3, 2, steps, width).round()
    scores = q @ k.mT
    expected = 0.125 * (scores.tril() if causal else scores) @ v
    assert torch.equal(spike_attention(q, k, v, causal), expected)


def assert_causal(network):
    x = 3 * torch.randn(70, 2, 3)
    changed = torch.cat([x[:41], 9 * torch.randn(29, 2, 3)])
    with torch.no_grad():
        before, after = network.eval()(x)[0], network(changed)[0]
    assert torch.equal(before[:41], after[:41])
    return not torch.equal(before[41:], after[41:])


@pytest.mark.parametrize(("name", "options"), [("mlp", {"threshold": 0.1}), *VARIANTS], ids=str)
def test_per_step_outputs_do_not_depend_on_later_inputs(name, options):
    assert assert_causal(small(name, task=EachStep, steps=70, **options))


@pytest.mark.parametrize("neuron", NEURONS)
@pytest.mark.parametrize("name", ["mlp", *TAKE_NEURONS])
def test_architecture_is_causal_with_every_neuron(name, neuron):
    if neuron in ("dhlif", "chrono") and name != "mlp":
        with pytest.raises(ntb.UserError, match=f"{neuron} needs several"):
            small(name, neuron)
        return
    threshold = 1e-4 if neuron == "brf" else 0.01  # It scales its input by 0.01.
    network = small(name, neuron, task=EachStep, steps=70, **{f"{neuron}.threshold": threshold})
    assert assert_causal(network)


@variants
def test_padded_batch_gives_the_logits_of_each_sample_alone(name, options):
    network = small(name, task="ps-mnist", **options).double().eval()
    x, lengths = torch.randn(24, 3, 3, dtype=torch.float64), torch.tensor([24, 7, 15])
    alone = [network(x[:length, [n]])[0] for n, length in enumerate(lengths)]
    torch.testing.assert_close(network(x, None, lengths)[0], torch.cat(alone))


@pytest.mark.parametrize("name", TAKE_NEURONS)
def test_the_rate_penalty_is_the_mean_rate_on_any_axis(name):
    network, rates = small(name, rate_penalty=2.0), []
    batch = ntb.Batch(torch.randn(24, 3, 3), torch.tensor([0, 1, 2]))
    for layer in network.spiking_layers().values():
        layer.register_forward_hook(lambda _, __, output: rates.append(output[0].mean().item()))
    penalized, _ = network.backward(batch)
    network.rate_penalty, penalty = 0, 2 * sum(rates) / len(rates)
    assert penalized - network.backward(batch)[0] == pytest.approx(penalty, 1e-4)


def test_the_receptive_field_is_what_an_output_depends_on():
    body, x = small("tcn", hidden=(30, 30)).body, torch.randn(24, 5, 3, requires_grad=True)
    body(x, None, None)[0][-1].sum().backward()
    assert int(x.grad.flatten(1).any(1).sum()) == body.receptive_field == 13


@pytest.mark.parametrize(("hidden", "warns"), [("4", True), ("4,4", False)])
def test_a_short_receptive_field_is_reported_before_training(cli, hidden, warns):
    result = cli(f"run --plugin tcn {TINY_FLAGS} --epochs 1 --set hidden={hidden}")
    assert result.exit_code == 0
    assert ("receptive field of tcn is 5 steps" in result.stderr.partition("epoch")[0]) == warns


@pytest.mark.parametrize("name", MODELS)
def test_architecture_trains_on_ptb_and_all_its_energy_is_counted(name, real_data, tmp_path):
    sizes = {"steps": 5, "train_size": 4, "valid_size": 2, "test_size": 2, "hidden": (4, 4)}
    result = ntb.run("ptb", name, out=tmp_path, epochs=1, backend="torch", **sizes)
    assert 1 < result.test < 1e6
    assert result.energy["uncounted"] == []
    assert result.energy["layers"][-1]["name"] == "readout"


@pytest.mark.parametrize(
    ("plugins", "settings", "message"),
    [
        (["lstm", "tebn"], {}, "no place for the normalization"),
        (["gsn", "tclif"], {}, "no place for the neuron"),
        (["spiking-tcn", "notd"], {}, "no place for the rule"),
        (["tcn"], {"recurrent": True}, "one form only"),
        (["transformer"], {"heads": 0}, "greater than 0"),
    ],
)
def test_unsupported_methods_and_options_are_refused(plugins, settings, message):
    with pytest.raises(ntb.UserError, match=message):
        expand(["binary-adding"], plugins, settings)


@pytest.mark.parametrize("name", MODELS)
def test_a_network_too_large_for_memory_is_refused(name, tmp_path):
    with pytest.raises(ntb.UserError, match="GB of memory"):
        ntb.run("binary-adding", name, out=tmp_path, hidden=(10**6, 10**6), **TINY)
    assert not list(tmp_path.iterdir())


def test_a_chosen_surrogate_replaces_the_architectures_default():
    for plugins, expected in (([], "triangle"), (["sigmoid"], "sigmoid")):
        assert small("gsn", *plugins).body.layers[0].surrogate.name == expected


@pytest.mark.parametrize("epochs", [2, 7, 50])
def test_one_cycle_schedule_matches_pytorch(epochs):
    trainer = tiny_trainer(["dcls-delays"], epochs=epochs, hidden=2)
    other = torch.optim.Adam([torch.zeros(1)])
    schedule = torch.optim.lr_scheduler.OneCycleLR(other, 5e-3, total_steps=epochs)
    for done in range(epochs):
        follow_schedule(trainer.optimizer, trainer.groups, trainer.keys, done)
        for key in ("lr", "betas"):
            expected = other.param_groups[0][key]
            assert trainer.optimizer.param_groups[0][key] == pytest.approx(expected)
        other.step()
        schedule.step()


def test_dcls_delays_anneal_widths_clamp_positions_and_round_delays():
    options = {"position_lr": 2.0, "anneal_widths": True, "round_delays": True, "max_delay": 9}
    trainer = tiny_trainer(["dcls-delays"], epochs=8, hidden=5, backend="torch", **options)
    body = trainer.network.body
    layer, widths = body.delays[0], []
    for epoch in range(4):
        body.start_epoch(epoch, 8)
        widths.append(float(layer.S.mean()))
    assert widths == pytest.approx([4, (4 * 0.23) ** 0.5, 0.23, 0.23])

    follow_schedule(trainer.optimizer, trainer.groups, trainer.keys, 4)
    assert trainer.optimizer.param_groups[1]["lr"] == pytest.approx(1.0)
    before = layer.P.detach().clone()
    list(trainer.train_steps(torch.Generator()))
    body.eval()(torch.zeros(3, 1, 2), None, None)
    assert (layer.P - before).abs().max() > 1
    assert layer.P.abs().max() <= 4
    assert layer.S.max() == pytest.approx(0.23)
    assert layer.synapses().count_nonzero() == layer.W.numel()


def test_ssm_modes_get_a_lower_learning_rate_and_no_weight_decay():
    rest, modes = tiny_trainer(["ssm"], hidden=4, weight_decay=0.1).optimizer.param_groups
    assert [(g["lr"], g["weight_decay"]) for g in (rest, modes)] == [(3e-3, 0.1), (1e-3, 0)]
    assert len(modes["params"]) == 3
