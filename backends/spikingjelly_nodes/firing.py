"""Makes a node fire as the layer does, on SpikingJelly's fused kernels where that is possible.

Any node takes the layer's surrogate as its spike function, but then runs as a Python loop. The
fused kernels fire at v ≥ θ, so they are given the next float above θ, which makes that v > θ.
"""

import functools
import importlib.util
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

import neurobench_temporal as ntb

from ..library_nodes import assign

_OWN_SURROGATES = {"sigmoid": ("Sigmoid", 4), "triangle": ("PiecewiseQuadratic", 1)}
"""For each surrogate, SpikingJelly's class with the same derivative, and its α times the width."""
_CUDA_DERIVATIVES = {
    "rectangle": "fabsf({z}) < {width} / 2 ? 1.0f : 0.0f",
    "triangle": "fmaxf({width} - fabsf({z}), 0.0f) / ({width} * {width})",
    "sigmoid": "1 / ({width} * coshf(2 * {z} / {width}) * coshf(2 * {z} / {width}))",
}


def set_firing(node: Any, surrogate: ntb.Surrogate, x: Tensor) -> None:
    """Set the spike function, threshold and backend of a SpikingJelly node."""
    from spikingjelly.activation_based import surrogate as surrogates

    assign(node, {"surrogate_function": surrogate})
    threshold = getattr(node, "v_threshold", None)
    # A soft reset would subtract the raised threshold.
    if not isinstance(threshold, float) or getattr(node, "v_reset", None) is None:
        return
    takes_cupy = "cupy" in getattr(node, "supported_backends", ())  # Only in 0.0.0.0.14.
    if takes_cupy and surrogate.name in _CUDA_DERIVATIVES and _has_cupy_for(x):
        _restore_int_alias()
        node.backend = "cupy"
        function = _CudaSurrogate(surrogate.name, surrogate.surrogate_width, threshold)
    elif surrogate.name in _OWN_SURROGATES:
        name, scale = _OWN_SURROGATES[surrogate.name]
        function = getattr(surrogates, name)(alpha=scale / surrogate.surrogate_width)
    else:
        return
    raised = float(np.nextafter(np.float32(threshold), np.float32("inf")))
    assign(node, {"surrogate_function": function, "v_threshold": raised})


@functools.cache
def _restore_int_alias() -> None:
    """Give `np.int`, which NumPy has removed, to the one module of 0.0.0.0.14 that reads it."""
    from spikingjelly.activation_based.auto_cuda import base

    base.np = SimpleNamespace(**vars(np) | {"int": int})


def _has_cupy_for(x: Tensor) -> bool:
    return x.is_cuda and importlib.util.find_spec("cupy") is not None


@dataclass(frozen=True)
class _CudaSurrogate:
    """A surrogate as SpikingJelly's CuPy backend uses it: the CUDA code of its derivative."""

    name: str
    width: float
    threshold: float

    def cuda_codes(self, y: str, x: str, dtype: str) -> str:
        # `x` is measured from the raised threshold, which would move the edges of a rectangle.
        z = f"(h_seq[t] - {self.threshold:.9e}f)"
        return f"{y} = {_CUDA_DERIVATIVES[self.name].format(z=z, width=f'{self.width:.9e}f')};"
