from spikingjelly.activation_based import neuron

import neurobench_temporal as ntb


class Izhikevich(ntb.WrappedNeuron):
    name = "izhikevich"

    def make_node(self):
        return neuron.IzhikevichNode(v_threshold=0.25, v_c=0.5, a=0.25, b=0.125)
