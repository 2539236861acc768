"""Which methods can be combined."""

from ..base.errors import Incompatible
from .neuron import Neuron
from .normalization import Normalization
from .rule import LearningRule
from .synapse_model import SynapseModel


def check_combination(neuron: type[Neuron], rule: type[LearningRule], recurrent: bool) -> None:
    """Raise `Incompatible` if this neuron, rule and recurrence cannot be combined."""
    if not neuron.stepwise and recurrent:
        raise Incompatible(f"{neuron.name} is parallel over time, so it has no recurrent form.")
    if not neuron.stepwise and rule.alters_time():
        raise Incompatible(
            f"{neuron.name} is parallel over time, so it has no steps for {rule.name} to act on."
        )
    if not rule.keeps_state and recurrent:
        raise Incompatible(
            f"{rule.name} passes nothing between steps, so it has no recurrent form."
        )


def check_synapses(
    synapses: type[SynapseModel], rule: type[LearningRule], *, recurrent: bool, has_input: bool
) -> None:
    """Raise `Incompatible` unless these synapses have a place, and the rule can train them."""
    if synapses.acts_on == "recurrent" and not recurrent:
        raise Incompatible(
            f"{synapses.name} delays recurrent synapses, and there are none. "
            "Pass --recurrent, or recurrent=True."
        )
    if synapses.acts_on == "input" and not has_input:
        raise Incompatible(
            f"{synapses.name} delays a layer's own input synapses, and there are none. "
            "Pass in_features, or choose an architecture such as mlp."
        )
    if rule.alters_time():
        raise Incompatible(
            f"{synapses.name} needs back-propagation through time, which {rule.name} alters."
        )


def check_trace_decay(neuron: type[Neuron], rule: type[LearningRule]) -> None:
    """Raise `Incompatible` unless the neuron offers a decay for a rule's traces."""
    if neuron.trace_decay is Neuron.trace_decay:
        raise Incompatible(
            f"{rule.name} needs a decay for its traces, and {neuron.name} has no single decay of "
            "its own. Set trace_decay."
        )


def has_stage(neuron: type[Neuron]) -> bool:
    """Whether the neuron works on the whole sequence of currents before the time loop."""
    return neuron.prepare is not Neuron.prepare


def whole_sequence_method(
    neuron: type[Neuron], normalization: type[Normalization] | None
) -> str | None:
    """The name of a layer's method that needs the whole sequence at once, if one does."""
    if has_stage(neuron) or not (neuron.stepwise and neuron.carries_state):
        return neuron.name
    return normalization.name if normalization and normalization.spans_time else None
