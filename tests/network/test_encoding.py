"""Networks with an encoder: settings, steps, padding, plans and energy."""

import pytest
import torch
from objectives import STEPS, Sums
from torch import nn

import neurobench_temporal as ntb
from neurobench_temporal.checking.plans import plan_fault
from neurobench_temporal.layers.agreement import coarsen_weights
from neurobench_temporal.runs.config.grid import expand
from neurobench_temporal.runs.train.runner import prepare

MEL = {"encoder": "log-mel", "log-mel.sample_rate": 400, "bands": 3}  # A hop of 4 samples.
ENCODERS = [
    {"encoder": "delta"},
    {"encoder": "rate", "ticks": 2},
    {"encoder": "latency", "ticks": 3},
    MEL,
]


class Gain(ntb.Encoder):
    name = "gain"
    streams = True

    def build(self):
        self.gain = nn.Parameter(torch.ones(self.spec.channels))

    def forward(self, x, state):
        return self.gain * x, None


class Peeking(ntb.Encoder):
    name = "peeking"

    def fit(self, sequences):
        self.seen = sequences

    def forward(self, x, state):
        return x - x.mean(0), None


def trainer_of(*plugins, task=Sums, **settings):
    return prepare(expand([task], plugins, settings).cells[0], None)


def padded_batch(trainer):
    batch = next(trainer.data.train.batches(4))
    return batch._replace(lengths=torch.tensor([STEPS, 1, 5, 8]))


def encoders_of(plugins=(), config=None, **values):
    cells = expand([Sums], plugins, values, config).cells
    return [cell.keys.encoder for cell in cells]


def test_an_encoder_is_chosen_by_key_plugin_or_class_and_flags_beat_a_file(tmp_path):
    (file := tmp_path / "run.toml").write_text('encoder = "rate"')
    assert encoders_of() == ["none"]
    assert encoders_of(encoder="Delta") == encoders_of(["delta"], file) == ["delta"]
    assert encoders_of(config=file) + encoders_of(config=file, encoder="none") == ["rate", "none"]
    assert encoders_of(encoder=Gain) == encoders_of([Gain], encoder="gain") == ["gain"]
    assert sorted(encoders_of(["all-encoders"])) == ["delta", "latency", "log-mel", "rate"]
    with pytest.raises(ntb.UserError, match="Did you mean 'log-mel'"):
        encoders_of(encoder="logmel")
    with pytest.raises(ntb.UserError, match="names another"):
        encoders_of(["delta"], encoder="rate")
    file.write_text('encoder = "mine.py"')
    with pytest.raises(ntb.UserError, match="Unknown encoder"):
        encoders_of(config=file)


def test_an_encoder_keeps_the_recipe_but_not_the_published_score():
    plain, coded = (expand(["ps-mnist"], ["tclif"], v).cells[0] for v in ({}, {"encoder": "rate"}))
    assert plain.published and not coded.published
    assert coded.flat() == plain.flat() | {"encoder": "rate", "rate.ticks": 4}


def test_fitting_sees_the_training_samples_without_padding():
    class Ragged(Sums):
        name = "ragged"

        def split(self, size):
            inputs = torch.full((size, STEPS, 2), float(size))
            return ntb.TensorSplit(inputs, torch.arange(size) % 3, 1 + torch.arange(size) % 2)

    seen = trainer_of(Peeking, task=Ragged).network.encoder.seen
    assert torch.cat(seen).tolist() == [[48, 48]] * 72


@pytest.mark.parametrize("each_step", [False, True])
@pytest.mark.parametrize("settings", ENCODERS, ids=lambda settings: settings["encoder"])
def test_every_plan_agrees_and_padding_counts_for_nothing(settings, each_step):
    trainer = trainer_of("sltt", **settings, each_step=each_step, rate_penalty=0.3)
    network, batch = trainer.network, padded_batch(trainer)
    fault, plans = plan_fault(network, batch, trainer.rule)
    assert fault is None and plans > 1
    coarsen_weights(network.eval(), gain=4)
    together = network(batch.inputs, None, batch.lengths)[0]
    alone = network(batch.inputs[:5, 2:3])[0]
    torch.testing.assert_close(together[:5, 2:3] if each_step else together[2:3], alone)


@pytest.mark.parametrize(("settings", "steps"), [(ENCODERS[2], 3 * STEPS), (MEL, STEPS // 4)])
def test_the_body_is_built_for_the_encoded_steps_and_stays_fused(settings, steps):
    trainer = trainer_of(**settings)
    assert (trainer.plan().body, trainer.plan().loss) == ("stack", "fused")
    assert trainer.network.body.layers[0].spec.max_steps == steps
    assert plan_fault(trainer.network, padded_batch(trainer), trainer.rule)[0] is None


@pytest.mark.parametrize(
    ("settings", "latest"), [(ENCODERS[2], range(2, 36, 3)), (MEL, [0] * 4 + [1] * 4 + [2] * 4)]
)
def test_each_target_is_answered_by_the_latest_step_of_the_body(settings, latest):
    trainer = trainer_of(**settings, each_step=True, backend="torch")
    network, x = trainer.network, next(trainer.data.train.batches(4)).inputs
    coarsen_weights(network, gain=4)
    logits = network.decoder(network.body(network.encoder(x, None)[0], None, None)[0])
    assert logits.std(0).max() > 0
    assert torch.equal(network(x)[0], logits[list(latest)])


def test_an_encoder_that_learns_gets_its_gradient_on_every_plan():
    trainer = trainer_of(Gain, "sltt")
    assert plan_fault(trainer.network, padded_batch(trainer), trainer.rule)[0] is None
    trainer.network.backward(padded_batch(trainer))
    assert trainer.network.encoder.gain.grad.any()


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"encoder": Gain}, "gain has parameters that learn"),
        ({"encoder": Peeking}, "peeking needs the whole sequence"),
        (MEL, "log-mel gives one output for several targets"),
    ],
)
def test_chunks_are_declined_with_the_reason(settings, reason):
    assert trainer_of("sltt", each_step=True, **settings).plan().declined["time chunks"] == reason
    with pytest.raises(ntb.Incompatible, match=reason):
        trainer_of("sltt", each_step=True, update_every_step=True, **settings)


def test_energy_counts_the_encoder_and_its_spikes_as_accumulates():
    trainer = trainer_of(encoder="latency", ticks=4, backend="torch")
    energy = ntb.estimate_energy(trainer.network, trainer.data.test)
    own, first, *_ = energy["layers"]
    spikes = trainer.network.encode(next(trainer.data.test.batches(24)).inputs)[0]
    assert (own["name"], own["macs"], own["acs"]) == (
        "input encoder",
        pytest.approx(0.5),
        pytest.approx(1),
    )
    assert first["parts"]["input"] == {
        "macs": 0,
        "acs": pytest.approx(9 * 2 * spikes.mean().item()),
    }
    assert energy["nj_per_sample"] == pytest.approx(4 * STEPS * energy["nj_per_step"])
    assert not energy["uncounted"]


def test_checks_catch_an_encoder_that_looks_ahead():
    failed = []
    for check in ntb.checks(Peeking):
        try:
            "plan" in check.title or check()
        except ntb.CheckFailed:
            failed.append(check.title)
    assert failed == ["no look ahead", "operations are counted"]
