"""The backends against the outputs of the methods' own code."""

import json

import numpy as np
import pytest
import torch
from cuda_emulator import emulate
from places import TESTS
from twins import assert_same, gradients, tiny_trainer

import neurobench_temporal as ntb

VECTORS = TESTS / "vectors"
both_backends = pytest.mark.parametrize("backend", ["torch", "numba"])


def files(*patterns):
    paths = sorted(path for pattern in patterns for path in VECTORS.glob(pattern))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.stem)


def read(path):
    with np.load(path) as arrays:
        tensors = {key: torch.tensor(arrays[key]) for key in arrays if key != "options"}
        return json.loads(str(arrays["options"])), tensors


def section(tensors, prefix):
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


def assert_close(found, expected):
    assert found.keys() == expected.keys()
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


def neuron_cases():
    """Every file on every backend. Slow are kernels that other tests hold to the plain loop."""
    for path in sorted(VECTORS.glob("neurons/*.npz")):
        is_newer = path.stem.startswith(("seadlif", "brf", "silif", "csilif", "cuba"))
        for backend in ("torch", "numba", "cupy"):
            is_slow = backend == "cupy" or (backend == "numba" and is_newer)
            marks = [pytest.mark.slow] * is_slow
            yield pytest.param(path, backend, id=f"{path.stem}-{backend}", marks=marks)


@pytest.mark.parametrize(("path", "backend"), list(neuron_cases()))
def test_neuron(path, backend, monkeypatch):
    if backend == "cupy":
        emulate(monkeypatch)
    options, tensors = read(path)
    x = tensors["x"].requires_grad_()
    name = options.pop("plugin")
    if name == "clif":
        options["benchmark_variant"] = True
    if "param.input.weight" in tensors:
        options["in_features"] = x.shape[2]
    layer = ntb.spiking_layer(name, tensors["spikes"].shape[2], backend=backend, **options)
    parameters = {name.removeprefix("neuron."): p for name, p in layer.named_parameters()}
    buffers = dict(layer.neuron.named_buffers())
    assert parameters.keys() == section(tensors, "param.").keys()
    for name, value in (section(tensors, "param.") | section(tensors, "buffer.")).items():
        (parameters | buffers)[name].data.copy_(value)
    is_drawn = options.get("dendrite_init") == "uniform" or path.stem.endswith("_random")

    spikes, state = layer(x, section(tensors, "state0.") if is_drawn else None)

    assert layer.backend_used == backend
    assert torch.equal(spikes, tensors["spikes"])
    found = gradients((spikes * tensors["cotangent"]).sum(), {"x": x, **parameters})
    found |= {f"final.{name}": (state | buffers)[name] for name in section(tensors, "final.")}
    assert_same(found, {k: v for k, v in tensors.items() if k.startswith(("grad.", "final."))})


@both_backends
@files("training/surrogate_*.npz")
def test_surrogate(path, backend, monkeypatch):
    options, tensors = read(path)
    x = tensors["x"].requires_grad_()
    del options["kind"]
    options["surrogate_width"] = options.pop("width")
    if "mask" in tensors:
        options["benchmark_variant"] = True
        mask = tensors["mask"][None].float()
        monkeypatch.setattr(ntb, "once_per_sequence", lambda _, draw: mask[:, : draw().shape[1]])
    layer = ntb.spiking_layer("lif", x.shape[2], backend=backend, **options)
    parameters = {n.replace("recurrent.", "rec_"): p for n, p in layer.named_parameters()}
    for name, value in section(tensors, "param.").items():
        parameters[name].data.copy_(value)

    spikes, state = layer(x)

    found = gradients((spikes * tensors["cotangent"]).sum(), {"x": x, **parameters})
    assert_close(
        {"spikes": spikes, "v": state.v, **found},
        {"v": tensors["membrane"][-1]}
        | {k: v for k, v in tensors.items() if k == "spikes" or k.startswith("grad.")},
    )
    assert torch.equal(layer.eval()(x)[0], tensors.get("eval.spikes", tensors["spikes"]))


class VectorTask(ntb.Task):
    name = "vectors"

    def load(self, data_dir):
        return ntb.Data(None, None, None, features=3, classes=4, steps=12)


class StepTask(VectorTask):
    name = "step-vectors"
    per_step = True


def vector_name(name):
    for ours, theirs in [
        ("body.layers.", "layer"),
        ("norm.norm.running", "running"),
        ("norm.norm.", "norm_"),
        ("norm.scale", "norm_scale"),
        ("input.", ""),
        ("recurrent.", "rec_"),
        ("decoder", "readout"),
    ]:
        name = name.replace(ours, theirs)
    return name


@both_backends
@pytest.mark.parametrize("loss", ["", "last.", "step."])
@files("training/rule_*.npz", "training/norm_*.npz")
def test_network(path, loss, backend, monkeypatch):
    monkeypatch.setattr("twins.TINY", {})
    # Online rules then cut these short sequences into pieces, as they do long ones.
    monkeypatch.setattr(ntb.Network, "chunk_steps", 5)
    options, tensors = read(path)
    trainer = tiny_trainer(
        [name for name in (options["rule"], options["norm"]) if name],
        StepTask if loss == "step." else VectorTask,
        hidden=options["sizes"][1:3],
        recurrent=options["recurrent"][0],
        readout="last" if loss == "last." else "mean",
        label_smoothing=0.2 if loss == "last." else 0,
        surrogate_width=options["width"],
        backend=backend,
        **{key: options[key] for key in ("decay", "threshold", "truncation") if options.get(key)},
    )
    network = trainer.network
    parameters = {vector_name(name): p for name, p in network.named_parameters()}
    for name, value in section(tensors, "param.").items():
        parameters[name].data.copy_(value)
    x = tensors["x"].requires_grad_()
    batch = ntb.Batch(x, tensors["step.target" if loss == "step." else "target"])

    found, _ = trainer.rule.train_step(network, batch, None, update=lambda: None)

    assert_close(
        {"loss": found, "x": x.grad} | {name: p.grad for name, p in parameters.items()},
        {"loss": tensors[f"{loss}loss"]} | section(tensors, f"{loss}grad."),
    )
    running = {vector_name(name): b for name, b in network.named_buffers() if "running" in name}
    assert_close(running, section(tensors, "after."))
    if "eval.logits" in tensors:
        logits = network.decoder(network.eval().body(x, None, None)[0])
        assert_close({"logits": logits}, {"logits": tensors["eval.logits"]})
    assert torch.equal(network.train().body(x, None, None)[0], tensors["spikes1"])
