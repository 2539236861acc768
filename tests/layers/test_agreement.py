"""The comparison with the plain loop is by relative error."""

import pytest
import torch

from neurobench_temporal.layers.agreement import difference


@pytest.mark.parametrize("size", [1e-9, 1.0, 1e9])
def test_a_zero_gradient_agrees_with_no_other(size):
    expected = {"grad.weight": torch.ones(3), "grad.decay": torch.full((3,), size)}
    assert difference(expected | {"grad.decay": expected["grad.decay"] * 1.00001}, expected) is None
    assert "grad.decay" in difference(expected | {"grad.decay": torch.zeros(3)}, expected)


def test_nan_differs_from_a_number():
    assert difference({"v": torch.tensor([torch.nan])}, {"v": torch.tensor([1.0])})
