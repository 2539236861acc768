import snntorch

import neurobench_temporal as ntb


class Synaptic(ntb.WrappedNeuron):
    name = "synaptic"

    def make_node(self):
        return snntorch.Synaptic(alpha=0.5, beta=0.875, learn_beta=True)
