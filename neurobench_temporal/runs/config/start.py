"""The earlier run that `init_from` names: its weights, its network and what it was trained on."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from ...base.checkpoints import load_checkpoint
from ...base.errors import UserError
from ...base.sources import digest
from ...datasets.fingerprints import Seen
from ...datasets.prior import Prior
from ...plugin.registry import existing_path, installed
from .keys import NO_ENCODER, RunKeys

_NETWORK_KEYS = (
    *("hidden", "recurrent", "recurrent_last", "encoder", "readout", "readout_decay"),
    *("readout_filter", "readout_syn_decay", "readout_random_state", "readout_skip"),
    "readout_bias",
)


@dataclass(frozen=True, eq=False)
class Start:
    """What a fine-tuned run knows of its source. Its checkpoint keeps all but the weights."""

    digest: str
    """A hash of the weights and their data, which is part of the new run's identity."""
    config: Mapping[str, Any]
    data: Mapping[str, Any]
    seen: dict[str, Tensor]
    weights: Mapping[str, Tensor] = field(default_factory=dict, repr=False)

    @classmethod
    def read(cls, folder: Path) -> "Start":
        checkpoint = load_checkpoint(folder)
        weights, data, content = checkpoint["model"], checkpoint.get("data", {}), hashlib.sha256()
        for tensor in weights.values():
            content.update(tensor.numpy().tobytes())
        identity = digest(content.hexdigest(), data)
        return cls(identity, checkpoint["config"], data, checkpoint.get("seen", {}), weights)

    def stored(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "weights"}

    def prior(self) -> Prior:
        channels, scaling = self.data.get("channels"), self.data.get("scaling")
        terms = (
            zip(channels, zip(*scaling, strict=True), strict=True) if channels and scaling else ()
        )
        return Prior(self.digest, dict(terms), Seen.from_stored(self.seen))

    def methods(self, given: Sequence[Any]) -> dict[str, Any]:
        """Return the source's methods by kind, from those installed and those `given`."""
        known = installed().components | {method.name: method for method in given}
        encoder = self.config.get("encoder", NO_ENCODER)
        names = [*self.config["plugins"], *[encoder] * (encoder != NO_ENCODER)]
        for name in (name for name in names if name not in known):
            raise UserError(
                f"The run of init_from uses {name!r}, which is not installed. Install its package, "
                "or pass its file again with --plugin FILE.py."
            )
        return {known[name].kind: known[name] for name in names}

    def values(self, methods: Mapping[str, Any]) -> dict[str, Any]:
        """Return the keys that shape the source's network, and its options of these methods."""
        defaults = {key: RunKeys.model_fields[key].default for key in _NETWORK_KEYS}
        values = {key: self.config.get(key, default) for key, default in defaults.items()}
        if encoder := methods.get("encoder"):
            values["encoder"] = encoder.name
        for method in filter(None, methods.values()):
            if method.name in (*self.config["plugins"], self.config.get("encoder")):
                own = method.legacy_options() | self.config["options"].get(method.name, {})
                values |= {f"{method.name}.{name}": value for name, value in own.items()}
        return values


def source_folder(given: Any) -> Path:
    """Return the absolute path that `init_from` names."""
    try:
        return existing_path(str(given))
    except UserError as error:
        raise UserError(
            f"init_from: {error} A run that has started from it continues with `ntb resume RUN`."
        ) from None
