"""Times a training step of one convolutional network in ntb, SpikingJelly and snnTorch.

Every side has the same weights, equations and surrogate, and runs in both memory formats.

    python benchmarks/convolutions.py [--channels 16] [--steps 16] [--rounds 3]
"""

import argparse
from collections.abc import Callable, Iterator

import snntorch
import torch
from spikingjelly.activation_based import functional, neuron, surrogate
from timing import favour_pytorch, median_milliseconds
from torch import Tensor, nn

import neurobench_temporal as ntb
from neurobench_temporal.layers.agreement import coarse, difference

BATCH, SIDE, CLASSES = 16, 32, 10
FORMATS = {"contiguous": torch.contiguous_format, "channels last": torch.channels_last}
THRESHOLD = 0.5 + 2**-20  # No potential equals it, where SpikingJelly alone would fire.


class SnnTorchLeaky(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.node = snntorch.Leaky(0.5, THRESHOLD, reset_mechanism="zero")

    def forward(self, x: Tensor) -> Tensor:
        potential, spikes = torch.zeros_like(x[0]), []
        for current in x.unbind():
            fired, potential = self.node(current, potential)
            spikes.append(fired)
        return torch.stack(spikes)


def spikingjelly_node(step_mode: str) -> nn.Module:
    return neuron.LIFNode(
        2.0, False, THRESHOLD, 0.0, surrogate.ATan(), detach_reset=True, step_mode=step_mode
    )


class SpikingJellySteps(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.node = spikingjelly_node("s")

    def forward(self, x: Tensor) -> Tensor:
        return torch.stack([self.node(current) for current in x.unbind()])


def ntb_layer(shape: tuple[int, ...], per_channel: bool) -> nn.Module:
    options = {"threshold": THRESHOLD, "detach_reset": True, "surrogate": "arctan"}
    return ntb.spiking_layer("lif", shape, per_channel=per_channel, return_state=False, **options)


SIDES: dict[str, Callable[[tuple[int, ...], bool], nn.Module]] = {
    "ntb": ntb_layer,
    "SpikingJelly, multi-step": lambda *_: spikingjelly_node("m"),
    "SpikingJelly, single steps": lambda *_: SpikingJellySteps(),
    "snnTorch": lambda *_: SnnTorchLeaky(),
}


def network(side: str, layout: str, channels: int) -> nn.Module:
    """Two blocks of convolution, LIF and pooling, and a linear readout."""
    torch.manual_seed(0)
    each, last = ntb.TimeDistributed, layout == "channels last"
    first, second = nn.Conv2d(2, channels, 3, padding=1), nn.Conv2d(channels, 2 * channels, 3, 1, 1)
    readout = nn.Linear(2 * channels * (SIDE // 4) ** 2, CLASSES)
    for parameter in (*first.parameters(), *second.parameters()):
        parameter.data = coarse(3 * parameter.data)  # Sums are then exact in any order.
    return nn.Sequential(
        each(first),
        SIDES[side]((channels, SIDE, SIDE), last),
        each(nn.AvgPool2d(2), second),
        SIDES[side]((2 * channels, SIDE // 2, SIDE // 2), last),
        each(nn.AvgPool2d(2), nn.Flatten(), readout),
    ).to(memory_format=FORMATS[layout])


def training(model: nn.Module, x: Tensor, targets: Tensor) -> Iterator[dict[str, Tensor]]:
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    while True:
        optimizer.zero_grad()
        functional.reset_net(model)
        logits = model(x).mean(0)
        nn.functional.cross_entropy(logits, targets).backward()
        optimizer.step()
        yield {"logits": logits, "grad.first": next(model.parameters()).grad}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("--channels", 16), ("--steps", 16), ("--rounds", 3)):
        parser.add_argument(name, type=int, default=default)
    given = parser.parse_args()
    favour_pytorch()
    torch.manual_seed(0)
    x = (torch.rand(given.steps, BATCH, 2, SIDE, SIDE) < 0.2).float()
    targets = torch.randint(CLASSES, (BATCH,))
    sides = {
        f"{side} | {layout}": training(network(side, layout, given.channels), x, targets)
        for side in SIDES
        for layout in FORMATS
    }
    expected = None
    for name, steps in sides.items():
        found = next(steps)
        if fault := difference(found, expected := expected or found, 1e-3):
            raise SystemExit(f"{name} computes another network: {fault}")
    times = median_milliseconds(sides, given.rounds)
    ours = min(time for name, time in times.items() if name.startswith("ntb"))
    print(
        f"{torch.get_num_threads()} threads\n\n| Neurons | Memory format | ms | Times ntb's best |"
    )
    print("|---|---|--:|--:|")
    for name, time in times.items():
        print(f"| {name} | {time:.0f} | {time / ours:.1f} |")


if __name__ == "__main__":
    main()
