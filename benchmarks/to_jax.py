"""Translates a function of PyTorch tensors into JAX, so that no equation is written twice.

The forward operators are recorded and replayed on `jax.numpy`, and JAX derives the gradient.
"""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

Rules = Mapping[str, Callable[..., Any]]
_RANDOM = ("rand", "rand_like", "bernoulli")
_PLACEMENT = ("device", "layout", "pin_memory", "memory_format", "non_blocking", "implicit")


def _axis_slice(x: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    return lax.slice_in_dim(x, *slice(start, end, step).indices(x.shape[dim]), dim % x.ndim)


def _expand(x: Any, shape: Sequence[int]) -> Any:
    own = (1,) * (len(shape) - x.ndim) + x.shape
    return jnp.broadcast_to(x, [a if b < 0 else b for a, b in zip(own, shape, strict=True)])


def _clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    # `jnp.clip` would halve the gradient on a bound.
    x = x if min is None else jnp.where(x < min, min, x)
    return x if max is None else jnp.where(x > max, max, x)


def normalize(x: Any, mean: Callable[[Any], Any], weight: Any, bias: Any, eps: float) -> Any:
    """What PyTorch's norms return, for a `mean` over some axis."""
    centred = x - mean(x)
    return centred * lax.rsqrt(mean(jnp.square(centred)) + eps) * weight + bias, None, None


def _layer_norm(x: Any, _: Any, *rest: Any) -> Any:
    return normalize(x, lambda y: y.mean(-1, keepdims=True), *rest)


def _nll_loss(scores: Any, targets: Any, weight: Any, reduction: int, ignored: int) -> Any:
    chosen = jax.nn.one_hot(targets, scores.shape[1])  # The gradient of a gather is far slower.
    return -(scores * chosen).sum() / (targets != ignored).sum(), None


def _pad(x: Any, widths: Sequence[int], value: float = 0) -> Any:
    pairs = [(low, high, 0) for low, high in zip(widths[::2], widths[1::2], strict=True)]
    return lax.pad(x, jnp.array(value, x.dtype), [(0, 0, 0)] * (x.ndim - len(pairs)) + pairs[::-1])


def _filter_in_time(x: Any, taps: Any, *_: Any) -> Any:
    """A depthwise convolution along axis 2, as a banded product: XLA's own is far slower."""
    length = taps.shape[2]
    lags = np.arange(x.shape[2]) - np.arange(x.shape[2] - length + 1)[:, None]
    band = jnp.einsum("otk,ck->cot", jax.nn.one_hot(lags, length), taps[:, 0, :, 0])
    return jnp.einsum("cot,nctb->ncob", band, x)


def _reduction(function: Any) -> Any:
    return lambda x, dim=None, keepdim=False, dtype=None: function(x, dim, keepdims=keepdim)


_RULES: Rules = {
    "add": lambda x, y, alpha=1: x + (y if alpha == 1 else alpha * y),
    "sub": lambda x, y, alpha=1: x - (y if alpha == 1 else alpha * y),
    "rsub": lambda x, y: y - x,
    "mul": operator.mul,
    "div": operator.truediv,
    "addcmul": lambda x, y, z: x + y * z,
    "lerp": lambda start, end, weight: start + weight * (end - start),
    **{name: getattr(operator, name) for name in ("neg", "gt", "ge", "lt", "le", "eq", "ne")},
    **{name: getattr(jax.nn, name) for name in ("sigmoid", "relu", "softplus")},
    "clamp": _clamp,
    "clamp_min": _clamp,
    "threshold": lambda x, bound, value: jnp.where(x <= bound, value, x),
    "masked_fill": lambda x, mask, value: jnp.where(mask, value, x),
    "nan_to_num": lambda x, nan=0.0: jnp.nan_to_num(x, nan=nan),
    "complex": lambda real, imag: lax.complex(*jnp.broadcast_arrays(real, imag)),
    "view_as_real": lambda z: jnp.stack([z.real, z.imag], -1),
    "view_as_complex": lambda pairs: lax.complex(pairs[..., 0], pairs[..., 1]),
    **{name: _reduction(getattr(jnp, name)) for name in ("sum", "mean", "any", "all")},
    "_softmax": lambda x, dim, _: jax.nn.softmax(x, dim),
    "_log_softmax": lambda x, dim, _: jax.nn.log_softmax(x, dim),
    "nll_loss_forward": _nll_loss,
    "native_layer_norm": _layer_norm,
    **dict.fromkeys(("mm", "bmm", "mv"), jnp.matmul),
    "addmm": lambda bias, x, y: x @ y + bias,
    "convolution": _filter_in_time,
    "detach": lax.stop_gradient,
    **dict.fromkeys(("clone", "alias", "lift_fresh_copy"), lambda x: x),
    "_to_copy": lambda x, dtype=None: x.astype(dtype or x.dtype),
    **dict.fromkeys(("view", "_unsafe_view"), jnp.reshape),
    **dict.fromkeys(("t", "permute"), jnp.transpose),
    "transpose": jnp.swapaxes,
    "unsqueeze": jnp.expand_dims,
    "expand": _expand,
    "slice": _axis_slice,
    "select": lambda x, dim, index: lax.index_in_dim(x, index, dim % x.ndim, keepdims=False),
    "unbind": lambda x, dim=0: jnp.unstack(x, axis=dim),
    "index": lambda x, indices: x[tuple(slice(None) if i is None else i for i in indices)],
    "index_select": lambda x, dim, index: jnp.take(x, index, dim),
    "cat": jnp.concatenate,
    "constant_pad_nd": _pad,
    "getitem": operator.getitem,
}
"""By the operator's name. Any other is the function of that name in `jax.numpy`."""


def random_rules(key: Any) -> Rules:
    """Return the rules with which JAX draws the random numbers itself, from `key`."""

    def keys(key: Any) -> Iterator[Any]:
        while True:
            key, own = jax.random.split(key)
            yield own

    fresh = keys(key)

    def bernoulli(x: Any, p: Any = None) -> Any:
        # Sixteen bits a draw, which halves the generator's work.
        bits = jax.random.bits(next(fresh), x.shape, jnp.uint16)
        return (bits < (x if p is None else p) * 65536.0).astype(x.dtype)

    return {
        "rand": lambda shape, dtype=None: jax.random.uniform(next(fresh), shape),
        "rand_like": lambda x, dtype=None: jax.random.uniform(next(fresh), x.shape),
        "bernoulli": bernoulli,
    }


def _as_jax(value: Any) -> Any:
    if isinstance(value, Tensor):
        return jnp.asarray(value.detach().numpy())
    if isinstance(value, torch.dtype):
        return jax.dtypes.canonicalize_dtype(torch.empty(0, dtype=value).numpy().dtype)
    return value


class Translation:
    """`function(tensors)`, recorded on the tensors in `like`, and on zeros for its JAX arrays.

    `rules` adds operators. Without `random_rules` among them, PyTorch draws the random numbers.
    """

    def __init__(self, function: Callable[..., Any], like: Any, rules: Rules) -> None:
        def example(array: Any) -> Tensor:
            if isinstance(array, Tensor):
                return array.detach().clone()
            dtype = np.int64 if array.dtype == np.int32 else array.dtype
            return torch.from_numpy(np.zeros(array.shape, dtype))

        def flat(*tensors: Tensor) -> list[Tensor]:
            found = function(jax.tree.unflatten(structure, tensors))
            leaves, self.structure = jax.tree.flatten(found)
            return leaves

        arrays, structure = jax.tree.flatten(like)
        with torch.no_grad(), torch.random.fork_rng([]):
            # Without a table of decompositions, `detach` would be left out.
            module = make_fx(flat, {}, _error_on_data_dependent_ops=False)(*map(example, arrays))
        module.graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
        self.module, self.rules = module, {**_RULES, **rules}
        self.inputs = jax.tree.unflatten(structure, module.graph.find_nodes(op="placeholder"))

    def advance(self, values: Mapping[fx.Node, Any]) -> dict[fx.Node, Any]:
        """Return these values of nodes, together with all that follow from them."""
        values = dict(values)
        for node in self.module.graph.nodes:
            if node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(self.module)
            is_ready = all(source in values for source in node.all_input_nodes)
            if node.op == "call_function" and is_ready and node not in values:
                values[node] = self._evaluate(node, values)
        return values

    def given(self, inputs: Any, arrays: Any) -> dict[fx.Node, Any]:
        """Pair a part of `self.inputs` with its arrays."""
        return dict(zip(jax.tree.leaves(inputs), jax.tree.leaves(arrays), strict=True))

    def result(self, values: Mapping[fx.Node, Any]) -> Any:
        """Return what the function returns, given the values of at least all inputs."""
        values = self.advance(values)
        (outputs,) = self.module.graph.output_node().args
        return jax.tree.unflatten(self.structure, [_as_jax(values[node]) for node in outputs])

    def __call__(self, arrays: Any) -> Any:
        return self.result(self.given(self.inputs, arrays))

    def _evaluate(self, node: Any, values: Mapping[fx.Node, Any]) -> Any:
        name = node.target.__name__.partition(".")[0].removesuffix("_")
        args, options = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        args, options = _plain(args), {k: v for k, v in options.items() if k not in _PLACEMENT}
        if name.startswith("new_") or name.endswith("_like"):  # These read a shape only.
            like = node.args[0].meta["val"]
            args = (torch.empty(like.shape, dtype=like.dtype), *args[1:])
        is_constant = not any(isinstance(x, jax.Array) for x in jax.tree.leaves((args, options)))
        if is_constant and not (name in _RANDOM and name in self.rules):
            with torch.no_grad():
                return node.target(*args, **options)
        args, options = jax.tree.map(_as_jax, (args, options))
        return (self.rules.get(name) or getattr(jnp, name))(*args, **options)


def _plain(args: Any) -> Any:
    """Replace the immutable lists of `torch.fx`, which JAX does not look into."""
    return tuple(map(_plain, args)) if isinstance(args, list | tuple) else args
