"""Times one step of a trained model: in ONNX Runtime, in `model.step`, and written by hand."""

import itertools
import json
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch

import neurobench_temporal as ntb

SOUND = {"encoder": "log-mel", "sample_rate": 16000}
NETWORKS = {
    "`lif`": ("lif", {}, False),
    "`adlif`, recurrent, with `delta`": ("adlif", {"recurrent": True, "encoder": "delta"}, False),
    "`lif` with `log-mel`, for a hop of 160 samples": ("lif", SOUND, True),
}
SMALL = {"steps": 12, "train_size": 20, "valid_size": 10, "test_size": 10, "epochs": 1}
STEPS, ROUNDS = 160, 15


def in_runtime(file: Path, x: torch.Tensor) -> Iterator[Any]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(file, options)
    about = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    names = [entry.name for entry in session.get_inputs()]
    state = [np.array(about["initial_state"][n], about["state_dtypes"][n]) for n in names[1:]]
    for row in itertools.cycle(x.numpy()):
        logits, *state = session.run(None, dict(zip(names, [row, *state], strict=True)))
        yield logits


def in_model(model: Any, x: torch.Tensor) -> Iterator[Any]:
    state = None
    for row in itertools.cycle(x):
        logits, state = model.step(row, state)
        yield logits


def by_hand(model: Any, x: torch.Tensor) -> Iterator[Any]:
    """Feed-forward LIF with a mean readout, with no checks and no modules."""
    layers = [
        (layer.input.weight, layer.input.bias, layer.neuron.decay, layer.neuron.threshold)
        for layer in model.layers.values()
    ]
    decoder = model.network.decoder.weight, model.network.decoder.bias
    v, s = ([torch.zeros(1, len(bias)) for _, bias, *_ in layers] for _ in range(2))
    total = torch.zeros(1, model.classes)
    for count, row in enumerate(itertools.cycle(x), 1):
        for n, (weight, bias, decay, threshold) in enumerate(layers):
            v[n] = decay * v[n] * (1 - s[n]) + torch.nn.functional.linear(row, weight, bias)
            row = s[n] = (v[n] > threshold).float()
        total = total + torch.nn.functional.linear(row, *decoder)
        yield total / count


def microseconds(sides: dict[str, Iterator[Any]]) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _, (name, steps) in itertools.product(range(ROUNDS), sides.items()):
        start = time.process_time()
        list(itertools.islice(steps, STEPS))
        times[name].append((time.process_time() - start) / STEPS * 1e6)
    return {name: statistics.median(found) for name, found in times.items()}


def main() -> None:
    torch.set_num_threads(1)
    print("| Network | ONNX Runtime | `model.step` | By hand, in PyTorch |\n|---|--:|--:|--:|")
    for label, (neuron, keys, whole_hops) in NETWORKS.items():
        with tempfile.TemporaryDirectory() as out:
            keys = SMALL | keys | {"hidden": (64, 64), "readout": "mean", "backend": "torch"}
            folder = ntb.run("binary-adding", neuron, out=out, progress=False, **keys).folder
            ntb.export_onnx(folder, file := Path(out, "model.onnx"), whole_hops=whole_hops)
            model, x = ntb.load_model(folder), torch.randn(STEPS, 1, 2)
            calls = x.transpose(0, 1)[None] if whole_hops else x
            sides = {"onnx": in_runtime(file, calls), "step": in_model(model, x)}
            if label == "`lif`":
                sides["hand"] = by_hand(model, x)
            found = microseconds(sides)
        found["step"] *= STEPS if whole_hops else 1
        cells = (
            f"{found[side]:,.0f}" if side in found else "" for side in ("onnx", "step", "hand")
        )
        print(f"| {label} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
