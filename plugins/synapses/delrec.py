import math
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

import neurobench_temporal as ntb

_LONGEST = 10_000


class DelRec(ntb.SynapseModel):
    """Recurrent synapses with a learned delay for each source.

    A spike is spread over a triangle of lags around its delay, which narrows as training goes on.
    """

    name = "delrec"
    citation = "Queant et al., arXiv 2509.24852"

    sigma: float = ntb.option(10.0, "Spread S of the triangle in the first epoch", ge=0, le=1000)
    sigma_decay: float = ntb.option(0.95, "Factor on S in each hundredth of the run", gt=0, le=1)
    learn_spread: bool = ntb.option(True, "Each source learns a factor from 0 to 2 on S")
    delay_init: Literal["half-normal", "uniform"] = ntb.option(
        "half-normal", "Delays start as the size of a normal draw, or uniform in delay_range"
    )
    delay_scale: float = ntb.option(12.0, "Deviation of that normal draw, in steps", ge=0, le=1000)
    delay_range: tuple[float, float] = ntb.option((10.0, 30.0), "Range of that uniform draw")
    delay_lr: float = ntb.option(0.05, "Learning rate of the delays and spreads", gt=0)
    round_delays: bool = ntb.option(
        True, "Evaluate with whole delays, and start each further epoch from those"
    )
    clip_delays: bool = ntb.option(False, "Keep the delays from going below 0 after each update")
    per_synapse: bool = ntb.option(False, "A delay for each synapse; on the plain loop only")
    recurrent_dropout: float = ntb.option(
        0.0, "On the recurrent current, with one mask for all steps", ge=0, lt=1
    )

    def build(self) -> None:
        if not 0 <= self.delay_range[0] <= self.delay_range[1] <= _LONGEST:
            raise ntb.UserError(
                f"delrec.delay_range is {self.delay_range}; expected a low and a high end "
                f"from 0 to {_LONGEST:,}."
            )
        delay = torch.empty((self.targets, self.sources) if self.per_synapse else (self.sources,))
        if self.delay_init == "uniform":
            self.delay = nn.Parameter(delay.uniform_(*self.delay_range))
        else:
            self.delay = nn.Parameter(delay.normal_().abs() * self.delay_scale)
        self.spread_logit = nn.Parameter(torch.zeros(self.sources)) if self.learn_spread else None
        self.spread = nn.Buffer(torch.tensor(self.sigma))

    def taps(self) -> Tensor:
        delay = self._whole_delays() if self.round_delays and not self.training else self.delay
        factor = 1 if self.spread_logit is None else 2 * self.spread_logit.sigmoid()
        width = 1 + self.spread * factor
        reach = float((delay + width).detach().nan_to_num(0).max())
        if reach > 2 * _LONGEST:
            raise ntb.UserError(f"A delay has grown to {reach:.3g} steps. Lower delrec.delay_lr.")
        lags = torch.arange(max(0, math.floor(reach)) + 1).to(delay).view(-1, *[1] * delay.dim())
        return (width - (lags - delay).abs()).clamp(min=0) / width**2

    def _whole_delays(self) -> Tensor:
        return self.delay.round().clamp(min=0)

    def gain(self, batch: int) -> Tensor | None:
        if not (self.training and self.recurrent_dropout):
            return None
        ones = self.delay.new_ones(batch, self.sources)
        return ntb.once_per_sequence(self, lambda: functional.dropout(ones, self.recurrent_dropout))

    def init_weight(self, weight: Tensor) -> None:
        nn.init.orthogonal_(weight)

    @torch.no_grad()
    def start_epoch(self, epoch: int, epochs: int) -> None:
        self.spread.fill_(self.sigma * self.sigma_decay ** (100 * epoch / epochs))
        if epoch and self.round_delays:
            self.delay.copy_(self._whole_delays())

    def after_update(self) -> None:
        if self.clip_delays:
            self.delay.clamp_(min=0)

    def parameter_groups(self, lr: float) -> list[ntb.ParameterGroup]:
        return [ntb.ParameterGroup(list(self.parameters()), self.delay_lr)]


@ntb.hookimpl
def register_synapses(register: ntb.Register) -> None:
    register(DelRec)
