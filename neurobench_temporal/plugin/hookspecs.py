"""The hooks of a plugin. Most are handed `register`, to call with any number of classes."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pluggy

PROJECT = "neurobench_temporal"
hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)
"""The decorator that marks a plugin's function, such as `register_neurons`, as a hook."""

Register = Callable[[type], None]
"""The type of a hook's argument: a function to call with each class of the plugin."""

HOOK_OF_KIND = {
    "task": "register_tasks",
    "architecture": "register_architectures",
    "neuron": "register_neurons",
    "synapses": "register_synapses",
    "normalization": "register_normalizations",
    "surrogate": "register_surrogates",
    "rule": "register_rules",
    "encoder": "register_encoders",
    "backend": "register_backends",
    "study": "register_studies",
}


@hookspec
def register_tasks(register: Register) -> None:
    """Register subclasses of `Task`."""


@hookspec
def register_architectures(register: Register) -> None:
    """Register subclasses of `Architecture`."""


@hookspec
def register_neurons(register: Register) -> None:
    """Register subclasses of `Neuron`."""


@hookspec
def register_synapses(register: Register) -> None:
    """Register subclasses of `SynapseModel`."""


@hookspec
def register_normalizations(register: Register) -> None:
    """Register subclasses of `Normalization`."""


@hookspec
def register_surrogates(register: Register) -> None:
    """Register subclasses of `Surrogate`."""


@hookspec
def register_rules(register: Register) -> None:
    """Register subclasses of `LearningRule`."""


@hookspec
def register_encoders(register: Register) -> None:
    """Register subclasses of `Encoder`."""


@hookspec
def register_backends(register: Register) -> None:
    """Register subclasses of `Backend`."""


@hookspec
def register_studies(register: Register) -> None:
    """Register subclasses of `Study`."""


@hookspec
def before_training() -> None:
    """Called once by a command that logs to this plugin. Raise `UserError` if it cannot work."""


@hookspec
def after_epoch(
    folder: Path, config: Mapping[str, Any], history: Sequence[Mapping[str, float]]
) -> None:
    """Called when an epoch is stored in a run's `folder`, by a command that logs to this plugin.

    `config` is the content of `config.toml`, and `history` the lines of `history.csv`, of which the
    last is the new epoch's. Only an epoch whose call a kill has cut short comes a second time.
    """
