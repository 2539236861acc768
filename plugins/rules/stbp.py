import neurobench_temporal as ntb


class STBP(ntb.LearningRule):
    """Full back-propagation through layers and time, the reset included."""

    name = "stbp"
    citation = "Wu et al., Frontiers in Neuroscience 2018"


@ntb.hookimpl
def register_rules(register: ntb.Register) -> None:
    register(STBP)
