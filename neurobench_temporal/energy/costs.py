"""The energy of each kind of operation."""

from ..contracts.neuron import Operations
from ..plugin.component import option
from ..plugin.options import Options


class Costs(Options):
    """The picojoules that `estimate_energy` charges for an operation or a byte of memory traffic.

    ntb.estimate_energy(network, split, costs=ntb.Costs(e_ac_pj=0.1))
    """

    # 32-bit floats at 45 nm: Horowitz, ISSCC 2014, as in Ma et al., Appendix C.
    e_mac_pj: float = option(4.6, "Energy of a multiply-accumulate, in pJ", ge=0, le=1e9)
    e_ac_pj: float = option(0.9, "Energy of an accumulate, in pJ", ge=0, le=1e9)
    # As in SpikingJelly's estimate_simple_energy.
    e_byte_pj: float = option(24.96, "Energy of a byte of memory traffic, in pJ", ge=0, le=1e9)

    def nanojoules(self, operations: Operations, traffic_bytes: float = 0) -> float:
        """Return the energy of these operations and this memory traffic, in nJ."""
        arithmetic = operations.macs * self.e_mac_pj + operations.acs * self.e_ac_pj
        return (arithmetic + traffic_bytes * self.e_byte_pj) / 1000
