"""A run's identity: the settings, data and code that decide its numbers, as its folder's name."""

import re
from collections.abc import Mapping
from typing import Any

from ...base.sources import CORE_DIGEST, digest
from ...layers.backend_choice import candidates
from ...plugin.component import code_digest
from ..config.later_keys import LATER_KEYS
from ..config.settings import Settings


def code_of(settings: Settings) -> dict[str, Any]:
    """Return the hashes of a run's code, as `result.json` stores them."""
    backends = [type(backend) for backend in candidates(settings.keys.backend)]
    components = [*(choice.component for choice in settings.choices), *backends]
    digests = {component.name: code_digest(component) for component in components}
    methods = [digests[choice.component.name] for choice in settings.methods.values()]
    # Reports put several tasks and backends in one row, so `source` leaves both out.
    return {"source": digest(CORE_DIGEST, methods), "plugin_sources": digests}


def folder_name(settings: Settings, data: Mapping[str, Any]) -> str:
    """Return a run's label, 6 digits that hash its settings, and 10 that hash its identity.

    `data` is from `Data.describe`, whose scaling and class names complete the tensors' hash.
    """
    start = settings.start and settings.start.digest
    identity = digest(settings.config(), data, code_of(settings), start)
    return f"{_slug(settings)}-{_settings_digits(settings)}{identity[:10]}"


def names_with_settings(settings: Settings) -> re.Pattern[str]:
    """Match the folder names that may have these settings, and all old names of 12 digits."""
    return re.compile(rf"{_slug(settings)}-({_settings_digits(settings)}\w{{10}}|\w{{12}})")


def _settings_digits(settings: Settings) -> str:
    """Hash the settings as they were hashed before the `LATER_KEYS` that they do not use."""
    unused = LATER_KEYS.items()
    return digest({k: v for k, v in settings.config().items() if (k, v) not in unused})[:6]


def _slug(settings: Settings) -> str:
    return re.sub(r"[^a-z0-9]+", "-", settings.label().lower()).strip("-")[:80]
