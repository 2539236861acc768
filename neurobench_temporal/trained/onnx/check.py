"""Runs an exported graph in ONNX Runtime against the model.

Rounding may flip a spike, after which two runs of that sample have nothing in common. So each step
is compared from one and the same state, where a flip spoils one step of one sample. A fault spoils
many samples, or many steps.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...compiler.ir import Unsupported
from ...plugin.registry import logger
from ..model import TrainedModel
from .file_step import FileStep

Step = Callable[..., Sequence[Tensor]]
_SAMPLES, _BODY_STEPS, _FEWEST_HOPS, _SHAKEN_STEPS = 32, 48, 3, 8
_TOLERANCE = 1e-3
"""Of a value, relative to the largest that its sample has in that tensor."""
_FLIPPED, _MOST = 0.02, 0.5
"""The share of samples that may differ at an average step of a small network, and at any step."""
_FLIP_CHANCE = 2e-6
"""A generous estimate of how often rounding flips one neuron at one step."""


def check(content: bytes, step: FileStep, model: TrainedModel, forget: int | None) -> None:
    """Raise `Unsupported` unless the file with this content computes what the model does."""
    run, hop, ticks = _in_runtime(content, step), step.step.hop, model.network.body_steps(1)
    flips = _FLIP_CHANCE * ticks * sum(layer.spec.size for layer in model.layers.values())
    hops = _FEWEST_HOPS if step.gathers else max(_FEWEST_HOPS, _BODY_STEPS // ticks)
    x = _probe(step, model, min(hops * hop, step.step.longest or hops * hop))
    state, cases, predictions = list(step.initial_state(_SAMPLES).values()), [], []
    for n, row in enumerate(x.unflatten(0, (-1, hop)).transpose(1, 2) if step.whole_hops else x):
        if not step.gathers or n % hop in (0, 1, hop - 1):  # The rest of a hop is like its second.
            cases.append((row, *state))
        prediction, *state = run(row, *state)
        predictions.append(prediction)
    # Shaken states bring to their threshold even neurons that the inputs leave far from it.
    latest = (cases * _SHAKEN_STEPS)[-_SHAKEN_STEPS:]
    cases += [(row, *map(_shaken, state)) for row, *state in latest]
    expected = [step(*case) for case in cases]
    _require_same_steps([run(*c) for c in cases], expected, step.output_names, _FLIPPED + flips)
    alone = [run(*(tensor[n : n + 1] for tensor in cases[-1])) for n in range(_SAMPLES)]
    together = [torch.cat(rows) for rows in zip(*alone, strict=True)]
    _require_same_steps([together], expected[-1:], step.output_names, _MOST)
    _warn_of_silence(expected, step, model)

    # For as long as nothing is forgotten, and few samples have had a flip.
    steps = min(len(x), forget or len(x), hop * max(2, int(_MOST / 2 / (flips or 1e-9))))
    calls = max(1, steps // step.steps_a_call)
    whole = model(x[: calls * step.steps_a_call])
    whole = whole[-1] if model.network.task.per_step else whole
    if (share := _differs(predictions[calls - 1], whole).float().mean()) > _MOST:
        raise Unsupported(
            f"step by step it predicts otherwise than on a whole sequence, for {share:.0%} of "
            "random inputs. One of its methods may declare `streams` wrongly"
        )


def _in_runtime(content: bytes, step: FileStep) -> Step:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1

    def attempt(function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Exception as error:  # Its errors share no base class.
            reason = " ".join(str(error).split())
            raise Unsupported(f"ONNX Runtime cannot run its graph: {reason}") from None

    session = attempt(onnxruntime.InferenceSession, content, options, ["CPUExecutionProvider"])

    def run(*tensors: Tensor) -> list[Tensor]:
        feed = {k: v.contiguous().numpy() for k, v in zip(step.input_names, tensors, strict=True)}
        return list(map(torch.from_numpy, attempt(session.run, None, feed)))

    return run


def _probe(step: FileStep, model: TrainedModel, steps: int) -> Tensor:
    """Raw inputs [T, B, ...]: noise around a level, from a tenth to 100 times the usual size."""
    if not step.example.is_floating_point():
        return torch.randint(getattr(model.network.encoder, "num_embeddings", 2), (steps, _SAMPLES))
    x = torch.randn(steps, _SAMPLES, model.features) + torch.randn(_SAMPLES, model.features)
    return model.input_units.unscaled(x * _sizes(2)).to(step.example.dtype)


def _sizes(axes: int) -> Tensor:
    return torch.logspace(-1, 2, _SAMPLES).view(-1, *[1] * (axes - 1))


def _shaken(value: Tensor) -> Tensor:
    if not value.is_floating_point():
        return value
    if ((value == 0) | (value == 1)).all() and value.any():
        return torch.rand_like(value).round()
    return value + torch.randn_like(value) * _sizes(value.dim()) * torch.rand_like(value).round()


def _differs(found: Tensor, expected: Tensor) -> Tensor:
    """Whether each sample [B] differs. A shaken state may leave an equation's domain."""
    if found.shape != expected.shape or found.dtype != expected.dtype:
        return torch.ones(len(expected), dtype=torch.bool)
    found, wanted = (x.reshape(len(x), -1).double() for x in (found, expected))
    if not expected.is_floating_point():
        return (found != wanted).any(1)
    # Values far from 0, as predictions in a file's units can be, are judged by their spread.
    size = wanted.abs().amax(1, keepdim=True)
    spread = (wanted - wanted.nanmedian(0).values).abs().amax(1, keepdim=True)
    allowed = _TOLERANCE * spread.minimum(size) + 1e-5 * (1 + size)
    return ~((found - wanted).abs() <= allowed).all(1) & wanted.isfinite().all(1)


def _require_same_steps(
    found: Sequence[Sequence[Tensor]],
    expected: Sequence[Sequence[Tensor]],
    names: Sequence[str],
    allowed: float,
) -> None:
    steps = zip(found, expected, strict=True)
    wrong = torch.stack([torch.stack(list(map(_differs, *pair))) for pair in steps])
    spoilt = wrong.any(1).float()  # [steps, samples]
    if spoilt.mean() > allowed or spoilt.mean(1).max() > _MOST:
        name = names[int(wrong.sum((0, 2)).argmax())]
        raise Unsupported(
            f"in ONNX Runtime, `{name}` differs from the model's. On random inputs, "
            f"{spoilt.mean():.0%} of the steps differ"
        )


def _warn_of_silence(
    outputs: Sequence[Sequence[Tensor]], step: FileStep, model: TrainedModel
) -> None:
    for number, name in enumerate(step.output_names):
        if name.endswith(".s") and model.layers and not any(o[number].any() for o in outputs):
            logger.warning(
                "Warning: `%s` was 0 on all trial inputs, so its spikes are unchecked.", name
            )
