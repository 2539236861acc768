"""`model.step` takes a traced graph only while that is the model."""

import copy
import pickle
import sys

import pytest
import torch
from twins import TINY, coarsen_weights

import neurobench_temporal as ntb


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    keys = TINY | {"epochs": 1, "hidden": (8,), "backend": "torch", "readout": "mean"}
    return ntb.run(
        "binary-adding", out=tmp_path_factory.mktemp("runs"), progress=False, **keys
    ).folder


@pytest.fixture
def model(folder):
    found = ntb.load_model(folder, backend="torch")
    coarsen_weights(found, gain=8)
    return found


def stepped(model, x, state=None, **options):
    for row in x:
        output, state = model.step(row, state, **options)
    return output, state


def inputs(steps=9):
    return torch.randint(3, (steps, 4, 2)).float()


def test_a_step_makes_few_python_calls(model):
    x, calls = inputs(), []
    _, state = stepped(model, x)
    row = x[0]
    sys.setprofile(lambda frame, event, _: calls.append(event))
    try:
        model.step(row, state)
    finally:
        sys.setprofile(None)
    assert calls.count("call") <= 12


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model.layers["layers.0"].neuron, "threshold", 2.0),
        lambda model: model.network.decoder.weight.data.mul_(2),
        lambda model: setattr(model.network, "readout", "sum"),
        lambda model: model.layers["layers.0"].register_forward_hook(
            lambda _, __, output: (1 - output[0], output[1])
        ),
    ],
    ids=["option", "weights", "readout", "hook"],
)
def test_a_new_stream_follows_a_changed_model(model, change):
    x = inputs()
    before, _ = stepped(model, x)
    change(model)
    torch.testing.assert_close(stepped(model, x)[0], model(x))
    assert not torch.allclose(before, model(x))


def test_weights_may_change_within_a_stream(model):
    x = inputs()
    _, state = stepped(model, x[:3])
    before = model(x)
    model.network.decoder.bias += 3
    torch.testing.assert_close(stepped(model, x[3:], state)[0], before + 2)


def test_a_running_stream_follows_an_option_and_refuses_a_new_hook(model):
    x, layer = inputs(), model.layers["layers.0"]
    _, state = stepped(model, x)
    assert stepped(model, x, state)[1].values[1].any()
    layer.neuron.threshold = 1e6
    assert not stepped(model, x, state)[1].values[1].any()
    layer.register_forward_hook(lambda *_: None)
    with pytest.raises(ntb.UserError, match="new hook"):
        model.step(x[0], state)


def test_gradients_pass_through_steps(model):
    x, weight = inputs(), model.requires_grad_().layers["layers.0"].input.weight
    found, expected = (
        torch.autograd.grad(y.sum(), weight) for y in (stepped(model, x)[0], model(x))
    )
    torch.testing.assert_close(found, expected)
    assert expected[0].any()


def test_a_copy_of_model_and_state_carries_on(model):
    x = inputs()
    with torch.inference_mode():
        _, state = stepped(model, x[:4])
    output, _ = stepped(copy.deepcopy(model), x[4:], pickle.loads(pickle.dumps(state)))
    torch.testing.assert_close(output, model(x))


def test_a_readout_that_forgets_is_the_mean_at_first_and_then_a_moving_one(model):
    x = inputs(30)
    logits = model.network.decoder(model.record(x)["layers.0"].spikes)
    expected = logits[:5].mean(0)
    torch.testing.assert_close(stepped(model, x[:5], forget=5)[0], expected)
    for row in logits[5:]:
        expected = 0.8 * expected + 0.2 * row
    torch.testing.assert_close(stepped(model, x, forget=5)[0], expected)
    with pytest.raises(ntb.UserError, match="forget must be from 1"):
        model.step(x[0], forget=0)


def test_a_step_past_the_parameters_of_a_method_is_refused(tmp_path):
    keys = TINY | {"epochs": 1, "hidden": (4,), "backend": "torch", "progress": False}
    model = ntb.load_model(ntb.run("binary-adding", "glif", out=tmp_path, **keys).folder)
    _, state = stepped(model, inputs(12))
    with pytest.raises(ntb.UserError, match=r"glif has parameters for 12 steps.* step 13"):
        model.step(inputs()[0], state)
