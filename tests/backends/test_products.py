"""Products outside the time loop, the loss at every step, and bf16."""

import random

import pytest
import torch
from torch.nn import functional
from twins import (
    TINY_FLAGS,
    assert_layer_twins,
    assert_same,
    coarse,
    gradients,
    network_outcome,
    tiny_trainer,
)

import neurobench_temporal as ntb
from neurobench_temporal.base.precision import has_bf16
from neurobench_temporal.network import step_loss
from neurobench_temporal.runs.config import assembly
from neurobench_temporal.runs.config.grid import expand
from neurobench_temporal.runs.train.runner import prepare
from ntb_backends.numba_cpu import NumbaCpu
from ntb_backends.numba_cpu.convolution import Convolution
from ntb_backends.numba_cpu.linear import product
from ntb_plugins.architectures.filters import convolve

needs_bf16 = pytest.mark.skipif(not has_bf16(torch.device("cpu")), reason="this CPU has no bf16")


def laid_out(rows, columns, layout):
    if layout == "expanded":
        return coarse(torch.randn(1, 1)).expand(rows, columns)
    values = coarse(torch.randn(rows, columns)) * (torch.rand(rows, columns) < random.random())
    if layout == "transposed":
        return values.T.contiguous().T
    if layout == "spaced":
        return torch.stack([values, torch.full_like(values, torch.nan)], -1)[..., 0]
    return values


@pytest.mark.parametrize("seed", range(40))
def test_a_product_is_exact_for_any_size_layout_and_thread_count(seed):
    random.seed(seed)
    torch.manual_seed(seed)
    rows, inner, columns = random.choices([1, 3, 37, 64, 65, 129, 513, 1100], k=3)
    layouts = random.choices(["plain", "transposed", "spaced", "expanded"], [3, 3, 1, 1], k=2)
    left, right = laid_out(rows, inner, layouts[0]), laid_out(inner, columns, layouts[1])
    bias = coarse(torch.randn(columns)) if seed % 3 else None
    expected, threads = functional.linear(left, right.T, bias), torch.get_num_threads()
    try:
        for count in (1, 2):
            torch.set_num_threads(count)
            assert torch.equal(product(left, right, bias), expected)
            assert torch.equal(product(left, right, bias, transposed=True), expected.T)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("seed", range(30))
def test_a_convolution_is_exact_for_any_size_stride_padding_and_thread_count(seed):
    random.seed(seed)
    torch.manual_seed(seed)
    sources, targets = random.choices([1, 3, 24, 64, 131], k=2)
    kernel, stride = (random.choices([1, 2, 3], k=2) for _ in range(2))
    stride = [*map(min, stride, kernel)]  # oneDNN can hang otherwise.
    padding, sides = random.choices([0, 1, 3], k=2), random.choices([3, 4, 17], k=2)
    x = torch.rand(random.choice([1, 5]), *sides, sources) < random.random()
    x = (x * (coarse(torch.randn(x.shape)) if seed % 2 else 1.0)).permute(0, 3, 1, 2)
    tensors = {"x": x, "weight": coarse(torch.randn(targets, sources, *kernel))}
    tensors |= {"bias": coarse(torch.randn(targets))} if seed % 3 else {}
    arguments = [*(t.requires_grad_() for t in tensors.values()), None][:3]
    expected, threads = functional.conv2d(*arguments, stride, padding), torch.get_num_threads()
    weights = torch.randint_like(expected, -2, 3)
    expected = {"y": expected} | gradients((expected * weights).sum(), tensors)
    try:
        for count in (1, 2):
            torch.set_num_threads(count)
            y = Convolution.apply(*arguments, stride, padding)
            found = {"y": y} | gradients((y * weights).sum(), tensors)
            torch.testing.assert_close(found, expected, atol=0, rtol=0)
    finally:
        torch.set_num_threads(threads)


def spike_pictures(rate=0.1):
    return (torch.rand(4, 9, 7, 32) < rate).float().permute(0, 3, 1, 2)


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="PyTorch's product runs here")
@pytest.mark.parametrize("second_order", [False, True])
@pytest.mark.parametrize("kind", ["dense", "convolutional"])
def test_synapses_equal_their_plain_module(kind, second_order):
    synapses, x = ntb.Synapses(131, 257), (torch.rand(70, 5, 131) < 0.2).float()
    if kind == "convolutional":
        synapses, x = ntb.ConvSynapses(32, 131, 3, padding=1), spike_pictures()
    x, weights, outcomes = x.requires_grad_(), torch.randn(synapses(x).shape), []
    for synapses.backend in ("numba", "torch"):
        y = synapses(x)
        node = y.grad_fn.next_functions[0][0] if kind == "dense" else y.grad_fn
        is_kernel = node.name() in ("LinearBackward", "ConvolutionBackward")
        assert is_kernel == (synapses.backend == "numba")
        loss = (y.mul_(2) * weights).sin().sum()
        if second_order:
            slopes = torch.autograd.grad(loss, [x, synapses.weight], create_graph=True)
            loss = sum(slope.square().sum() for slope in slopes)
        outcomes.append({"y": y} | gradients(loss, {"x": x, **dict(synapses.named_parameters())}))
    assert_same(*outcomes)


@pytest.mark.parametrize(
    ("options", "pictures"),
    [
        ({"dilation": 2}, spike_pictures),
        ({"groups": 2}, spike_pictures),
        ({"padding": "same"}, spike_pictures),
        ({"padding": 1, "padding_mode": "reflect"}, spike_pictures),
        ({}, lambda: spike_pictures(rate=1)),
        ({}, lambda: spike_pictures().contiguous()),
        ({}, lambda: spike_pictures()[0]),
        ({}, lambda: spike_pictures()[:0]),
        ({"dtype": torch.float64}, lambda: spike_pictures().double()),
    ],
)
def test_other_convolutions_are_left_to_pytorch(options, pictures):
    synapses, x = ntb.ConvSynapses(32, 256, 3, **options), pictures()
    found, expected = synapses(x), torch.nn.Conv2d.forward(synapses, x)
    assert torch.equal(found, expected)
    assert (found.stride(), found.grad_fn.name()) == (expected.stride(), expected.grad_fn.name())


@pytest.mark.parametrize("kind", ["dense", "convolutional"])
def test_synapses_work_under_function_transforms(kind):
    synapses, x = ntb.Synapses(256, 256), torch.randn(2, 200, 256)
    if kind == "convolutional":
        synapses, x = ntb.ConvSynapses(32, 256, 3), spike_pictures()
    for transformed in (
        torch.vmap(synapses),
        torch.compile(synapses, fullgraph=True, backend="eager"),
    ):
        torch.testing.assert_close(transformed(x), synapses(x))


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="PyTorch's product runs here")
def test_a_small_batch_runs_its_input_synapses_on_all_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)
    layer = ntb.spiking_layer("lif", 301, in_features=257, recurrent=True)
    assert NumbaCpu().prefers_current(layer, (41, 3))
    assert not NumbaCpu().prefers_current(layer, (41, 9))
    assert_layer_twins(layer, steps=41, batch=3)


def test_dropout_keeps_its_share_and_follows_the_seed():
    dropout, x = ntb.Dropout(0.25), torch.ones(300, 400)
    torch.manual_seed(3)
    first, second = dropout(x), dropout(x)
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    assert float(first.mean()) == pytest.approx(1, abs=0.01)
    torch.manual_seed(3)
    assert torch.equal(dropout(x), first) and not torch.equal(first, second)
    assert dropout.eval()(x) is x


class Tagging(ntb.Task):
    name = "tagging"
    per_step = True

    def load(self, data_dir):
        x, lengths = torch.rand(9, 11, 3), torch.randint(1, 12, (9,))
        split = ntb.TensorSplit(x, torch.randint(5, (9, 11)), lengths)
        return ntb.Data(split, split, split, features=3, classes=5, steps=11)

    def decoder(self, data, features, encoder):
        decoder = super().decoder(data, features, encoder)
        decoder.dropout = ntb.LockedDropout(0.3)
        decoder.register_forward_pre_hook(lambda module, inputs: module.dropout(*inputs))
        return decoder


class WholeLogits(ntb.LearningRule):
    def train_step(self, network, batch, state, update):
        with network.penalties(network.rate_weights(batch)) as penalties:
            logits, targets, state = network.predict(batch, state)
        loss = sum(penalties, network.task.loss(logits, targets))
        loss.backward()
        return loss.detach(), state


@pytest.mark.parametrize("most_logits", [1, 100, 10_000])
def test_the_chunked_loss_equals_the_loss_of_all_logits(monkeypatch, most_logits):
    monkeypatch.setattr(step_loss, "MOST_LOGITS", most_logits)
    monkeypatch.setattr(step_loss, "_CACHED_LOGITS", 35)
    settings = {"hidden": [7, 6], "backend": "torch", "rate_penalty": 0.3, "label_smoothing": 0.1}
    trainer = prepare(expand([Tagging], [], settings).cells[0], None)
    network, batch = trainer.network, next(trainer.data.train.batches(9))
    expected = network_outcome(network, batch, "torch", WholeLogits())
    assert_same(network_outcome(network, batch, "torch"), expected)


@pytest.mark.parametrize("scale", [1, 1000])
@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_the_loss_at_every_step_is_pytorchs_cross_entropy(smoothing, scale):
    logits, targets = scale * torch.randn(6, 4, 9), torch.randint(8, (6, 4))
    targets[3:, 1] = ntb.UNLABELLED
    if not smoothing:
        logits[..., -1] = -torch.inf
    found = step_loss.loss_and_gradient(torch.clone, logits, targets, 9, smoothing)
    loss = functional.cross_entropy(
        logits.requires_grad_().flatten(0, 1), targets.flatten(), label_smoothing=smoothing
    )
    torch.testing.assert_close(found, (loss, *torch.autograd.grad(loss, logits)))


@needs_bf16
@pytest.mark.parametrize("architecture", ["lstm", "tcn", "transformer", "ssm", "spiking-tcn"])
def test_bf16_rounds_the_loss_and_gradient_a_little(architecture):
    found = []
    for precision in ("float32", "bf16"):
        trainer = tiny_trainer([architecture], hidden=[16, 16], precision=precision)
        outcome = network_outcome(trainer.network, next(trainer.data.train.batches(20)), "auto")
        found.append(torch.cat([value.flatten() for value in outcome.values()]))
    assert 0 < (found[0] - found[1]).norm() < 0.2 * found[0].norm()


@needs_bf16
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("dilation", [1, 2, 7, 64])
def test_a_dilated_or_strided_convolution_in_bf16_is_close_to_float32(dilation, stride):
    sources = {"x": torch.randn(2, 100, 32, 30), "weight": torch.randn(30, 30, 3)}
    outcomes = []
    for enabled in (True, False):
        with torch.autocast("cpu", torch.bfloat16, enabled):
            x, weight = (t.requires_grad_() for t in sources.values())
            y = convolve(x, weight, None, dilation, stride).float()
        outcomes.append({"y": y} | gradients(y.square().sum(), sources))
    assert_same(*outcomes, tolerance=0.02)


@needs_bf16
@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_a_layer_stays_in_float32_under_autocast(backend):
    layer = ntb.spiking_layer("lif", 9, in_features=4, recurrent=True, backend=backend)
    x = torch.randn(20, 3, 4).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        _, state = layer(x)
    assert torch.equal(state.v, layer(x.float())[1].v)


def test_bf16_is_refused_where_the_device_lacks_it(monkeypatch, cli):
    monkeypatch.setattr(assembly, "has_bf16", lambda device: False)
    result = cli(f"run {TINY_FLAGS} --set precision=bf16")
    assert result.exit_code == 2
    assert "precision=bf16" in result.stderr
