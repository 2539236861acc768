"""Runs FlexSN's GPU path in Triton's interpreter, which must be chosen before Triton loads."""

import os

os.environ["TRITON_INTERPRET"] = "1"

import torch
import triton
from spikingjelly._ops.flexsn import kernel
from spikingjelly._ops.flexsn import triton as operators
from spikingjelly.activation_based.neuron import FlexSN, flexsn_trace
from twins import assert_same, coarsen_weights, layer_outcome, random_call

import neurobench_temporal as ntb


class Untuned:
    def __init__(self, function):
        self.function = function

    def __getitem__(self, grid):
        return lambda *args, **kwargs: self.function[grid](*args, BLOCK_NCL=16, **kwargs)


def build_kernels(node, dtype, device):
    inputs, carried = node._num_inputs, node.num_states + len(node.static_inputs)
    examples = [torch.zeros(1) for _ in range(inputs + carried)]
    graphs = flexsn_trace._trace_core(node._wrapped_core(inputs, 1), examples, 1, carried)
    kernels = kernel._build_kernels("core", inputs, carried, 1, *graphs)
    node._triton_handle = operators._register_kernel_handle(**kernels)


triton.autotune = lambda *args, **kwargs: Untuned
operators.wrap_triton = lambda function: function
FlexSN._ensure_triton_runtime = build_kernels
FlexSN._multi_step = lambda node, inputs, *rest: node._triton_scan(inputs, *rest, inputs[0][0])

torch.manual_seed(0)
for neuron in ("alif", "adlif", "celif", "dhlif", "lmh", "pmsn", "tclif"):
    layer = ntb.spiking_layer(neuron, 13, in_features=5, max_steps=7, backend="spikingjelly")
    coarsen_weights(layer)
    x, state = random_call(layer, 7, 3)
    found = layer_outcome(layer, x, state)
    layer.backend = "torch"
    assert_same(found, layer_outcome(layer, x, state))
