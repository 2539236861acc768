"""The NIR nodes of the built-in neurons that have one."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def leaky_node(size: int, decay: float, threshold: float, dt: float) -> Any:
    """The NIR node for v ← λ v + I with a reset to zero.

    Forward Euler gives that step for τ = dt / (1 − λ) and r = 1 / (1 − λ).
    """
    import nir

    ones = np.ones(size, np.float32)
    if decay == 1:
        return nir.IF(r=ones / dt, v_threshold=ones * threshold)
    r = ones / (1 - decay)
    return nir.LIF(tau=r * dt, r=r, v_leak=0 * ones, v_threshold=ones * threshold)


def current_based_node(
    size: int, syn_decay: float, decay: float, threshold: float, dt: float
) -> Any:
    """The NIR node for c ← α c + I and v ← β v + c, with a reset to zero."""
    import nir

    ones = np.ones(size, np.float32)
    w_in, r = ones / (1 - syn_decay), ones / (1 - decay)
    return nir.CubaLIF(
        tau_syn=w_in * dt,
        tau_mem=r * dt,
        r=r,
        v_leak=0 * ones,
        v_threshold=ones * threshold,
        w_in=w_in,
    )


def filter_node(size: int, taps: Sequence[float], threshold: float, dt: float) -> Any:
    """The NIR graph for a threshold on Σ_k taps[k] · I[t − k]."""
    import nir

    ones, shape = np.ones(size, np.float32), np.array([size])
    nodes = {
        "input": nir.Input(shape),
        "threshold": nir.Threshold(ones * threshold),
        "output": nir.Output(shape),
    }
    edges = [("threshold", "output")]
    for lag, tap in enumerate(taps):
        delay, scale = f"delay{lag}", f"tap{lag}"
        nodes |= {delay: nir.Delay(ones * lag * dt), scale: nir.Scale(ones * tap)}
        edges += [("input", delay), (delay, scale), (scale, "threshold")]
    return nir.NIRGraph(nodes, edges)
