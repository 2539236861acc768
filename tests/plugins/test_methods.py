"""What the vectors do not show of single methods."""

import pytest
import torch
from twins import TINY_FLAGS, assert_same, tiny_trainer

import neurobench_temporal as ntb
from neurobench_temporal.plugin.registry import installed


def first_input_gradient(layer, x):
    x = torch.tensor(x)[:, None, None].requires_grad_()
    _, state = layer(x)
    state.v.sum().backward()
    return state.v.item(), x.grad[0].item()


@pytest.mark.parametrize(
    ("options", "v", "gradient"),
    [
        ({}, 0.1, -0.8 * 0.7),
        ({"detach_reset": True}, 0.1, 0),
        ({"reset": "soft"}, 0.8 * 0.7 - 0.5 + 0.1, 0.8 - 0.5),
        ({"reset": "soft", "detach_reset": True}, 0.8 * 0.7 - 0.5 + 0.1, 0.8),
        ({"reset": "subtract"}, 0.8 * (0.7 - 0.5) + 0.1, 0.8 * (1 - 0.5)),
        ({"reset": "subtract", "detach_reset": True}, 0.8 * (0.7 - 0.5) + 0.1, 0.8),
    ],
)
def test_resets(options, v, gradient):
    layer = ntb.spiking_layer("lif", 1, decay=0.8, **options)
    assert first_input_gradient(layer, [0.7, 0.1]) == pytest.approx((v, gradient))


def test_clif_carries_its_memory_not_the_sigmoid_of_it():
    _, state = ntb.spiking_layer("clif", 1)(torch.zeros(3, 1, 1))
    assert state.memory.item() == 0


@pytest.mark.parametrize("backend", ["torch", "numba"])
@pytest.mark.parametrize("surrogate", installed().of_kind("surrogate"))
def test_surrogates_are_finite_for_any_finite_input(surrogate, backend):
    values = torch.tensor([0, 1e-40, 0.5, 30, 1e4, 1e20, 3e38])
    x = torch.cat([values, -values])[None, None].requires_grad_()
    layer = ntb.spiking_layer("lif", 14, surrogate=surrogate, surrogate_width=0.01, backend=backend)
    spikes, _ = layer(x)
    found = torch.autograd.grad(spikes.sum(), [x, *layer.parameters()])
    assert all(value.isfinite().all() for value in (spikes, *found))


def test_asgl_ramps_to_one_and_learns_its_slope():
    layer = ntb.spiking_layer("lif", 3, surrogate="asgl", surrogate_width=0.4, asgl_init_p=1)
    x = torch.tensor([[[0.2, 0.6, 0.9]]], requires_grad=True)
    spikes, _ = layer(x)
    spikes.sum().backward()
    assert spikes.flatten().tolist() == pytest.approx([0, 0.75, 1])
    assert x.grad.flatten().tolist() == pytest.approx([0, 2.5, 0])
    assert layer.surrogate.slope.grad.item() == pytest.approx(0.1)
    assert layer.eval()(x)[0].flatten().tolist() == [0, 1, 1]


def test_asgl_schedule():
    surrogate = ntb.spiking_layer("lif", 1, surrogate="asgl").surrogate
    for epoch, reductions in [(0, 0), (15, 0), (16, 1), (36, 2), (46, 3), (47, 3), (48, 4)]:
        surrogate.start_epoch(epoch, 50)
        assert surrogate.p == pytest.approx(0.1 * 0.9**reductions)


def test_dhlif_gives_each_source_one_branch_and_keeps_it_so():
    layer = ntb.spiking_layer("dhlif", 6, in_features=5, recurrent=True, branches=4)
    masks = torch.cat([layer.neuron.input_mask, layer.neuron.recurrent_mask], 1).view(6, 4, 11)
    assert (masks.sum(1) == 1).all()
    assert masks.sum(2).unique().tolist() == [2, 3]
    x = 5 * torch.rand(30, 2, 5)
    before, _ = layer(x)
    layer.input.weight.data += 1 - layer.neuron.input_mask
    assert before.any()
    assert torch.equal(layer(x)[0], before)


def test_celif_has_one_table_for_the_network():
    first, second = tiny_trainer(["celif"], hidden=(5, 9)).network.body.layers
    assert first.neuron.context is second.neuron.context
    assert first.neuron.context.shape == (12, 9)


@pytest.mark.parametrize(
    "methods", [{"neuron": "glif"}, {"neuron": "lif", "normalization": "tebn"}]
)
def test_a_table_of_steps_ends_and_restarts(methods):
    with pytest.raises(ntb.UserError, match="pass max_steps"):
        ntb.spiking_layer(size=3, **methods)
    layer, x = ntb.spiking_layer(size=3, max_steps=5, **methods), torch.rand(4, 2, 3)
    _, state = layer(x)
    with pytest.raises(ntb.UserError, match="reaches step 8"):
        layer(x, state)
    assert layer(x, state.next_window())[1].t == 4


def test_pmsn_adds_its_carry_to_the_first_input_and_restarts_the_rest():
    layer = ntb.spiking_layer("pmsn", 7)
    assert layer.surrogate.surrogate_width == 2
    x = torch.randn(20, 3, 7)
    _, state = layer(x)
    shifted = torch.cat([x[:1] + state.carry, x[1:]])
    assert_same(layer.run(x, state.next_window())[1], layer(shifted)[1])


@pytest.mark.parametrize("method", ["tdbn", "tebn", "adlif", "pmsn"])
def test_batch_statistics_ignore_padding(method):
    network = tiny_trainer([method], hidden=(7, 7), readout="mean", threshold=0.1).network
    x, lengths = torch.randn(12, 5, 2), torch.full((5,), 8)
    assert_same({"logits": network(x, None, lengths)[0]}, {"logits": network(x[:8])[0]})


def test_tdbn_starts_at_the_threshold():
    layer = ntb.spiking_layer("lif", 3, normalization="tdbn", threshold=0.25)
    assert layer.state_dict()["norm.norm.weight"].tolist() == [0.25] * 3


def test_a_trace_needs_a_decay(cli):
    alone = cli(f"run --plugin tclif --plugin ottt {TINY_FLAGS}")
    assert (alone.exit_code, "Set trace_decay" in alone.stderr) == (2, True)
    grid = cli(f"run --plugin tclif --plugin plif --plugin ottt {TINY_FLAGS} --epochs 1")
    assert (grid.exit_code, "Skipped: ottt needs a decay" in grid.stderr) == (0, True)


@pytest.mark.parametrize("kernel_size", [1, 5])
def test_spsn_carries_nothing_between_calls(kernel_size):
    layer, x = ntb.spiking_layer("spsn", 7, kernel_size=kernel_size), torch.rand(9, 3, 7)
    spikes, state = layer(x)
    assert spikes.any()
    assert torch.equal(layer.run(x, state)[0], spikes)
