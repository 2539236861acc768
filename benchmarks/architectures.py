"""Times a training step of each architecture beside its equations in plain PyTorch."""

import copy
from typing import Any

import click
import torch
from timing import favour_pytorch, median_milliseconds, trainer_for
from transcriptions import transcribe

from neurobench_temporal import Batch, Dropout, LearningRule, Synapses
from neurobench_temporal.runs.studies.timing import advance, training_steps
from neurobench_temporal.runs.train.training import Trainer

MODELS = {
    **{name: (name, {}) for name in ("dcls-delays", "tcn", "spiking-tcn", "lstm", "gsn")},
    **{name: (name, {}) for name in ("transformer", "spike-driven-transformer", "ssm")},
    "spike-driven-transformer-1": ("spike-driven-transformer", {"t_in": 1}),
}
CHECKED_SAMPLES, CHECKED_STEPS = 2, 40


class _WholeLogits(LearningRule):
    def train_step(self, network: Any, batch: Batch, state: Any, update: Any) -> Any:
        logits, targets, state = network.predict(batch, state)
        (loss := network.task.loss(logits, targets)).backward()
        update()
        return loss, state


def plain_twin(ours: Trainer) -> Trainer:
    network = copy.deepcopy(ours.network)
    transcribe(network.body)
    for module in network.modules():
        if isinstance(module, Synapses):
            module.backend = "torch"
        if isinstance(module, Dropout):
            module.__class__ = torch.nn.Dropout
    return Trainer(network, _WholeLogits(), ours.data, ours.keys)


def check_agreement(ours: Trainer, peer: Trainer) -> None:
    """Fail unless both trainers give the same logits and gradients.

    Only a short input is compared, since rounding would flip a few of millions of spikes.
    """
    peer.network.load_state_dict(ours.network.state_dict())
    inputs, targets, _ = next(ours.data.train.batches(CHECKED_SAMPLES))
    per_step = ours.network.task.per_step
    batch = Batch(inputs[:CHECKED_STEPS], targets[:CHECKED_STEPS] if per_step else targets)
    outcomes = []
    for side in (ours, peer):
        side.rule.train_step(network := side.network.eval(), batch, None, lambda: None)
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
@click.option("--rounds", default=4, help="How often the sides alternate.")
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
        peer = plain_twin(ours)
        sides = {"ntb": training_steps(ours), "plain": training_steps(peer)}
        advance(sides["ntb"], trained_steps)
        check_agreement(ours, peer)
        ms = median_milliseconds(sides, rounds)
        click.echo(
            f"| `{model}` | {ours.data.steps:,} | {ours.keys.batch_size} | "
            f"{ms['ntb']:,.0f} | {ms['plain']:,.0f} | {ms['plain'] / ms['ntb']:.1f}× |"
        )


if __name__ == "__main__":
    main()
