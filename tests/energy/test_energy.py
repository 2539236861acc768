import json

import pytest
import torch
from bodies import MODELS, network_for, small
from strangers import Ternary
from torch import nn
from torch.nn import functional
from twins import TINY, TINY_FLAGS, tiny_trainer

import neurobench_temporal as ntb


def energy_of(network, split, batch_size=7):
    return ntb.estimate_energy(network, split, batch_size)


def split_of(inputs, lengths=None):
    return ntb.TensorSplit(inputs, torch.zeros(len(inputs), dtype=torch.int64), lengths)


def figures(energy):
    """Return every number of an energy estimate, by name."""
    found = {k: v for k, v in energy.items() if isinstance(v, float)}
    found |= {
        (row["name"], k): row[k] for row in energy["layers"] for k in ("macs", "acs", "bytes")
    }
    metrics = dict(energy["neurobench"])
    return found | metrics.pop("SynapticOperations") | metrics


def network_of(function, **parts):
    """Return a network whose body computes `function(body, x)` on 5 steps of 4 features."""

    class Custom(ntb.Architecture):
        name = "custom"
        uses = ()
        out_features = 4

        def build(self, blueprint):
            for key, part in parts.items():
                setattr(self, key, part)

        def forward(self, x, state, lengths):
            return function(self, x), None

    return network_for([Custom], shape=(4, 2, 5))


def energy_of_body(function, **parts):
    network = network_of(function, **parts)
    inputs = torch.tensor([0.5, 2.0, -1.5, 0.0]).expand(6, 5, 4)
    energy, one_by_one = (energy_of(network, split_of(inputs), size) for size in (6, 1))
    assert figures(energy) == pytest.approx(figures(one_by_one))
    return energy


def body_counts(energy):
    return tuple(sum(row[key] for row in energy["layers"][:-1]) for key in ("macs", "acs"))


@pytest.mark.parametrize("backend", ["torch", "numba"])
@pytest.mark.parametrize(("level", "input_macs", "input_acs"), [(1.0, 0, 3), (0.5, 6, 0)])
def test_counts_match_a_worked_example(backend, level, input_macs, input_acs):
    network = tiny_trainer(["lif"], hidden=(3, 4), recurrent=True, backend=backend).network
    first, second = network.body.layers
    with torch.no_grad():
        first.input.bias.copy_(torch.tensor([9.0, 9.0, -9.0]))
        second.input.bias.copy_(torch.tensor([9.0, -9.0, -9.0, -9.0]))
    inputs = torch.tensor([level, 0.0]).expand(10, 20, 2)

    energy = energy_of(network, split_of(inputs))

    # Two spikes a step leave the first layer and one the second; the readout reads 1 step of 20.
    expected = [(input_macs + 3, input_acs + 2 * 3), (4, 2 * 4), (0, 10 / 20)]
    for row, counts in zip(energy["layers"], expected, strict=True):
        assert (row["macs"], row["acs"]) == pytest.approx(counts)
    per_step = sum(4.6 * macs + 0.9 * acs for macs, acs in expected) / 1000
    assert energy["nj_per_step"] == pytest.approx(per_step)
    assert energy["nj_per_sample"] == pytest.approx(20 * per_step)
    assert energy["uncounted"] == []


def test_energy_is_independent_of_batch_size():
    trainer = tiny_trainer(["tclif"], hidden=(20, 20))
    split = trainer.data.test
    assert energy_of(trainer.network, split, 1) == energy_of(trainer.network, split, 30)


def test_real_valued_spikes_cost_macs_and_unknown_work_is_reported(tmp_path):
    result = ntb.run("binary-adding", Ternary, out=tmp_path, epochs=1, hidden=(18, 9), **TINY)
    assert result.energy["layers"][1]["parts"]["input"] == {"macs": 18 * 9, "acs": 0}
    assert "ternary does not define `operations`" in result.energy["uncounted"][0]


@pytest.mark.parametrize("name", MODELS)
def test_architecture_energy_is_independent_of_batch_size_and_padding(name):
    network = small(name)
    inputs, lengths = torch.randn(4, 24, 3), torch.tensor([24, 9, 9, 24])
    together = energy_of(network, split_of(inputs, lengths), 4)
    assert together["uncounted"] == []
    inputs[1:3, 9:] = 7.5
    assert figures(energy_of(network, split_of(inputs, lengths), 1)) == pytest.approx(
        figures(together)
    )
    parts = [energy_of(network, split_of(x)) for x in (inputs[::3], inputs[1:3, :9])]
    dense = [e["neurobench"]["SynapticOperations"]["Dense"] for e in (together, *parts)]
    assert dense[0] == pytest.approx((dense[1] + dense[2]) / 2)


def test_counts_match_neurobench_and_spikingjelly_on_a_small_example():
    network = network_for(["lif"], shape=(2, 2, 4), hidden=3, decay=0.5, readout="sum")
    weights = ([[1, 0], [0.5, 0.5], [0, 0]], [[1, 0, 1], [0.5, 0.5, 0.5]])
    for synapses, weight in zip(
        (network.body.layers[0].input, network.decoder), weights, strict=True
    ):
        synapses.load_state_dict({"weight": torch.tensor(weight), "bias": torch.zeros(len(weight))})

    energy = energy_of(network, split_of(torch.tensor([[[0.8, 0], [0, 0], [0.5, 0.9], [0, 0.3]]])))

    assert energy["neurobench"] == {
        "Footprint": 68,
        "ParameterCount": 17,
        "ConnectionSparsity": 0.3333,
        "ActivationSparsity": 10 / 12,
        "SynapticOperations": {"Effective_MACs": 6, "Effective_ACs": 3, "Dense": 48},
    }
    # SpikingJelly finds 288 bytes, of which 13 reads are of weights that are zero.
    traffic = 288 - 13 * 4
    extra = energy["with_memory_nj_per_sample"] - energy["nj_per_sample"]
    assert extra == pytest.approx(traffic * 24.96 / 1000)


def spikes(x):
    return (x > 0).float()


def as_pictures(x):
    return x.reshape(-1, 1, 2, 2)


@pytest.mark.parametrize(
    ("function", "macs", "acs"),
    [
        (lambda body, x: x @ body.w, 16, 0),
        (lambda body, x: (body.w @ x[..., None])[..., 0], 16, 0),
        (lambda body, x: torch.einsum("tbi,oi->tbo", x, body.w), 16, 0),
        # Two of the four inputs are positive, and each product is judged alone.
        (lambda body, x: spikes(x) @ body.w + x @ body.w, 16, 2 * 4 + 4),
        # Work on weights is done once, before inference. A zero weight is no synapse.
        (lambda body, x: x @ (body.w.tanh() @ body.w).triu().type_as(x), 10, 0),
        (lambda body, x: torch.zeros(x.shape).copy_(x) @ body.w, 16, 0),
        # In a picture of 2 × 2, each pixel meets 4 of the 9 weights.
        (
            lambda body, x: functional.conv2d(
                as_pictures(spikes(x)), body.w[None, None, :3, :3], padding=1
            ).view(x.shape),
            0,
            2 * 4,
        ),
        (
            lambda body, x: x * body.w[0] + functional.avg_pool2d(as_pictures(x), 2).view(5, -1, 1),
            4,
            8,
        ),
        # The 5 steps make 15 causal pairs, and each pair has 4 products with K and 4 with V.
        (
            lambda body, x: (
                functional.scaled_dot_product_attention(
                    *[x.transpose(0, 1)] * 3, is_causal=True
                ).transpose(0, 1)
                * body.w[0]
            ),
            15 * 8 / 5 + 4,
            0,
        ),
        # Spikes against spikes cost only where they coincide.
        (
            lambda body, x: (spikes(x)[..., None] @ spikes(x)[..., None, :])[..., 0] @ body.w,
            0,
            4 + 8,
        ),
    ],
)
def test_operators_of_a_custom_architecture_are_counted(function, macs, acs):
    energy = energy_of_body(function, w=nn.Parameter(torch.rand(4, 4) + 0.1))
    assert body_counts(energy) == pytest.approx((macs, acs))
    assert energy["uncounted"] == []


@pytest.mark.parametrize(
    ("layer", "macs"),
    [
        (lambda: nn.LSTM(4, 4, 2), 2 * (4 * 4 * 8 + 3 * 4)),
        (lambda: nn.GRU(4, 2, bidirectional=True), 2 * (3 * 2 * 6 + 3 * 2)),
    ],
)
def test_pytorch_recurrent_layers_are_counted(layer, macs):
    energy = energy_of_body(lambda body, x: body.layer(x)[0], layer=layer())
    assert (body_counts(energy), energy["uncounted"]) == ((macs, 0), [])


def test_pytorch_transformer_layer_matches_table_ix():
    layer = nn.TransformerEncoderLayer(4, 2, 7, batch_first=True)
    energy = energy_of_body(
        lambda body, x: body.encoder(x.transpose(0, 1)).transpose(0, 1), encoder=layer
    )
    assert energy["paper_macs"] == 4 * 4**2 + 2 * 4 * 5 + 2 * 4 * 7  # Table IX.
    assert energy["uncounted"] == []
    assert torch.backends.mha.get_fastpath_enabled()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda body, x: torch.fft.fft(x * body.w).real, "body: the operator aten._fft_r2c"),
        (lambda body, x: torch.from_numpy(x.numpy() ** 2) * body.w, "outside PyTorch"),
        (lambda body, x: x, "body.w: no operator"),
        (lambda body, x: torch.inference_mode(False)(torch.exp)(x * body.w), "inference mode"),
    ],
)
def test_unknown_work_is_reported_as_uncounted(function, message):
    (reported,) = energy_of_body(function, w=nn.Parameter(torch.ones(4)))["uncounted"]
    assert message in reported


def lif_layer(backend="torch", **options):
    return ntb.spiking_layer("lif", 4, in_features=4, backend=backend, **options)


def test_layer_called_with_keywords_is_counted():
    layer = lif_layer(recurrent=True)
    by_position = energy_of_body(lambda body, x: body.layer(x)[0], layer=layer)
    by_keyword = energy_of_body(lambda body, x: body.layer(state=None, x=x)[0], layer=layer)
    assert by_keyword == by_position
    assert (by_keyword["layers"][0]["macs"], by_keyword["uncounted"]) == (16 + 4, [])


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_layer_whose_forward_is_called_directly_is_reported(backend):
    layer = lif_layer(backend)
    network = network_of(lambda body, x: body.layer.forward(x)[0], layer=layer)
    energy = energy_of(network, split_of(torch.rand(6, 5, 4)))
    assert "layer: its `forward` is called directly" in energy["uncounted"][0]
    assert all(row["firing_rate"] is None for row in energy["layers"])


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_scripted_module_is_counted():
    energy = energy_of_body(lambda body, x: body.part(x), part=torch.jit.script(nn.Linear(4, 4)))
    assert (body_counts(energy), energy["uncounted"]) == ((16, 0), [])


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_error_in_a_module_passes_through_and_leaves_the_network_unchanged(error):
    class Failing(ntb.CountedModule):
        def forward(self, x):
            raise error

    network = network_of(lambda body, x: body.part(x), part=Failing(), layer=lif_layer())
    with pytest.raises(error):
        energy_of(network, split_of(torch.rand(6, 5, 4)))
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in network.modules())
    assert network.body.layer.activity is None


def test_costs_can_be_set_as_options(cli):
    costs = "--set e_mac_pj=0 --set e_ac_pj=2 --set e_byte_pj=0"
    output = cli(f"run --plugin lstm {TINY_FLAGS} --epochs 1 --set hidden=4 --json {costs}").stdout
    energy = json.loads(output)["energy"]
    acs = sum(row["acs"] for row in energy["layers"])
    assert energy["with_memory_nj_per_step"] == energy["nj_per_step"] == pytest.approx(acs / 500)
    assert (acs > 0, energy["paper_nj_per_step"]) == (True, 0)
