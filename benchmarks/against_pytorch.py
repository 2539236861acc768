"""Times a training step of `ntb run` on binary adding beside a PyTorch loop, plain and compiled."""

import copy
import itertools

import click
import torch
from pytorch_peer import Peer
from timing import advance, endless_steps, favour_pytorch, median_milliseconds, trainer_for

from neurobench_temporal.runs.training import Trainer


def check_agreement(ours: Trainer, peer: Peer) -> None:
    """Fail unless both sides give the same spikes and gradients on a training batch."""
    weights = copy.deepcopy(ours.network.state_dict())
    # Sums of such weights are exact in any order, so rounding cannot flip a spike.
    coarse = {name: (value * 1024).round() / 1024 for name, value in weights.items()}
    networks = (ours.network, peer.trainer.network)
    for network in networks:
        network.load_state_dict(coarse)
    batch = next(ours.data.train.batches(ours.keys.batch_size))
    spikes, _ = ours.network.body(batch.inputs, None, None)
    if not spikes.any() or not torch.equal(spikes, torch.stack(peer.spikes(batch.inputs))):
        raise click.ClickException("The spikes differ, or there are none.")
    ours.network.backward(batch)
    peer.loss(batch).backward()
    for found, expected in zip(*(network.parameters() for network in networks), strict=True):
        assert expected.grad is not None
        tolerance = 1e-3 * float(expected.grad.abs().max())
        torch.testing.assert_close(found.grad, expected.grad, rtol=0, atol=tolerance)
    for network in networks:
        network.load_state_dict(weights)
        network.zero_grad()


@click.command(help=__doc__)
@click.option("--trained-steps", default=1000, help="Updates before the second measurement.")
@click.option("--rounds", default=8, help="Turns of five steps that each side takes.")
def main(trained_steps: int, rounds: int) -> None:
    favour_pytorch()
    click.echo("| neuron | network | updates | ntb, ms | compiled step, ms | plain, ms | ratio |")
    click.echo("|---|---|--:|--:|--:|--:|--:|")
    for neuron, recurrent in itertools.product(("lif", "tclif"), (False, True)):
        torch.compiler.reset()
        ours, compiled, plain = (
            trainer_for("binary-adding", [neuron], recurrent=recurrent, backend="numba")
            for _ in range(3)
        )
        peers = {"compiled": Peer(compiled, compiled=True), "plain": Peer(plain, compiled=False)}
        sides = {"ntb": endless_steps(ours)}
        for updates in (0, trained_steps):
            advance(sides["ntb"], updates)
            for peer in peers.values():
                check_agreement(ours, peer)
            others = {name: peer.endless_steps() for name, peer in peers.items()}
            ms = median_milliseconds({**sides, **others}, rounds, steps_per_round=5)
            ratio = min(ms["compiled"], ms["plain"]) / ms["ntb"]
            click.echo(
                f"| `{neuron}` | {'recurrent' if recurrent else 'feed-forward'} | {updates:,} | "
                f"{ms['ntb']:.1f} | {ms['compiled']:.1f} | {ms['plain']:.1f} | {ratio:.1f}× |"
            )


if __name__ == "__main__":
    main()
