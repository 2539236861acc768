"""Which backend runs which neuron, by asking the backends."""

import contextlib
import hashlib
import json
import sys
from pathlib import Path

import torch

from ..base.errors import Incompatible
from ..base.files import cache_directory, replacing
from ..base.sources import CORE_DIGEST
from ..contracts.backend import Backend
from ..plugin.component import code_digest
from ..plugin.registry import installed
from .factory import spiking_layer
from .own_kernels import with_own_kernel

FORMS = {"feed-forward": False, "recurrent": True}

Refusals = dict[str, str | None]
"""For each form that the neuron has, why the backend refuses it, or None."""


def support_table() -> dict[str, dict[str, Refusals]]:
    """Each usable backend's refusals of each neuron at its defaults, cached on disk."""
    backends = [backend() for backend in installed().of_kind("backend").values()]
    backends = [backend for backend in backends if backend.unavailable() is None]
    devices = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    path = cache_directory() / f"support-{_digest(backends, devices)}.json"
    with contextlib.suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    table = {
        neuron: {backend.name: _ask(backend, neuron, devices) for backend in backends}
        for neuron in installed().of_kind("neuron")
    }
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft:
            draft.write_text(json.dumps(table), encoding="utf-8")
    return table


def _ask(backend: Backend, neuron: str, devices: list[str]) -> Refusals:
    found: Refusals = {}
    for form, recurrent in FORMS.items():
        try:
            reasons = [_refusal(backend, neuron, recurrent, device) for device in devices]
        except Incompatible:
            continue
        except Exception as error:  # One broken plugin must not hide the others.
            reasons = [f"{type(error).__name__}: {error}"]
        found[form] = "; ".join(dict.fromkeys(map(str, reasons))) if all(reasons) else None
    return found


def _refusal(backend: Backend, neuron: str, recurrent: bool, device: str) -> str | None:
    layer = spiking_layer(neuron, 8, in_features=5, recurrent=recurrent, max_steps=4).to(device)
    x = torch.empty(0, device=device)
    return with_own_kernel(backend, layer, x).refusal(layer, x)


def _digest(backends: list[Backend], devices: list[str]) -> str:
    """Changes with the code of any plugin, and with the version of any installed package."""
    components = installed().components.values()
    facts = [
        [(component.name, code_digest(component)) for component in components],
        CORE_DIGEST,
        [sorted(found.name for found in Path(folder).glob("*.dist-info")) for folder in sys.path],
        [backend.name for backend in backends],
        devices,
    ]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]
