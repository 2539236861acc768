"""The quick tracer gives the program of PyTorch's own, or leaves the step to that."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import neurobench_temporal as ntb
from neurobench_temporal.base.quick_trace import quick_graph
from neurobench_temporal.compiler import compile_layer, trace
from neurobench_temporal.plugin.registry import installed
from ntb_backends.numba_cpu.render import render

USUAL = ("lif", "seadlif", "celif")
COMPLEX_OR_WHOLE = ("brf", "csilif", "pmsn", "spsn")
STEPWISE = [name for name in installed().of_kind("neuron") if name not in COMPLEX_OR_WHOLE]
CONSTANT = torch.ones(3)


@pytest.mark.parametrize(
    "neuron", [pytest.param(n, marks=() if n in USUAL else pytest.mark.slow) for n in STEPWISE]
)
def test_both_tracers_give_the_same_kernel(neuron, monkeypatch):
    def kernel():
        layer = ntb.spiking_layer(neuron, 8, in_features=3, recurrent=True, max_steps=5)
        program = compile_layer(layer, torch.device("cpu"))
        return render(program).source, program.constants

    with monkeypatch.context() as patch:
        patch.setattr(trace, "record_graph", None)
        quick = kernel()
    monkeypatch.setattr(trace, "quick_graph", lambda *_: None)
    assert quick == kernel()


def caught(x):
    try:
        return x * float(x[0])
    except Exception:
        return x


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x[0].item(),
        lambda x: x if x[0] > 0 else -x,
        lambda x: x * x.tolist()[0],
        lambda x: x * x.numpy()[0],
        lambda x: x * float(np.asarray(x)[0]),
        lambda x: x * torch.tensor([x[0], x[1], x[2]]),
        lambda x: x * x.data_ptr(),
        lambda x: x * CONSTANT[0].item(),
        lambda x: x[x > 0],
        lambda x: x.tensor_split(x[:1].long())[0],
        lambda x: x.clone().unsqueeze_(0),
        lambda x: CONSTANT.add_(x),
        caught,
    ],
)
def test_a_function_that_may_depend_on_values_is_not_recorded(function):
    assert quick_graph(lambda given: [function(*given)], [torch.ones(3)], {}) is None
    assert CONSTANT.tolist() == [1, 1, 1]


def test_a_graph_computes_the_function_on_other_values():
    def function(given):
        (x,) = given
        first, second = (x * CONSTANT).add_(torch.tensor([1.0, 2, 3])).split(2)
        return [first.sum() * second]

    graph = quick_graph(function, [torch.zeros(3)], {})
    assert graph(x := torch.tensor([2.0, 5, 7])) == function([x])


@pytest.mark.slow
def test_a_fused_layer_imports_neither_dynamo_nor_sympy():
    code = (
        "import sys, torch, neurobench_temporal as ntb; "
        "ntb.spiking_layer('tclif', 5, backend='numba')(torch.ones(3, 1, 5)); "
        "assert not {'torch._dynamo', 'sympy'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
