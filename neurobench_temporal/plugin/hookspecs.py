"""The hooks of a plugin. Each is handed `register`, to call with any number of classes."""

from collections.abc import Callable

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
