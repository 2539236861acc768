import neurobench_temporal as ntb


class SLTT(ntb.OnlineRule):
    """Online learning from each step's spatial gradient alone."""

    name = "sltt"
    citation = "Meng et al., ICCV 2023"


@ntb.hookimpl
def register_rules(register: ntb.Register) -> None:
    register(SLTT)
