import neurobench_temporal as ntb


class EProp(ntb.OnlineRule):
    """Online learning with presynaptic traces on the input and the recurrent synapses."""

    name = "eprop"
    citation = "Bellec et al., Nature Communications 2020"
    traced_synapses = ("input", "recurrent")

    trace_decay: float | None = ntb.option(
        None, "Decay of the traces; by default the neuron's", ge=0, le=1
    )


@ntb.hookimpl
def register_rules(register: ntb.Register) -> None:
    register(EProp)
