"""Training, energy counting and trained models on a device that has no float64, such as MPS."""

import weakref

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import neurobench_temporal as ntb
from neurobench_temporal.energy.work import Operand


def tensors(nest):
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, torch.Tensor)]


@pytest.fixture
def device(monkeypatch):
    """Treat a tensor as on such a device from `.to(device)` or `device=` until `.cpu()`."""
    on_device = weakref.WeakSet()

    def is_on_device(nest):
        return any(tensor.untyped_storage() in on_device for tensor in tensors(nest))

    def call(func, args, kwargs, moves=False):
        output = func(*args, **kwargs)
        if tensors(output) and (moves or is_on_device((args, kwargs))):
            for tensor in tensors(output):
                assert tensor.dtype not in (torch.float64, torch.complex128), f"float64 in {func}"
                on_device.add(tensor.untyped_storage())
        return output

    class Functions(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            kwargs = kwargs or {}
            moves = func is torch.Tensor.to and isinstance(args[1], torch.device | str)
            return call(func, args, kwargs, moves or kwargs.get("device") is not None)

    class Operators(TorchDispatchMode):  # Sees inside the energy counter, unlike the other mode.
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return call(func, args, kwargs or {})

    def to_cpu(tensor):
        copy = tensor.clone()
        on_device.discard(copy.untyped_storage())
        return copy

    monkeypatch.setattr(torch.Tensor, "cpu", to_cpu)
    with Functions(), Operators():
        yield torch.device("cpu")


class Scaled(ntb.Task):
    name = "scaled"

    def load(self, data_dir):
        split = ntb.TensorSplit(torch.randn(6, 4, 2), torch.arange(6) % 3)
        return ntb.Data(split, split, split, 2, 3, 4, scaling=((230.0, -1.0), (8.0, 0.5)))


def train(out, *plugins):
    keys = {"epochs": 1, "hidden": (4, 4), "backend": "torch", "grad_clip": 1.0}
    return ntb.run(Scaled, plugins, out=out, progress=False, **keys)


def test_simulated_device_refuses_float64_until_the_move_to_the_cpu(device):
    x = 2 * torch.ones(3).to(device)
    assert x.cpu().double().sum() == 6
    with pytest.raises(AssertionError, match="float64"):
        x.double()


@pytest.mark.parametrize("plugin", ["lif", "tcn", "transformer"])
def test_run_trains_and_counts_energy(device, tmp_path, plugin):
    assert train(tmp_path, plugin).energy["nj_per_step"] > 0


def test_trained_model_takes_float64_arrays(device, tmp_path):
    model = ntb.load_model(train(tmp_path, "lif").folder, Scaled, backend="torch")
    x = np.full((4, 3, 2), 231.0)
    assert model(x, lengths=np.array([4.0, 2.0, 4.0])).dtype == torch.float32
    assert model.step(x[0])[0].shape == (3, 3)


def test_counts_are_exact_beyond_the_integers_of_float32(device):
    rows = 2**24 + 1
    assert Operand.rows(torch.ones(1, 1, device=device).expand(rows, 1)).nonzero.item() == rows
