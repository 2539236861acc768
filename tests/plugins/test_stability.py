"""No neuron's state runs away at its defaults, whatever its learned constants become."""

import itertools
import re

import pytest
import torch
from places import TESTS

import neurobench_temporal as ntb
from neurobench_temporal.plugin.registry import installed
from neurobench_temporal.runs.config.grid import expand
from neurobench_temporal.runs.config.stored import stored_settings
from ntb_plugins.paper import Paper

STEPS = 2400
EXTREMES = torch.tensor([-1e30, -200, -5, -0.01, 0, 5, 200, 1e30])
WEIGHTS = re.compile(r".*weight|.*bias|context|kernel|skip|[bc]_(real|imag)|frequency|input_gain")
"""Parameters that scale a signal, or turn its phase, without feeding it back."""
RESONATOR = TESTS.parent / "examples" / "ntb-resonator" / "ntb_resonator.py"
NEURONS = installed().of_kind("neuron") | {
    "resonator": installed().resolve(str(RESONATOR), "neuron")[0]
}


def plain_layer(name, size, **options):
    neuron = NEURONS[name]
    return ntb.spiking_layer(
        neuron, size, in_features=1, max_steps=STEPS, backend="torch", **options
    )


def inputs(steps):
    """Uniform noise, a constant and an alternating sign, all within ±1."""
    signs = 1 - 2 * (torch.arange(steps) % 2)
    return torch.stack([2 * torch.rand(steps) - 1, torch.ones(steps), signs], 1)[..., None]


@torch.no_grad()
def largest_state(layer, steps=STEPS):
    """The largest state variable after `steps`, as a multiple of the largest input current."""
    _, state = layer(inputs(steps))
    current = sum(parameter.abs().flatten() for parameter in layer.input.parameters()).max()
    if hasattr(layer.neuron, "norm"):  # It brings the current to about 1, whatever the weights.
        current = 1.0
    return float(torch.stack([state[k].abs().max() for k in state if k != "t"]).max() / current)


@pytest.mark.parametrize(
    ("name", "recurrent"),
    [(name, False) for name in NEURONS] + [(n, True) for n in NEURONS if NEURONS[n].stepwise],
)
def test_state_is_bounded_at_the_defaults(name, recurrent):
    # `chrono` is built to sum its input over the whole sequence, and `tclif` has no leak.
    limit = STEPS if name in ("chrono", "tclif") else 200
    assert largest_state(plain_layer(name, 128, recurrent=recurrent)) < limit


@pytest.mark.parametrize("name", NEURONS)
def test_extreme_constants_make_a_neuron_at_worst_an_integrator(name):
    layer = plain_layer(name, 128)
    constants = [p for n, p in layer.neuron.named_parameters() if not WEIGHTS.fullmatch(n)]
    for parameter in constants:
        parameter.data = EXTREMES[torch.randint(len(EXTREMES), parameter.shape)]
    assert largest_state(layer) < 3 * STEPS
    layer(inputs(8))[0].sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in constants)


@pytest.mark.parametrize(("name", "count"), [("tclif", 2), ("lmh", 4)])
def test_shared_couplings_are_stable_at_every_corner_of_their_ranges(name, count):
    layer = ntb.spiking_layer(name, 16, in_features=1)
    for corner in itertools.product([-200.0, 200.0], repeat=count):
        layer.neuron.coupling_logit.data = torch.tensor(corner)
        assert largest_state(layer) < 3 * STEPS, corner


@pytest.mark.parametrize(
    ("name", "published", "constants"),
    [
        ("alif", {"bounded": False}, {"tau_mem": -50.0}),
        ("adlif", {"coupling_range": (-1, 1)}, {"coupling": -0.1}),
        ("tclif", {"bounded": False}, {"coupling_logit": [-200.0, 0.0]}),
        ("lmh", {"scale": (1, 1, 1, 1)}, {"coupling_logit": 0.1}),
    ],
)
def test_published_forms_run_away_where_the_defaults_do_not(name, published, constants):
    def largest_with(options):
        layer = ntb.spiking_layer(name, 16, in_features=1, **options)
        for key, value in constants.items():
            getattr(layer.neuron, key).data.copy_(torch.tensor(value))
        return largest_state(layer)

    assert largest_with({}) < 3 * STEPS
    assert not largest_with(published) < 100 * STEPS


def test_an_optimiser_cannot_make_alif_unstable():
    layer = ntb.spiking_layer("alif", 16, in_features=1, tau_mem_init=(1, 0))
    optimizer = torch.optim.Adam(layer.neuron.parameters(), lr=0.5)
    for _ in range(8):
        optimizer.zero_grad()
        layer(inputs(50))[1].v.square().sum().backward()
        optimizer.step()
    assert layer.neuron.tau_mem.min() < 0
    assert largest_state(layer) < 200


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("alif", ["bounded"]),
        ("tclif", ["bounded"]),
        ("adlif", ["coupling_range"]),
        ("lmh", ["scale", "offset"]),
    ],
)
def test_the_papers_cells_name_their_forms(name, keys):
    cells = [cell for cells in Paper().tables().values() for cell in cells if cell.method == name]
    assert len(cells) >= 6
    for cell in cells:
        assert {f"{name}.{key}" for key in keys} <= cell.settings.keys()
        assert not cell.settings.get(f"{name}.bounded")


def test_a_run_stored_before_the_bound_keeps_its_logits():
    """The run has negative time constants, and its logits are those of the code that trained it."""
    model = ntb.load_model(TESTS / "stored_runs" / "unbounded-alif")
    x = (torch.arange(48).view(12, 2, 2) % 3 == 0).float()
    expected = pytest.approx([-2.743547, -3.073067, -2.842537, -2.580905], abs=1e-5)
    assert model(x)[0, :4].tolist() == expected
    for layer in model.network.spiking_layers().values():
        layer.neuron.bounded = True
    assert model(x)[0, :4].tolist() != expected


def test_a_stored_option_outranks_its_legacy_value():
    (settings,) = expand(["binary-adding"], ["alif"], {"bounded": True}).cells
    assert stored_settings(settings.config(), []).flat()["alif.bounded"] is True
