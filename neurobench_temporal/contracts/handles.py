"""Objects that plugins are handed, but whose classes are built on these contracts."""

from typing import Any, TypeAlias

SpikingLayer: TypeAlias = Any
Network: TypeAlias = Any
