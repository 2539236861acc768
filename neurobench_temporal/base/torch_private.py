"""Every use of a private PyTorch API, so that a new release can break this file only."""

import functools
import inspect
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake as is_fake
from torch.fx._pytree import register_pytree_flatten_spec
from torch.nn.utils import parametrizations, prune, stateless
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.utils import _python_dispatch, _pytree, checkpoint
from torch.utils._python_dispatch import _disable_current_modes, is_in_torch_dispatch_mode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

outside_dispatch_modes = _disable_current_modes
outside_function_modes = torch._C.DisableTorchFunction
gradient_hooks = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")
"""Returns a tensor's dictionaries of hooks, each of which may be None."""
RecomputationDone = checkpoint._StopRecomputationError
"""How activation checkpointing leaves a forward pass once it has all that it needs."""
_OPTIMIZER = torch.optim.Optimizer.__module__
MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}


def registered(module: nn.Module) -> tuple[Any, Any, Any]:
    """The module's own dictionaries of submodules, parameters and buffers."""
    return module._modules, module._parameters, module._buffers


def layer_tensors(layer: nn.Module) -> dict[str, Tensor]:
    """Return a layer's parameters and buffers by name, a tied one once."""
    # In one pass, since `named_parameters` and `named_buffers` are slow beside a small kernel.
    found: dict[int, tuple[str, Tensor]] = {}

    def visit(prefix: str, module: nn.Module) -> None:
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None:
                found.setdefault(id(tensor), (prefix + name, tensor))
        for name, child in module._modules.items():
            if child is not None:
                visit(f"{prefix}{name}.", child)

    visit("", layer)
    return dict(found.values())


def module_tree(root: nn.Module | None) -> dict[nn.Module, str]:
    """Each module's path, as `named_modules` gives it but in a fraction of the time."""
    found: dict[nn.Module, str] = {}

    def visit(module: nn.Module | None, path: str) -> None:
        if module is not None and module not in found:
            found[module] = path
            for name, child in module._modules.items():
                visit(child, f"{path}.{name}" if path else name)

    visit(root, "")
    return found


def has_hooks(module: nn.Module, *, or_global: bool = True) -> bool:
    """Whether calling the module runs a forward or backward hook."""
    every = nn.modules.module
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or (or_global and (every._global_forward_hooks or every._global_forward_pre_hooks))
        or (or_global and (every._global_backward_hooks or every._global_backward_pre_hooks))
    )


def hook_tables(module: nn.Module | None) -> list[Any]:
    """The dictionaries that `has_hooks` looks at: a module's own, or the global ones."""
    kinds = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
    owner, prefix = (nn.modules.module, "_global_") if module is None else (module, "_")
    return [getattr(owner, prefix + kind) for kind in kinds]


def swapped(module: nn.Module, tensors: Mapping[str, Tensor]) -> AbstractContextManager[Any]:
    """In the block, the module has these tensors as its parameters and buffers of those names."""
    return stateless._reparametrize_module(module, dict(tensors), tie_weights=True)


def normed_direction(module: Any) -> nn.Parameter | None:
    """The v of a parametrized weight g · v / ‖v‖ with a g for each row; None for any other."""
    chain = module.parametrizations.weight
    is_normed = [type(part) for part in chain] == [parametrizations._WeightNorm]
    return chain.original1 if is_normed and chain[0].dim == 0 else None


def run_backward(tensors: tuple[Tensor, ...], gradients: tuple[Tensor, ...]) -> None:
    """`torch.autograd.backward`, without its checks, which cost as much as a small graph."""
    torch.autograd.graph._engine_run_backward(
        tensors, gradients, False, False, (), allow_unreachable=True, accumulate_grad=True
    )


def gradients_of(outputs: list[Tensor], inputs: list[Tensor], incoming: list[Tensor]) -> Any:
    """`torch.autograd.grad` with `allow_unused`, without its checks, which import SymPy."""
    return torch.autograd.graph._engine_run_backward(
        (*outputs,), (*incoming,), False, False, (*inputs,), True, accumulate_grad=False
    )


def tensor_version(tensor: Tensor) -> int:
    """A counter that operations in place raise."""
    return 0 if tensor.is_inference() else tensor._version


def forward_hooks(module: nn.Module) -> tuple[Any, Any]:
    """The module's own dictionaries of hooks around `forward`, which later ones also enter."""
    return module._forward_hooks, module._forward_pre_hooks


def versions(tensors: list[Tensor]) -> list[int]:
    """The `tensor_version` of each, quickly."""
    try:
        return list(map(operator.attrgetter("_version"), tensors))
    except RuntimeError:  # One was made in inference mode.
        return list(map(tensor_version, tensors))


def is_transformed() -> bool:
    """Whether PyTorch's operators are being traced, counted or transformed, as by `torch.func`."""
    return (
        torch.compiler.is_compiling()
        or is_in_torch_dispatch_mode()
        or torch._C._are_functorch_transforms_active()
    )


def pytorch_modes() -> tuple[int, int]:
    """How many modes are following PyTorch's functions, and how many its operators."""
    return torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()


class TorchDispatchMode(_python_dispatch.TorchDispatchMode):
    """PyTorch's, except that it does not import `torch.compile` in order to hide from it."""

    has_values = True
    """False for a mode whose operators give `Hollow` tensors."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if dispatch := vars(cls).get("__torch_dispatch__"):
            cls.__torch_dispatch__ = lambda *given: outside_dynamo(dispatch, *given)  # type: ignore[method-assign]


class Hollow(Tensor):
    """A tensor with the shape, type and device of another, and no values that Python could read."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, like: Tensor) -> "Hollow":
        layout = like.shape, like.stride(), like.storage_offset()
        made = Tensor._make_wrapper_subclass(cls, *layout, dtype=like.dtype, device=like.device)
        torch._C._set_throw_on_mutable_data_ptr(made)
        return made

    @classmethod
    def __torch_dispatch__(cls, operator: Any, *_: Any) -> Any:
        raise TypeError(f"{operator} needs values, and this tensor has none")


def composite_kernel(operator: Any) -> Callable[..., Any] | None:
    """The definition of an ATen operator that only calls others, or None if it has none."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    has_one = torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key)
    return functools.partial(operator._op_dk, key) if has_one else None


class QuietDispatchMode(TorchDispatchMode):
    """A mode that `is_transformed` does not see, so that code takes its usual way under it."""

    def __enter__(self) -> Any:
        torch._C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *_: Any) -> None:
        torch._C._pop_torch_dispatch_stack(None)


def python_binding(name: str) -> Any:
    """The built-in function for an ATen operator, which is quicker to call; or None."""
    return getattr(torch._C._VariableFunctions, name, None) or getattr(torch._C._nn, name, None)


def is_captured() -> bool:
    """Whether `torch.export`, `torch.jit.trace` or `torch.func` is following the operators."""
    return (
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
    )


def transform_depth() -> int:
    """How many of `torch.func`'s transforms enclose this call, outside `torch.compile`."""
    return 0 if torch.compiler.is_compiling() else torch._C._functorch.maybe_current_level() or 0


def has_no_values() -> bool:
    """Whether Python must not read tensors: `is_captured`, or they are fake or being traced."""
    if not is_in_torch_dispatch_mode():
        return is_captured()
    keys = torch._C._TorchDispatchModeKey
    modes = map(torch._C._get_dispatch_mode, (keys.FAKE, keys.PROXY))
    others = _python_dispatch._get_current_dispatch_mode_stack()
    is_hollow = not all(getattr(mode, "has_values", True) for mode in others)
    return is_hollow or any(mode is not None for mode in modes) or is_captured()


@torch._disable_dynamo
def _call_that_torch_compile_cannot_follow(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


def outside_dynamo(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function so that `torch.compile` breaks its graph there, and does not look inside."""
    if torch.compiler.is_dynamo_compiling() or "torch._dynamo" in sys.modules:  # Slow to import.
        return _call_that_torch_compile_cannot_follow(function, *arguments)
    return function(*arguments)


def enters_compiled_code(code: CodeType) -> bool:
    """Whether this is the code of a function that `torch.compile` has returned."""
    return code.co_qualname.startswith("_TorchDynamoContext.__call__.<locals>")


def while_tracing(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, without its slow import of the compiler."""
    function._dynamo_marked_constant = True
    return function


def dynamo_purpose() -> str:
    """For a function under `while_tracing`: "export", "fullgraph" or "compile"."""
    from torch._dynamo.symbolic_convert import InstructionTranslator  # Slow to import.

    tracer = InstructionTranslator.current_tx()
    return "export" if tracer.export else "fullgraph" if tracer.one_graph else "compile"


@contextmanager
def with_autograd() -> Iterator[None]:
    """Let the body of a custom operator use autograd, which the dispatcher has switched off."""
    keys, guard = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with (
        guard(keys.AutogradFunctionality, False),
        guard(keys.AutogradOther, False),
        guard(keys.ADInplaceOrView, False),
    ):
        yield


@contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    """Hide what autograd saves in the block from hooks such as activation checkpointing's."""
    before = torch._C._autograd._saved_tensors_hooks_set_tracing(True)
    try:
        yield
    finally:
        torch._C._autograd._saved_tensors_hooks_set_tracing(before)


def register_dictionary(kind: type) -> None:
    """Let `torch.export` and `torch.func` take a subclass of dict apart, and put it together."""
    _pytree.register_pytree_node(
        kind,
        lambda found: ([*found.values()], [*found]),
        lambda values, keys: kind(zip(keys, values, strict=True)),
        serialized_type_name=f"{kind.__module__}.{kind.__name__}",
        flatten_with_keys_fn=lambda found: (
            [(_pytree.MappingKey(key), value) for key, value in found.items()],
            [*found],
        ),
    )
    register_pytree_flatten_spec(kind, lambda found, spec: [found[key] for key in spec.context])


def weight_hooks(module: nn.Module) -> list[Any]:
    """The hooks by which PyTorch's pruning and older norms set a module's weights before a call."""
    kinds = (prune.BasePruningMethod, WeightNorm, SpectralNorm)
    return [hook for hook in module._forward_pre_hooks.values() if isinstance(hook, kinds)]


def has_other_hooks(module: nn.Module) -> bool:
    """Whether the module has a hook of its own besides `weight_hooks`."""
    others = len(module._forward_pre_hooks) - len(weight_hooks(module))
    return bool(
        others or module._forward_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def record_graph(function: Any, tensors: list[Tensor], decompositions: Any) -> torch.fx.GraphModule:
    """The ATen operators of `function(tensors)`, run on fake tensors, which have no values."""
    from torch.fx.experimental.proxy_tensor import make_fx  # Slow to import.

    return make_fx(function, decompositions, "fake", _allow_non_fake_inputs=True)(tensors)


def schema(operator: Any) -> Any:
    """The signature of an ATen operator, or None for any other callable."""
    return operator._schema if isinstance(operator, torch._ops.OpOverload) else None


@functools.cache
def out_overload(operator: Any) -> tuple[Any, list[str]] | None:
    """The form of an ATen operator that writes to given tensors, and those arguments' names."""
    wanted = [(argument.name, str(argument.type)) for argument in operator._schema.arguments]
    for name in operator.overloadpacket.overloads():
        other = getattr(operator.overloadpacket, name)
        outs = [argument.name for argument in other._schema.arguments if argument.is_out]
        rest = [(a.name, str(a.type)) for a in other._schema.arguments if not a.is_out]
        if outs and rest == wanted and torch.Tag.generated not in other.tags:  # Such a one copies.
            return other, outs
    return None


def decomposition_table() -> dict[Any, Any]:
    """PyTorch's definitions of operators in terms of other operators."""
    from torch._decomp import decomposition_table  # Slow to import.

    return decomposition_table


def onednn_has_bf16() -> bool:
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def skip_steps_while(optimizer: Any, flag: torch.Tensor) -> None:
    """Make a fused optimiser skip its steps while the float `flag` is 1, as `GradScaler` does."""
    optimizer.found_inf = flag


def total_norm(tensors: list[Tensor]) -> Tensor:
    """`torch.nn.utils.get_total_norm` of tensors on the CPU, without its grouping."""
    return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(tensors, 2.0)), 2.0)


class _Unwrapped:
    """Lets a fused optimiser work without importing `torch.compile`, which takes a second."""

    add_param_group = inspect.unwrap(torch.optim.Optimizer.add_param_group)
    state_dict = inspect.unwrap(torch.optim.Optimizer.state_dict)
    load_state_dict = inspect.unwrap(torch.optim.Optimizer.load_state_dict)


class Adam(_Unwrapped, torch.optim.Adam):
    """PyTorch's, for `quick_step`."""


class AdamW(_Unwrapped, torch.optim.AdamW):
    """PyTorch's, for `quick_step`."""


class SGD(_Unwrapped, torch.optim.SGD):
    """PyTorch's, for `quick_step`."""


def quick_step(optimizer: Any) -> None:
    """`step()` of a fused `Adam`, `AdamW` or `SGD` on the CPU, whose Python is most of its time."""
    every = sys.modules[_OPTIMIZER]
    has_global_hooks = every._global_optimizer_pre_hooks or every._global_optimizer_post_hooks
    if has_global_hooks or not all(group["fused"] for group in optimizer.param_groups):
        optimizer.step()
        return
    for hook in optimizer._optimizer_step_pre_hooks.values():
        hook(optimizer, (optimizer,), {})
    step = _sgd_step if isinstance(optimizer, torch.optim.SGD) else _adam_step
    with torch.no_grad():
        for group in optimizer.param_groups:
            if parameters := [p for p in group["params"] if p.grad is not None]:
                step(optimizer, group, parameters)
    for hook in optimizer._optimizer_step_post_hooks.values():
        hook(optimizer, (optimizer,), {})


def _adam_step(optimizer: Any, group: dict[str, Any], parameters: list[Any]) -> None:
    states = [optimizer.state[parameter] for parameter in parameters]
    for parameter, state in zip(parameters, states, strict=True):
        if not state:
            state["step"] = parameter.new_zeros((), dtype=torch.float32)
            state["exp_avg"], state["exp_avg_sq"] = map(torch.zeros_like, [parameter] * 2)
    names = ("exp_avg", "exp_avg_sq", "step")
    means, squares, steps = ([state[name] for state in states] for name in names)
    torch._foreach_add_(steps, [steps[0].new_ones(())] * len(steps))
    gradients = [parameter.grad for parameter in parameters]
    operands = zip(*map(_in_memory_order, parameters, gradients, means, squares), strict=True)
    is_adamw = isinstance(optimizer, torch.optim.AdamW)
    step: Any = torch._fused_adamw_ if is_adamw else torch._fused_adam_
    step(
        *(*operands, [], steps),
        **{name: group[name] for name in ("lr", "weight_decay", "eps", "amsgrad", "maximize")},
        beta1=group["betas"][0],
        beta2=group["betas"][1],
    )


def _in_memory_order(*tensors: Tensor) -> Sequence[Tensor]:
    """The fused step would copy weights whose channels come last, there and back."""
    if tensors[0].is_contiguous():
        return tensors
    order = tensors[0].dim_order()
    return [tensor.permute(order) for tensor in tensors]


def _sgd_step(optimizer: Any, group: dict[str, Any], parameters: list[Any]) -> None:
    names = ("lr", "weight_decay", "momentum", "dampening", "nesterov", "maximize")
    options = {name: group[name] for name in names}
    for parameter in parameters:
        state = optimizer.state[parameter] if group["momentum"] else None
        if is_first := state is not None and not state:
            state["momentum_buffer"] = torch.empty_like(parameter.grad)
        buffers = [state["momentum_buffer"]] if state else []
        torch._fused_sgd_([parameter], [parameter.grad], buffers, **options, is_first_step=is_first)
