import neurobench_temporal as ntb


class NoTD(ntb.LearningRule):
    """No temporal dependence: every step starts from the initial state."""

    name = "notd"
    citation = "Ma et al., Spiking Neural Networks for Temporal Processing"
    keeps_state = False


@ntb.hookimpl
def register_rules(register: ntb.Register) -> None:
    register(NoTD)
