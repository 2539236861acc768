"""The first epoch of an architecture that computes its weights in closed form."""

from collections.abc import Iterator, Sequence

import torch

from ...data.batches import Batch, Data, Split
from ...network.network import Network
from ..config.keys import RunKeys
from ..config.solved import is_solved


@torch.no_grad()
def solve(network: Network, splits: Sequence[Split], keys: RunKeys) -> float:
    """Solve the network's weights on these splits. Return the loss of a few of their batches."""
    device = network.eval().decoder.weight.device

    def batches(shuffled: bool) -> Iterator[Batch]:
        order = torch.Generator().manual_seed(keys.seed) if shuffled else None
        for split in splits:
            yield from (batch.to(device) for batch in split.batches(keys.batch_size, order))

    network.body.solve(network, lambda shuffled: map(network.encoded, batches(shuffled)))
    first = zip(range(4), batches(True), strict=False)
    losses = [network.task.loss(*network.predict(batch)[:2]) for _, batch in first]
    return float(torch.stack(losses).mean())


def learns_from_valid(network: Network, data: Data, keys: RunKeys) -> bool:
    """Whether the weights are solved again with the validation split, once that has been scored.

    With later epochs to choose among, the split must stay unseen.
    """
    return is_solved(network.body, keys) and keys.epochs == 1 and data.lends_valid
