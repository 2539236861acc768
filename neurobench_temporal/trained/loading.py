"""Rebuilds a run's network from its folder."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from ..base.checkpoints import load_checkpoint
from ..base.errors import UserError
from ..base.files import PathLike
from ..data.schema import Schema, Target
from ..layers.backend_choice import AUTO
from ..network.network import Network
from ..plugin.component import Component, code_digest
from ..plugin.registry import DISTRIBUTION, PluginRef, installed, logger
from ..runs.config.assembly import build_network
from ..runs.config.grid import as_list
from ..runs.config.settings import Settings
from ..runs.config.stored import stored_settings
from ..runs.store.results import RESULT_FILE, read_result
from .model import TrainedModel
from .same_data import load_again

_SHAPE_KEYS = ("features", "classes", "steps", "frame", "scaling")


def load_model(
    folder: PathLike,
    plugins: Sequence[PluginRef] | PluginRef = (),
    *,
    device: str = "cpu",
    backend: str = AUTO,
    data_dir: PathLike | None = None,
) -> TrainedModel:
    """Load the network of a run, with the weights of its best validation epoch.

        model = ntb.load_model(result.folder)
        logits = model(inputs)  # inputs: [steps, batch, features]

    Returns a `TrainedModel` on `device`, in evaluation mode and with frozen parameters.
    `plugins` are the files or classes of the run's task and methods that are not installed.
    `data_dir` is read only if the model needs the task's data.

    Raises `UserError` if the folder has no readable checkpoint, a plugin is missing, or the
    weights no longer fit the network that the plugins build.
    """
    folder = Path(folder)
    checkpoint = load_checkpoint(folder)
    result: Mapping[str, Any] = read_result(folder) if (folder / RESULT_FILE).exists() else {}
    if not result:
        logger.warning("%s has not finished. These are its best weights so far.", folder)
    config = checkpoint["config"] | {"device": str(device), "backend": backend}
    settings = stored_settings(config, as_list(plugins), checkpoint.get("init_from"))
    _warn_of_edits(settings, result.get("plugin_sources", {}))
    described = result.get("data") or checkpoint.get("data", {})
    with torch.random.fork_rng(devices=[]):
        network, data = _build(settings, described, data_dir)
    epoch = result.get("best_epoch", len(checkpoint["history"]))
    for module in network.modules():
        if isinstance(module, Component):
            module.start_epoch(epoch - 1, settings.keys.epochs)
    try:
        network.load_state_dict(checkpoint["model"])
    except RuntimeError as error:
        raise UserError(
            f"The weights in {folder} do not fit the network that its plugins build now. "
            f"Use the plugins as they were in training. {' '.join(str(error).split())}"
        ) from None
    model = TrainedModel(network, settings, data, data_dir, described)
    return model.eval().requires_grad_(False)


def _warn_of_edits(settings: Settings, digests: Mapping[str, str]) -> None:
    for choice in settings.choices:
        # Old runs hashed the component's own file alone.
        unchanged = (None, code_digest(choice.component), choice.component.source_digest)
        name = choice.component.name
        if digests.get(name) not in unchanged and installed().packages.get(name) != DISTRIBUTION:
            logger.warning("The code of %s has changed since this run was trained.", name)


def _build(
    settings: Settings, described: Mapping[str, Any], data_dir: PathLike | None
) -> tuple[Network, Any]:
    """Build the untrained network from the stored shape of its data, or else from the data."""
    shape = {
        k: tuple(v) if isinstance(v, list) else v for k, v in described.items() if k in _SHAPE_KEYS
    }
    target, schema = described.get("target"), described.get("schema")
    data: Any = SimpleNamespace(
        **{"scaling": None, **shape},
        class_names=tuple(described.get("class_names", ())),
        target=target and Target.from_stored(target),
        schema=schema and Schema.from_stored(schema),
    )
    try:
        return build_network(settings, settings.task.create(), data), data
    except AttributeError:  # The stored shape is incomplete, or the task needs the data itself.
        task, data = load_again(settings, described, data_dir)
    return build_network(settings, task, data), data
