import torch
from torch import Tensor, nn
from torch.nn import functional

import neurobench_temporal as ntb

from ..architectures.delays import EPSILON, NARROWEST, REACH, WIDTH_FLOOR


class Axonal(ntb.SynapseModel):
    """Input synapses with a learned delay for each source.

    A value is spread over a Gaussian of lags, which narrows over the first quarter of the run.
    A larger `position` is a shorter delay.
    """

    name = "axonal"
    citation = "Bouhadjar and Neftci, arXiv 2602.09746"
    acts_on = "input"

    max_delay: int = ntb.option(31, "Taps D, for delays from 0 to D − 1", gt=0, le=10_000)
    width: float | None = ntb.option(None, "Width S in the first epoch; by default D / 2", gt=0)
    position_lr: float = ntb.option(0.1, "The delays' own rate, on a cosine schedule", gt=0)
    round_delays: bool = ntb.option(True, "Evaluate with one tap for each source")

    def build(self) -> None:
        self.centre = (self.max_delay - 1) // 2
        self.ends = (self.centre - self.max_delay + 1, self.centre)
        self.position = nn.Parameter(torch.empty(self.sources).uniform_(*self.ends))
        self.widest = self.width or max(NARROWEST, self.max_delay // 2)
        self.spread = nn.Buffer(torch.tensor(float(self.widest)))

    def taps(self) -> Tensor:
        delay = self.centre - self.position
        lags = torch.arange(self.max_delay, dtype=delay.dtype, device=delay.device)[:, None]
        if self.round_delays and not self.training:
            return (lags == delay.round().clamp(0, self.max_delay - 1)).to(delay)
        distance = (lags - delay) / (self.spread + WIDTH_FLOOR)
        # Far tails become zeros without passing through denormals, which are slow.
        bell = functional.threshold(-0.5 * distance**2, -0.5 * REACH**2, -torch.inf).exp()
        return bell / (bell.sum(0) + EPSILON)

    def init_weight(self, weight: Tensor) -> None:
        nn.init.kaiming_uniform_(weight, nonlinearity="relu")

    def start_epoch(self, epoch: int, epochs: int) -> None:
        done = min(1, epoch / (epochs // 4)) if epochs >= 4 else 1
        self.spread.fill_(self.widest * (NARROWEST / self.widest) ** done)

    def after_update(self) -> None:
        self.position.clamp_(*self.ends)

    def parameter_groups(self, lr: float) -> list[ntb.ParameterGroup]:
        return [ntb.ParameterGroup([self.position], self.position_lr, "cosine")]


@ntb.hookimpl
def register_synapses(register: ntb.Register) -> None:
    register(Axonal)
