"""The networks of Table VIII."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from twins import assert_same, coarse, gradients

import neurobench_temporal as ntb
from neurobench_temporal.plugin.registry import installed
from neurobench_temporal.runs.config.assembly import build_network
from neurobench_temporal.runs.config.grid import expand

NARROW = {"conv3": (3, 2, 5), "conv7": (2, 3, 2), "resnet18": (2, 2, 3, 4), "vgg11": (2, 2, 3, 4)}


def network_of(task, plugins=(), frame=(2, 9, 6), classes=10, **keys):
    (settings,) = expand([task], plugins, keys).cells
    features = frame[0] * frame[1] * frame[2]
    data = ntb.Data(None, None, None, features, classes, steps=5, frame=frame)
    return build_network(settings, settings.task.create(), data)


def spiking_network(name, *plugins, backend="torch", **keys):
    torch.manual_seed(0)
    network = network_of("mnist", [name, *plugins], hidden=NARROW[name], backend=backend, **keys)
    with torch.no_grad():
        for module in network.modules():
            if isinstance(module, nn.Conv2d | nn.Linear):
                for parameter in module.parameters():
                    parameter.copy_(coarse(2 * parameter))
    return network


def pictures(steps=5):
    return coarse(torch.rand(steps, 3, 108, generator=torch.Generator().manual_seed(1)) * 2)


@pytest.mark.parametrize(
    ("task", "frame", "classes", "count"),
    [
        ("mnist", (1, 28, 28), 10, 320 + 9_248 + 1_569 * 128 + 1_290),
        ("n-mnist", (2, 34, 34), 10, 6_336 + 401_536 + 802_944 + 8_193 * 10),
        ("cifar10", (3, 32, 32), 10, 11_173_962),
        # torchvision's vgg11_bn has 9,225,984 in its features, with a third input channel.
        ("dvs-gesture", (2, 128, 128), 11, 9_225_984 - 64 * 9 + 25_089 * 11),
        ("shd", (1, 1, 700), 20, 701 * 128 + 4 * 129 * 128 + 3 * 256 + 129 * 20),
    ],
)
def test_default_network_of_a_task_has_the_expected_parameter_count(task, frame, classes, count):
    assert network_of(task, frame=frame, classes=classes).parameter_count() == count


def test_an_architecture_keeps_its_default_widths_on_another_task():
    assert expand(["mnist"], ["resnet18"], {}).cells[0].keys.hidden == (64, 128, 256, 512)


def test_conv3_matches_a_hand_written_loop():
    network, x = spiking_network("conv3"), pictures()
    first, second = (m for m in network.modules() if isinstance(m, nn.Conv2d))
    potentials, logits = [0, 0, 0], 0

    def fire(n, current):
        v = 0.5 * potentials[n] + current
        potentials[n] = v * (v <= 0.5)
        return (v > 0.5).float()

    for step in x:
        spikes = functional.avg_pool2d(fire(0, first(step.view(3, 2, 9, 6))), 2)
        spikes = functional.avg_pool2d(fire(1, second(spikes)), 2)
        spikes = fire(2, network.body.dense.input(spikes.permute(0, 2, 3, 1).flatten(1)))
        logits = logits + network.decoder(spikes) / len(x)
    assert spikes.any()
    torch.testing.assert_close(spiking_network("conv3", threshold=0.5)(x)[0], logits)


@pytest.mark.parametrize(
    "name",
    ["conv3", *(pytest.param(n, marks=pytest.mark.slow) for n in ("conv7", "resnet18", "vgg11"))],
)
def test_kernels_agree_with_the_plain_loop(name):
    def outcome(backend):
        network = spiking_network(name, backend=backend, surrogate_width=4)
        logits, _ = network(pictures())
        return {"logits": logits} | gradients(logits[0, 0], dict(network.named_parameters()))

    expected = outcome("torch")
    assert expected["grad.body.parts.0.conv.weight"].any()
    assert_same(outcome("numba"), expected)


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="PyTorch's product runs here")
def test_wide_convolutions_of_spikes_give_the_plain_result(monkeypatch):
    monkeypatch.setitem(NARROW, "conv3", (131, 131, 5))
    x, outcomes, kernels = (pictures() > 1.95).float(), [], []
    for backend in ("torch", "numba"):
        network = spiking_network("conv3", backend=backend, threshold=0.3)
        hook = network.body.parts[3].conv.register_forward_hook(
            lambda module, inputs, y: kernels.append(y.grad_fn.name() == "ConvolutionBackward")
        )
        logits, _ = network(x)
        hook.remove()
        outcomes.append(
            {"logits": logits} | gradients(logits[0, 0], dict(network.named_parameters()))
        )
    assert kernels == [False, True] and outcomes[0]["grad.body.parts.3.conv.weight"].any()
    assert_same(*outcomes)


@pytest.mark.parametrize("name", NARROW)
def test_padding_does_not_change_the_logits_in_training(name):
    network, lengths = spiking_network(name), torch.tensor([5, 2, 4])
    padded = pictures(7)
    padded[5:], padded[2:, 1] = 99, 99
    torch.testing.assert_close(
        network(padded, lengths=lengths)[0], network(pictures(7)[:5], lengths=lengths)[0]
    )


@pytest.mark.parametrize("name", NARROW)
def test_state_carries_between_chunks_except_under_notd(name):
    def last_step(rule, in_chunks, carry=True):
        body, x, state = (
            spiking_network(name, rule, threshold=0.05, decay=0.9).body.eval(),
            pictures(),
            None,
        )
        if in_chunks:
            state, x = body(x[:4], None, None)[1], x[4:]
        return torch.cat([s.v[-1] for s in body(x, state if carry else None, None)[1]])

    torch.testing.assert_close(last_step("stbp", True), last_step("stbp", False))
    torch.testing.assert_close(last_step("notd", True, carry=False), last_step("notd", False))
    assert not torch.allclose(last_step("stbp", True, carry=False), last_step("stbp", False))


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"plugins": ["ottt"]}, "ottt traces fully connected synapses only"),
        ({"plugins": ["ltc"]}, "ltc is defined for fully connected layers only"),
        ({"plugins": ["dhlif"]}, "conv3 .* dhlif"),
        ({"plugins": ["tdbn"]}, "no place for the normalization"),
        ({"recurrent": True}, "conv3 .* recurrent"),
        ({"hidden": (4, 4)}, "takes 3 widths"),
    ],
)
def test_methods_for_fully_connected_layers_and_wrong_depths_are_refused(arguments, reason):
    with pytest.raises(ntb.UserError, match=reason):
        network_of("mnist", **arguments)


@pytest.mark.parametrize(
    "neuron", sorted(installed().of_kind("neuron").keys() - {"ltc", "dhlif", "chrono"})
)
def test_conv3_gives_finite_logits_with_every_supported_neuron(neuron):
    assert spiking_network("conv3", neuron)(pictures())[0].isfinite().all()


def test_a_task_without_pictures_is_refused(cli, tmp_path):
    run = cli("run --task binary-adding --plugin vgg11 --set train_size=10")
    assert (run.exit_code, "steps are pictures" in run.stderr) == (2, True)
    assert not (tmp_path / "runs").exists()
