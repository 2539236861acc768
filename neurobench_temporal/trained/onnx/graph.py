"""From the streaming step to an ONNX graph that takes any batch size."""

import contextlib
import logging
import operator
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ...compiler.ir import Unsupported
from ..streaming.frozen import aten, frozen
from .file_step import FileStep

OPSET = 18
_BATCHES = 13, 17
"""Of the two traces. A size that differs between them is a multiple of the batch size."""
_OTHER_STEP = "its step is another one at another batch size"


def onnx_model(step: FileStep) -> Any:
    """Return the step as an `onnx.ModelProto`, or raise `Unsupported`."""
    examples = [[step.zeros(batch), *step.initial_state(batch).values()] for batch in _BATCHES]
    module = _for_any_batch(*(frozen(step, tensors, real=True) for tensors in examples))
    batch = torch.export.Dim("batch")
    try:
        with _quiet():
            program: Any = torch.onnx.export(
                module,
                tuple(tensor.clone() for tensor in examples[0]),
                input_names=step.input_names,
                output_names=step.output_names,
                dynamic_shapes=tuple({0: batch} for _ in examples[0]),
                opset_version=OPSET,
                dynamo=True,
                optimize=False,  # It drops terms that are close to 0, and factors close to 1.
                verbose=False,
            )
            model = program.model_proto
    except Exception as error:  # The libraries under the exporter raise types of their own.
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        reason = str(cause).strip().partition("\n")[0]
        raise Unsupported(
            f"the exporter of PyTorch {torch.__version__} fails on it ({reason}). A newer torch "
            "and onnxscript may know the operator"
        ) from None
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    del model.graph.value_info[:]
    for part in (model.graph, *model.graph.node, *model.graph.input, *model.graph.output):
        del part.metadata_props[:]  # Stack traces, with the paths of this machine.
    return model


def _for_any_batch(module: fx.GraphModule, other: fx.GraphModule) -> fx.GraphModule:
    """Rewrite the first of two traces of a step, so that it reads the batch size from its input."""
    graph: Any = module.graph
    nodes, twins = list(graph.nodes), list(other.graph.nodes)
    if [(n.op, n.target) for n in nodes] != [(n.op, n.target) for n in twins]:
        raise Unsupported(_OTHER_STEP)
    inputs = graph.find_nodes(op="placeholder")
    with graph.inserting_after(inputs[-1]):
        batch = graph.call_method("size", (inputs[0], 0))

    def general(first: Any, second: Any) -> Any:
        if isinstance(first, list | tuple):
            return type(first)(map(general, first, second))
        if isinstance(first, fx.Node) or repr(first) == repr(second):
            return first
        factor = first // _BATCHES[0]
        if not isinstance(first, int) or (first, second) != tuple(factor * b for b in _BATCHES):
            raise Unsupported(_OTHER_STEP)
        return batch if factor == 1 else graph.call_function(operator.mul, (batch, factor))

    for node, twin in zip(nodes, twins, strict=True):
        if node.op == "get_attr":
            values = getattr(module, node.target), getattr(other, twin.target)
            setattr(module, node.target, shared := _for_all_samples(*values))
            if shared.shape != values[0].shape:
                with graph.inserting_before(node.next):
                    whole = graph.call_function(
                        aten.expand.default, (node, general(*(list(v.shape) for v in values)))
                    )
                node.replace_all_uses_with(whole, lambda user, whole=whole: user is not whole)
        elif node.target is aten.reshape.default and _differing(node.args[1], twin.args[1]) == 1:
            sizes = zip(node.args[1], twin.args[1], strict=True)
            node.update_arg(1, [a if a == b else -1 for a, b in sizes])
        elif node.op == "call_function":
            with graph.inserting_before(node):
                node.args = general(node.args, twin.args)
    output, results = graph.output_node(), []
    with graph.inserting_before(output):
        for node in output.args[0]:
            # Each output needs a tensor of its own. Needless copies break ONNX Runtime's fusions.
            is_own = node.op == "call_function" and node not in results
            results.append(node if is_own else graph.call_function(aten.clone.default, (node,)))
    output.args = (tuple(results),)
    graph.eliminate_dead_code()
    module.recompile()
    return module.eval()


def _differing(first: Sequence[int], second: Sequence[int]) -> int:
    return sum(map(operator.ne, first, second))


def _for_all_samples(first: Tensor, second: Tensor) -> Tensor:
    """A constant of both traces, with one entry in place of a batch of equal ones."""
    sizes = zip(first.shape, second.shape, strict=True)
    shared = first[tuple(slice(None if a == b else 1) for a, b in sizes)]
    if not all(torch.allclose(shared, one, equal_nan=True) for one in (first, second)):
        raise Unsupported(_OTHER_STEP)
    return shared.clone(memory_format=torch.contiguous_format)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silence the exporter's notes, which are on its own internals."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
