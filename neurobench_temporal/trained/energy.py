"""The energy estimate, for a loaded model as for a bare network."""

from typing import Any

from .. import energy
from ..data.batches import Split
from ..network.network import Network
from .model import TrainedModel
from .units import Converted, Unscaled


def estimate_energy(
    network: TrainedModel | Network,
    split: Split,
    batch_size: int = 128,
    costs: energy.Costs | None = None,
) -> dict[str, Any]:
    """Estimate the energy of inference from the operations that `network` performs on `split`.

    Returns a dict like `energy` in a run's `result.json`. Its main keys are `nj_per_step`,
    `nj_per_sample`, `layers` (a row for each module) and `uncounted` (work that the figures
    miss). The result does not depend on `batch_size`. The network is left in evaluation mode.
    A loaded model takes `split` in its own units, and has its run's `costs` by default.

        model = ntb.load_model(folder)
        ntb.estimate_energy(model, model.load_data().test)["nj_per_sample"]
    """
    if not isinstance(network, TrainedModel):
        scaled = split.split if isinstance(split, Unscaled) else split
        return energy.estimate_energy(network, scaled, batch_size, costs)
    is_own = isinstance(split, Unscaled) and split.units == network.input_units
    scaled = split if is_own else Converted(split, network.for_network)
    return estimate_energy(network.network, scaled, batch_size, costs or network.settings.keys)
