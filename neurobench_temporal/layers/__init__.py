"""The spiking layer, its synapses, and the choice of the backend that runs it."""
