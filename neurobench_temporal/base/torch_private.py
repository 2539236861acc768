"""Every use of a private PyTorch API, so that a new release can break this file only."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

outside_dispatch_modes = _disable_current_modes


def schema(operator: Any) -> Any:
    """The signature of an ATen operator, or None for any other callable."""
    return operator._schema if isinstance(operator, torch._ops.OpOverload) else None


def decomposition_table() -> dict[Any, Any]:
    """PyTorch's definitions of operators in terms of other operators."""
    from torch._decomp import decomposition_table  # Slow to import.

    return decomposition_table


def onednn_has_bf16() -> bool:
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def skip_steps_while(optimizer: Any, flag: torch.Tensor) -> None:
    """Make a fused optimiser skip its steps while the float `flag` is 1, as `GradScaler` does."""
    optimizer.found_inf = flag
