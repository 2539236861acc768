"""The keys that stored runs may lack. Reports read this, so it imports no PyTorch."""

from typing import Any

LATER_KEYS: dict[str, Any] = {
    "weight_bits": 32,
    "sparsity": 0.0,
    "patience": 0,
    "init_from": "",
    "shuffle_steps": False,
}
"""Each key, with the value that a run without it was trained with."""
