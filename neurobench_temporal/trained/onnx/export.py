"""Writes one step of a trained model as an ONNX file."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ...base.devices import isolated
from ...base.errors import UserError
from ...base.extras import import_extra
from ...base.files import PathLike
from ...compiler.ir import Unsupported
from ...layers.backend_choice import plain_loop
from ...plugin.registry import PluginRef
from ...runs.store.results import write_beside_runs
from ..loading import load_model
from ..model import TrainedModel
from ..streaming.step import PureStep
from .check import check
from .file_step import FileStep
from .graph import onnx_model

_MOST_BYTES = 2**30
"""Of the weights. A file holds at most twice as much."""
_MOST_TICKS = 64


def export_onnx(
    folder: PathLike,
    file: PathLike,
    plugins: Sequence[PluginRef] | PluginRef = (),
    *,
    forget: int | None = None,
    whole_hops: bool = False,
    data_dir: PathLike | None = None,
) -> None:
    """Write one time step of the trained model of the run in `folder` to `file`, in ONNX.

    The graph's first input is raw values [B, features], and its first output the prediction so
    far. The others are the state, in the same order both ways; the metadata has its first value.
    With `forget`, the readout pools about that many of the latest steps. With `whole_hops`, the
    input is [B, hop, features], for an encoder such as `log-mel` that has output once in a hop.
    `plugins` and `data_dir` are as for `load_model`.

    Raises a `UserError` if the model has no such step, if ONNX Runtime computes another result
    from the file, or if the extra `onnx` is not installed.

        ntb.export_onnx(result.folder, "model.onnx")
    """
    onnx, *_ = (import_extra(name, "onnx") for name in ("onnx", "onnxscript", "onnxruntime"))
    model = load_model(folder, plugins, backend=plain_loop().name, data_dir=data_dir)
    model.network.precision = "float32"
    try:
        _require_small(model)
        with isolated(torch.device("cpu"), seed=0), torch.no_grad():
            step = FileStep(PureStep(model.trained, forget), whole_hops)
            graph = onnx_model(step)
            described = _metadata(model, step, forget)
            onnx.helper.set_model_props(graph, {k: json.dumps(v) for k, v in described.items()})
            check(content := graph.SerializeToString(), step, model, forget)
    except Unsupported as error:
        raise UserError(
            f"This model cannot be exported to ONNX: {str(error).rstrip('.')}."
        ) from None
    write_beside_runs(Path(file), content)


def _require_small(model: TrainedModel) -> None:
    if (size := sum(p.nbytes for p in model.parameters())) > _MOST_BYTES:
        raise Unsupported(f"its weights take {size:,} bytes, and the limit is {_MOST_BYTES:,}")
    if (ticks := model.network.body_steps(1)) > _MOST_TICKS:
        raise Unsupported(f"its encoder makes {ticks} steps of one, and the limit is {_MOST_TICKS}")


def _metadata(model: TrainedModel, step: FileStep, forget: int | None) -> dict[str, Any]:
    state, target = step.initial_state(1), model.target
    return {
        "initial_state": {name: value.tolist() for name, value in state.items()},
        "state_dtypes": {name: value.numpy().dtype.name for name, value in state.items()},
        "channels": model.channels,
        "class_names": model.class_names,
        "objective": target and target.objective,
        "targets": target.names if target else (),
        "horizon": target.horizon if target else 0,
        "sample_rate": model.schema and model.schema.sample_rate,
        "readout": "each" if model.network.task.per_step else model.network.readout,
        "forget": forget,
        "hop": step.step.hop,
        "training_steps": model.steps,
        "max_steps": step.step.longest,
    }
