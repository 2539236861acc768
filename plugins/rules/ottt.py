import neurobench_temporal as ntb


class OTTT(ntb.OnlineRule):
    """Online learning with a presynaptic trace on the input synapses."""

    name = "ottt"
    citation = "Xiao et al., NeurIPS 2022"
    traced_synapses = ("input",)

    trace_decay: float | None = ntb.option(
        None, "Decay of the traces; by default the neuron's", ge=0, le=1
    )


@ntb.hookimpl
def register_rules(register: ntb.Register) -> None:
    register(OTTT)
