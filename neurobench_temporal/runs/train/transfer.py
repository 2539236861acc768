"""Gives a new network the weights of `init_from`, with channels and classes matched by name."""

import copy
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...base.devices import forked_random
from ...base.errors import UserError
from ...data.batches import Data
from ...datasets.pool import listed
from ...network.network import Network
from ..config.assembly import build_network
from ..config.settings import Settings
from ..config.start import Start

_NEW = -1


class Match(NamedTuple):
    """The channels or the outputs of two runs, by name or else by number."""

    old: Sequence[str]
    new: Sequence[str]
    places: list[int]
    """Where each new one was in the source, or `_NEW`."""

    @classmethod
    def of(cls, old: Sequence[str], new: Sequence[str], *, are_related: bool = True) -> "Match":
        place = {name: n for n, name in enumerate(old) if are_related}
        return cls(old, new, [place.get(name, _NEW) for name in new])

    @property
    def is_unchanged(self) -> bool:
        return self.places == list(range(len(self.old)))

    @property
    def fresh(self) -> list[str]:
        return [name for name, place in zip(self.new, self.places, strict=True) if place == _NEW]


def _numbers(count: int) -> list[str]:
    return [str(n) for n in range(count)]


def _channels(start: Start, data: Data) -> Match:
    """Match by name. Without names, as many channels as before are taken to be the same."""
    old, new = start.data.get("channels"), data.schema and data.schema.channels
    if new and "channels" not in start.data:
        raise UserError(
            "The run of init_from is too old to record its channels, so they cannot be matched "
            "with these. Train it again."
        )
    if old and new and not data.frame:
        return Match.of(old, new)
    count = start.data.get("features", data.features)
    return Match.of(_numbers(count), _numbers(data.features), are_related=count == data.features)


def _outputs(start: Start, settings: Settings, data: Data) -> Match:
    """Match by name. Classes without names are the same only within one task."""

    def meaning(target: Mapping[str, Any] | None, classes: Sequence[str]) -> tuple[str, list[str]]:
        if not target:
            return "classify", list(classes)
        ahead = [f" +{step}" for step in range(1, target["horizon"] + 1)] or [""]
        return target["objective"], [name + step for step in ahead for name in target["names"]]

    old_objective, old = meaning(start.data.get("target"), start.data.get("class_names", ()))
    objective, new = meaning(vars(data.target) if data.target else None, data.class_names)
    count, is_related = start.data.get("classes", data.classes), old_objective == objective
    if not (old and new):
        is_related &= start.config["task"] == settings.task.component.name and count == data.classes
        old, new = _numbers(count), _numbers(data.classes)
    return Match.of(old, new, are_related=is_related)


def describe_start(settings: Settings, data: Data) -> dict[str, Any]:
    """Return the entry `init_from` of a result."""
    start = settings.start
    assert start
    return {
        "digest": start.digest,
        "new_channels": _channels(start, data).fresh,
        "new_outputs": _outputs(start, settings, data).fresh,
    }


def start_notice(settings: Settings, data: Data) -> str:
    """Say where the weights come from, and which do not."""
    found = describe_start(settings, data)
    fresh = [
        f"{what} {listed(names)}"
        for what in ("channels", "outputs")
        if (names := found[f"new_{what}"])
    ]
    rest = f", and with new ones for the {' and the '.join(fresh)}" if fresh else ""
    return f"starting with the weights of {settings.keys.init_from}{rest}"


@torch.no_grad()
def take_weights(network: Network, settings: Settings, data: Data) -> None:
    """Load the source's parameters and buffers. Raise `UserError` if its network is another."""
    start = settings.start
    assert start
    own, old = network.state_dict(), dict(start.weights)
    is_old = dict.fromkeys(own, torch.tensor(True))
    matches = {"features": _channels(start, data), "classes": _outputs(start, settings, data)}
    for size, match in matches.items():
        if match.is_unchanged:
            continue
        places, is_all_new = torch.tensor(match.places), len(match.fresh) == len(match.new)
        for name, axis in _axes(network, settings, data, size):
            if name in old and axis is not None and _is_one_each(match, old[name], own[name], axis):
                old[name] = old[name].index_select(axis, places.clamp(min=0))
                shape = [-1 if n == axis else 1 for n in range(own[name].dim())]
                is_old[name] = is_old[name] & (places != _NEW).view(shape)
            elif not is_all_new:
                raise UserError(
                    f"init_from was trained with {listed(match.old)}, and these data have "
                    f"{listed(match.new)}. {name} does not hold one slice for each, so its weights "
                    "cannot follow. Give the data the same ones, in the same order."
                )
            elif name in own:
                old[name] = own[name].cpu()
    _require_same_tensors(own, old)
    network.load_state_dict({n: old[n].where(is_old[n], own[n].cpu()) for n in own})


def _is_one_each(match: Match, old: Tensor, new: Tensor, axis: int) -> bool:
    sizes = len(match.old), len(match.new)
    return old.dim() == new.dim() and (old.shape[axis], new.shape[axis]) == sizes


def _axes(
    network: Network, settings: Settings, data: Data, size: str
) -> Iterator[tuple[str, int | None]]:
    """Yield the tensors' axes that grow with the data's `size`, by building a larger network.

    The axis is None for a tensor that only one of the two networks has.
    """
    # A width that equals a layer's would let some architectures leave out a projection.
    more = next(
        n for n in itertools.count(getattr(data, size) + 1) if n not in settings.keys.hidden
    )
    changes: dict[str, Any] = {size: more}
    changes["target"] = data.target and dataclasses.replace(data.target, names=())
    if size == "features" and data.frame:
        planes, *area = data.frame
        changes |= {"frame": (planes + 1, *area), size: data.features // planes * (planes + 1)}
    on_cpu = dataclasses.replace(settings, keys=settings.keys.model_copy(update={"device": "cpu"}))
    with forked_random():
        larger = build_network(
            on_cpu, copy.copy(network.task), dataclasses.replace(data, **changes)
        )
    own, other = network.state_dict(), larger.state_dict()
    yield from ((name, None) for name in sorted(own.keys() ^ other.keys()))
    for name in (name for name in own if name in other):
        sizes = zip(own[name].shape, other[name].shape, strict=False)
        yield from ((name, axis) for axis, (a, b) in enumerate(sizes) if a != b)


def _require_same_tensors(own: Mapping[str, Tensor], old: Mapping[str, Tensor]) -> None:
    for name in {**own, **old}:
        there, here = (str(list(t[name].shape)) if name in t else "absent" for t in (old, own))
        if there != here:
            raise UserError(
                f"The network of init_from is another: {name} is {there} there, and {here} here. "
                "Leave out the plugins and keys that change its shape, since they default to its."
            )
