"""Energy of inference, from the operations that a network performs on a split."""

from .costs import Costs
from .estimate import estimate_energy

__all__ = ["Costs", "estimate_energy"]
