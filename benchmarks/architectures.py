"""Times a training step of each architecture beside its equations in plain PyTorch."""

import copy

import click
import torch
from timing import favour_pytorch, median_milliseconds, trainer_for
from transcriptions import transcribe

from neurobench_temporal import Batch
from neurobench_temporal.runs.timing import advance, training_steps
from neurobench_temporal.runs.training import Trainer

MODELS = {
    **{name: (name, {}) for name in ("dcls-delays", "tcn", "spiking-tcn", "lstm", "gsn")},
    **{name: (name, {}) for name in ("transformer", "spike-driven-transformer", "ssm")},
    "spike-driven-transformer-1": ("spike-driven-transformer", {"t_in": 1}),
}
CHECKED_SAMPLES, CHECKED_STEPS = 2, 40


def check_agreement(ours: Trainer, peer: Trainer) -> None:
    """Fail unless both sides give the same logits and gradients.

    On a short piece, since among millions of potentials rounding would flip a few spikes.
    """
    peer.network.load_state_dict(ours.network.state_dict())
    inputs, targets, _ = next(ours.data.train.batches(CHECKED_SAMPLES))
    per_step = ours.network.task.per_step
    batch = Batch(inputs[:CHECKED_STEPS], targets[:CHECKED_STEPS] if per_step else targets)
    outcomes = []
    for network in (ours.network.eval(), peer.network.eval()):
        network.backward(batch)
        gradient = torch.cat([p.grad.flatten() for p in network.parameters() if p.grad is not None])
        outcomes.append((network(batch.inputs)[0].detach(), gradient))
        network.zero_grad()
    for found, expected in zip(*outcomes, strict=True):
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-3 * float(expected.abs().max()))
    ours.network.train()
    peer.network.train()


@click.command(help=__doc__)
@click.argument("models", nargs=-1, type=click.Choice(list(MODELS)))
@click.option("--task", default="binary-adding", show_default=True)
@click.option("--set", "assignments", multiple=True, help="KEY=VALUE, such as steps=100.")
@click.option("--trained-steps", default=0, help="Updates before the measurement.")
@click.option("--rounds", default=4, help="Turns of two steps that each side takes.")
def main(
    models: tuple[str, ...], task: str, assignments: list[str], trained_steps: int, rounds: int
) -> None:
    favour_pytorch()
    settings = dict(assignment.split("=", 1) for assignment in assignments)
    click.echo("| model | steps | batch | ntb, ms | plain PyTorch, ms | ratio |")
    click.echo("|---|--:|--:|--:|--:|--:|")
    for model in models or MODELS:
        name, options = MODELS[model]
        ours = trainer_for(task, [name], **options, **settings)
        peer = Trainer(copy.deepcopy(ours.network), ours.rule, ours.data, ours.keys)
        transcribe(peer.network.body)
        sides = {"ntb": training_steps(ours), "plain": training_steps(peer)}
        advance(sides["ntb"], trained_steps)
        check_agreement(ours, peer)
        ms = median_milliseconds(sides, rounds, steps_per_round=2)
        click.echo(
            f"| `{model}` | {ours.data.steps:,} | {ours.keys.batch_size} | "
            f"{ms['ntb']:,.0f} | {ms['plain']:,.0f} | {ms['plain'] / ms['ntb']:.1f}× |"
        )


if __name__ == "__main__":
    main()
