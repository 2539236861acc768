"""What an operation costs."""

from ..contracts.neuron import Operations
from ..plugin.component import option
from ..plugin.options import Options


class Costs(Options):
    # 32-bit floats at 45 nm: Horowitz, ISSCC 2014, as in Ma et al., Appendix C.
    e_mac_pj: float = option(4.6, "Energy of a multiply-accumulate, in pJ", ge=0, le=1e9)
    e_ac_pj: float = option(0.9, "Energy of an accumulate, in pJ", ge=0, le=1e9)
    # As in SpikingJelly's estimate_simple_energy.
    e_byte_pj: float = option(24.96, "Energy of a byte of memory traffic, in pJ", ge=0, le=1e9)

    def nanojoules(self, operations: Operations, traffic_bytes: float = 0) -> float:
        arithmetic = operations.macs * self.e_mac_pj + operations.acs * self.e_ac_pj
        return (arithmetic + traffic_bytes * self.e_byte_pj) / 1000
