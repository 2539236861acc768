import itertools
from typing import Any

import torch
from torch import Tensor, nn

import neurobench_temporal as ntb

from .delays import NARROWEST, Delays


class DelayNetwork(ntb.Architecture):
    """Spiking layers whose synapses each learn a delay, as does the leaky readout.

    Where every step has a target, no steps are added, so that no output sees a later input.
    """

    name = "dcls-delays"
    citation = "Hammouamri, Khalfaoui-Hassani and Masquelier, ICLR 2024"
    uses = ("neuron", "surrogate")
    takes_recurrent = False
    feeds_currents = True
    has_readout = True

    max_delay: int = ntb.option(25, "Taps D of a synapse, for delays from 0 to D − 1", gt=0)
    output_decay: float = ntb.option(0.3, "Share of the logits that a step keeps", ge=0, le=1)
    dropout_logits: float = ntb.option(0.0, "With one mask for all steps", ge=0, lt=1)
    position_lr: float | None = ntb.option(
        None, "The delays' own rate, on a cosine schedule; they then stay within the taps", gt=0
    )
    anneal_widths: bool = ntb.option(
        False, "Start with delays of all lengths, wide, and narrow them over a quarter of the run"
    )
    round_delays: bool = ntb.option(False, "Evaluate with one tap for each synapse")

    def build(self, blueprint: ntb.Blueprint) -> None:
        widths = (blueprint.in_features, *blueprint.hidden, blueprint.classes)
        *hidden, readout = self.all_delays = [
            Delays(m, n, self.max_delay, per_step=blueprint.per_step)
            for m, n in itertools.pairwise(widths)
        ]
        for delays in self.all_delays:
            delays.rounds = self.round_delays
            if self.anneal_widths:
                nn.init.uniform_(delays.P, -(self.max_delay // 2), self.max_delay // 2)
                delays.S.requires_grad_(False)
        added = 0 if blueprint.per_step else len(hidden) * readout.centre
        self.delays = nn.ModuleList(hidden)
        self.norms = nn.ModuleList(map(ntb.SequenceBatchNorm, blueprint.hidden))
        self.layers = nn.ModuleList(
            blueprint.spiking_layer(n, max_steps=blueprint.steps + added) for n in blueprint.hidden
        )
        self.dropouts = nn.ModuleList(ntb.LockedDropout(blueprint.dropout) for _ in hidden)
        self.readout = readout
        self.logit_dropout = ntb.LockedDropout(self.dropout_logits)
        self.reads_last = blueprint.readout == "last"
        self.out_features = blueprint.classes

    def forward(self, x: Tensor, state: Any, lengths: Tensor | None) -> tuple[Tensor, None]:
        logits = self.logit_dropout(self.all_logits(x, lengths))
        added = len(logits) - len(x)
        if self.reads_last or not added:
            return logits[added:], None
        # The first step stands for those before it too, so that a sum takes in all of them.
        return torch.cat([logits[: added + 1].sum(0, keepdim=True), logits[added + 1 :]]), None

    def all_logits(self, x: Tensor, lengths: Tensor | None) -> Tensor:
        """With the steps that each layer of delays adds."""
        for delays in self.all_delays if self.position_lr else ():
            delays.clip_positions()
        mask = ntb.padding_mask(lengths, len(x))
        for depth, layer in enumerate(self.layers):
            current = self.delays[depth](_zero_padding(x, mask))
            lengths = None if lengths is None else lengths + len(current) - len(x)
            mask = ntb.padding_mask(lengths, len(current))
            spikes, _ = layer(self.norms[depth](current, mask), None, lengths)
            x = self.dropouts[depth](spikes)
        rows = self.readout(_zero_padding(x, mask)).unbind()
        leaky = itertools.accumulate(rows, lambda o, row: row.add(o, alpha=self.output_decay))
        return torch.stack(list(leaky))

    def start_epoch(self, epoch: int, epochs: int) -> None:
        if self.anneal_widths:
            widest, last = max(NARROWEST, self.max_delay // 2), epochs // 4
            done = min(1, epoch / last) if last else 1
            for delays in self.all_delays:
                delays.S.data.fill_(widest * (NARROWEST / widest) ** done)

    def kept_floats(self, steps: int) -> int:
        return 2 * steps * sum(len(delays.W) for delays in self.all_delays)

    def parameter_groups(self, lr: float) -> list[ntb.ParameterGroup]:
        if self.position_lr is None:
            return []
        return [ntb.ParameterGroup([d.P for d in self.all_delays], self.position_lr, "cosine")]


def _zero_padding(x: Tensor, mask: Tensor | None) -> Tensor:
    return x if mask is None else x.masked_fill(~mask[..., None], 0)


@ntb.hookimpl
def register_architectures(register: ntb.Register) -> None:
    register(DelayNetwork)
