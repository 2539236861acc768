import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import neurobench_temporal as ntb

SERIES = {
    17: (197, 0.7206597),
    18: (138, 0.7744313),
    19: (315, 0.7783468),
    20: (131, 0.9225991),
    21: (191, 0.9479431),
    22: (119, 0.5455960),
    23: (106, 0.8622247),
    24: (97, 0.3259660),
    25: (98, 0.8297825),
    26: (104, 1.0033490),
    27: (112, 0.6491406),
    28: (119, 1.0957495),
    29: (131, 0.9256179),
    30: (139, 0.2713639),
}
"""NeuroBench's series by their delay τ: the Lyapunov time, and the value until time 0."""
SAMPLES_PER_LYAPUNOV_TIME = 75
REPEATS = 30
MOST_STEPS = 750
_STEP = 0.05


def start_of(repeat: int) -> int:
    """Return the first sample of a repeat, counted from 0. They lie half a Lyapunov time apart."""
    return repeat * SAMPLES_PER_LYAPUNOV_TIME // 2


VALID_START = start_of(REPEATS - 1) + 2 * MOST_STEPS + 1
"""The first sample after those of every repeat."""


def _slope(x: float, delayed: float) -> float:
    # Products round alike on every machine, and `**` does not. Chaos would magnify the difference.
    square = delayed * delayed
    fourth = square * square
    return 0.2 * delayed / (1 + fourth * fourth * square) - 0.1 * x


@functools.cache
def series(delay: int) -> NDArray[np.float64]:
    """Solve the Mackey-Glass equation by Runge-Kutta, with cubic Hermite curves between steps."""
    lyapunov_time, x = SERIES[delay]
    samples = np.arange(VALID_START + 2 * MOST_STEPS + 1)
    places = (delay + samples * lyapunov_time / SAMPLES_PER_LYAPUNOV_TIME) / _STEP
    lag, h = round(delay / _STEP), _STEP
    values, slopes = [x], list[float]()
    early = middle = late = x
    for n in range(-lag, int(places[-1]) + 2 - lag):  # n is the step of one delay ago.
        if n >= 0:
            early, late = values[n], values[n + 1]
            middle = (early + late) / 2 + h * (slopes[n] - slopes[n + 1]) / 8
        k1 = _slope(x, early)
        k2 = _slope(x + h / 2 * k1, middle)
        k3 = _slope(x + h / 2 * k2, middle)
        k4 = _slope(x + h * k3, late)
        x += h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        values.append(x)
        slopes.append(k1)
    from scipy.interpolate import CubicHermiteSpline  # Slow to import.

    return CubicHermiteSpline(np.arange(len(slopes)), values[:-1], h * np.array(slopes))(places)


class MackeyGlass(ntb.SplittingTask):
    """Continue a chaotic series from the network's own predictions, scored by sMAPE.

    `folds=30` runs NeuroBench's 30 repeats, and without folds the first is run. Validation
    continues a stretch of the series that lies after all of them.
    """

    name = "mackey-glass"
    citation = "NeuroBench: Yik et al., Nature Communications 2025"
    metric = "smape"
    higher_is_better = False
    per_step = True
    training: ClassVar[Mapping[str, Any]] = {
        "epochs": 5,
        "batch_size": 1,
        "lr": 5e-3,
        "schedule": "cosine",
        "grad_clip": 1.0,
        "hidden": (64,),
    }

    delay: int = ntb.option(17, "The equation's delay τ", ge=min(SERIES), le=max(SERIES))
    steps: int = ntb.option(MOST_STEPS, "Steps learned, and then predicted", ge=2, le=MOST_STEPS)
    train_size: int = ntb.option(
        200, "Times that an epoch shows the one training sequence", gt=0, le=10_000
    )

    def given_steps(self) -> int:
        return self.steps + 1

    def load(self, data_dir: Path) -> ntb.Data:
        repeat, repeats = self.fold or (1, 1)
        if repeats > REPEATS:
            raise ntb.UserError(f"folds = {repeats}, and {self.name} has {REPEATS}. Lower folds.")
        own, later = (
            series(self.delay)[start : start + 2 * self.steps + 1]
            for start in (start_of(repeat - 1), VALID_START)
        )
        known = own[: self.steps + 1]
        # Rounded, so that the order of a sum cannot change the data.
        shift, scale = round(float(known.mean()), 6), round(float(known.std()), 6)

        def split(values: NDArray[np.float64], unscored: int, copies: int = 1) -> ntb.TensorSplit:
            scaled = torch.from_numpy((values - shift) / scale).float()[:, None]
            inputs, targets = scaled[:-1].repeat(copies, 1, 1), scaled[1:].repeat(copies, 1, 1)
            targets[:, :unscored] = torch.nan
            return ntb.TensorSplit(inputs, targets)

        scaling = (shift,), (scale,)
        return ntb.Data(
            train=split(known, 0, self.train_size),
            valid=split(later, self.steps),
            test=split(own, self.steps),
            features=1,
            classes=1,
            steps=2 * self.steps,
            scaling=scaling,
            target=ntb.Target("regress", ("x",), per_step=True, scaling=scaling),
        )

    def score(self, logits: Tensor, targets: Tensor) -> Tensor:
        scaling = self.target_objective.target.scaling
        assert scaling is not None
        (shift,), (scale,) = scaling
        said, truth = (values.flatten() * scale + shift for values in (logits, targets))
        return ((said - truth).abs() / (said.abs() + truth.abs())).nan_to_num(1)

    def metric_from(self, mean_score: float) -> float:
        return 200 * mean_score


@ntb.hookimpl
def register_tasks(register: ntb.Register) -> None:
    register(MackeyGlass)
