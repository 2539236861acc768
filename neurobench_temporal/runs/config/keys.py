"""The settings that belong to a run, not to one of its components."""

from typing import Annotated, Literal

import pydantic

from ...base.devices import AUTO_DEVICE
from ...base.memory import FLOAT_BITS
from ...base.precision import Precision
from ...contracts.architecture import Readout, Schedule
from ...energy import Costs
from ...layers.backend_choice import AUTO
from ...plugin.component import option
from ...plugin.options import Options

COMMON_RECIPE = "common"
DEFAULT_RECIPE = "paper"
OWN_METRIC = "auto"
NO_ENCODER = "none"


class TrainingKeys(Options):
    """The keys that tasks and recipes may set."""

    epochs: int = option(50, "Passes over the training split", gt=0)
    patience: int = option(0, "Stop this many epochs after the best one so far; 0 is never", ge=0)
    batch_size: int = option(128, "Samples per update", gt=0)
    optimizer: Literal["adamw", "adam", "sgd"] = option("adamw", "The optimiser")
    momentum: float = option(0.0, "Of sgd", ge=0, lt=1)
    lr: float = option(1e-3, "Learning rate of the first epoch", gt=0, le=1e6)
    schedule: Schedule = option(
        "constant", "Of the learning rate; step is × 0.8 every 10 epochs; one-cycle peaks at lr"
    )
    plateau_factor: float = option(0.7, "What the plateau schedule multiplies lr by", gt=0, lt=1)
    plateau_epochs: int = option(10, "Epochs without a better score that it lets pass", ge=0)
    weight_decay: float = option(0.0, "Decoupled under adamw, L2 under adam and sgd", ge=0)
    grad_clip: float = option(0.0, "Largest global norm of the gradient; 0 is no limit", ge=0)
    hidden: tuple[Annotated[int, pydantic.Field(gt=0)], ...] = option(
        (128, 128), "Widths of the hidden layers", min_length=1
    )
    readout: Readout = option("mean", "The logits that make a sequence's prediction")
    readout_decay: float = option(
        0.0, "Decay of a leaky integrator on the logits; 0 is none", ge=0, lt=1
    )
    readout_filter: Literal["fixed", "learned-tau", "learned-decay", "double"] = option(
        "fixed", "What the logits pass before the readout; fixed and double have readout_decay"
    )
    readout_tau: float = option(20.0, "Mean first time constant of learned-tau, in steps", gt=0)
    readout_tau_spread: float = option(1.0, "The deviation of those time constants", ge=0)
    readout_syn_decay: float = option(0.8, "Decay of the current of double", ge=0, lt=1)
    readout_random_state: bool = option(
        False, "Start learned-decay from U(0, 1) at each call, in evaluation too, as published"
    )
    readout_skip: int = option(0, "The first steps, which the readout leaves out", ge=0)
    readout_init: Literal["uniform", "xavier"] = option("uniform", "The decoder's first weights")
    readout_bias: Literal["random", "zero", "none"] = option("random", "The decoder's first bias")
    rate_penalty: float = option(0.0, "Weight in the loss of the hidden layers' mean output", ge=0)
    dropout: float = option(0.0, "Between hidden layers, with one mask for all steps", ge=0, lt=1)
    recurrent_last: bool = option(
        False, "In a recurrent network, make the last layer recurrent too"
    )
    select_by: str = option(
        OWN_METRIC, "The metric that chooses the epoch and is reported, such as macro_f1 or mae"
    )
    keep_epoch: Literal["best-score", "lowest-loss", "last"] = option(
        "best-score",
        "The epoch whose weights are kept and scored: the best on validation, or the last",
    )
    class_weights: Literal["none", "balanced"] = option(
        "none", "balanced weighs each class in the loss by the inverse of its share in training"
    )
    encoder: str = option(
        NO_ENCODER, "Turns values into the network's input; sound gets log-mel unless this is set"
    )
    time_shift: int = option(0, "Move each training sample by up to this many steps", ge=0)
    input_noise: float = option(0.0, "Deviation of the noise added to training inputs", ge=0)
    channel_dropout: float = option(
        0.0, "Share of a training sample's channels set to 0", ge=0, lt=1
    )
    weight_bits: int = option(FLOAT_BITS, "Bits of a synaptic weight, from 2 to 8; 32 is a float")
    sparsity: float = option(
        0.0, "Share of the synapses that are pruned, over the first half of the epochs", ge=0, lt=1
    )

    @pydantic.field_validator("weight_bits")
    @classmethod
    def _check_bits(cls, bits: int) -> int:
        if bits != FLOAT_BITS and not 2 <= bits <= 8:
            raise ValueError(f"expected 2 to 8, or {FLOAT_BITS} for floats")
        return bits


NEEDS = {
    "momentum": ("optimizer", ["sgd"]),
    "plateau_factor": ("schedule", ["plateau"]),
    "plateau_epochs": ("schedule", ["plateau"]),
    "readout_decay": ("readout_filter", ["fixed", "double"]),
    "readout_tau": ("readout_filter", ["learned-tau"]),
    "readout_tau_spread": ("readout_filter", ["learned-tau"]),
    "readout_syn_decay": ("readout_filter", ["double"]),
    "readout_random_state": ("readout_filter", ["learned-decay"]),
}
"""The keys that only mean something while another key has one of these values."""


class RunKeys(Costs, TrainingKeys):
    recurrent: bool = option(False, "Whether hidden layers feed their spikes back")
    seed: int = option(0, "Seed of the weights and of the order of samples", ge=0, lt=2**63)
    init_from: str = option("", "A run's folder, whose network and weights this run starts from")
    folds: int = option(
        1, "Cross-validate with this many folds, and report their mean", ge=1, le=1000
    )
    fold: int = option(0, "The one fold to train, from 1; 0 is all", ge=0)
    shuffle_steps: bool = option(
        False, "Put each sample's steps in a random order, in every split, as a control"
    )
    backend: str = option(AUTO, "What runs the spiking layers")
    device: str = option(AUTO_DEVICE, "A PyTorch device; auto is an NVIDIA GPU if there is one")
    precision: Precision = option("float32", "Of dense products outside the neurons' kernels")
    cuda_graph: bool = option(
        True, "Replay a small training step: a CUDA graph, or a tape on the CPU"
    )
    recipe: str = option(DEFAULT_RECIPE, f"The study whose settings apply, or {COMMON_RECIPE}")
