"""Neuron × surrogate × rule × normalization × recurrence, against the plain loop."""

import itertools
import random

import pytest
import torch
from twins import assert_layer_twins, assert_same, coarsen_weights, layer_outcome, random_call

import neurobench_temporal as ntb
from neurobench_temporal.plugin.registry import installed

AXES = {kind: sorted(installed().of_kind(kind)) for kind in ("neuron", "surrogate", "rule")}
AXES["normalization"] = [None, *sorted(installed().of_kind("normalization"))]
AXES["recurrent"] = [False, True]


def has_meaning(neuron, surrogate, rule, normalization, recurrent):
    if neuron in ("spsn", "pmsn"):
        return rule == "stbp" and not recurrent
    return not (rule == "notd" and recurrent)


def covering(strength):
    """Seeded combinations in which every `strength` methods that can meet do."""
    candidates = [c for c in itertools.product(*AXES.values()) if has_meaning(*c)]
    random.Random(0).shuffle(candidates)
    left = {c: set(itertools.combinations(c, strength)) for c in candidates}
    chosen = []
    while left:
        best, covered = max(left.items(), key=lambda entry: len(entry[1]))
        chosen.append(best)
        left = {c: rest for c, groups in left.items() if (rest := groups - covered)}
    return chosen


EACH_METHOD, ALL_PAIRS = covering(1), covering(2)


def build(neuron, surrogate, rule, normalization, recurrent):
    draw = random.Random(f"{neuron}{surrogate}{rule}{normalization}{recurrent}")
    options = {
        "tstbp": {"truncation": 7},
        "ottt": {"trace_decay": 0.7},
        "eprop": {"trace_decay": 0.4},
    }
    options = options.get(rule, {})
    if issubclass(installed().components[neuron], ntb.ResettingNeuron):
        options["detach_reset"] = draw.random() < 0.3
    if neuron == "lif":
        options["reset"] = draw.choice(["hard", "soft", "subtract"])
    layer = ntb.spiking_layer(
        neuron,
        draw.choice([5, 18]),
        in_features=draw.choice([3, 18]),
        surrogate=surrogate,
        rule=rule,
        normalization=normalization,
        recurrent=recurrent,
        max_steps=70,
        threshold=draw.uniform(0.05, 0.3),
        surrogate_width=draw.uniform(0.5, 1.0),
        **options,
    )
    # Online kernels go window by window, so some sequences must span two.
    return layer, 70 if rule not in ("stbp", "tstbp") else draw.choice([11, 16])


@pytest.mark.parametrize(
    "methods",
    [
        pytest.param(
            c, id="-".join(map(str, c)), marks=[] if c in EACH_METHOD else pytest.mark.slow
        )
        for c in dict.fromkeys([*EACH_METHOD, *ALL_PAIRS])
    ],
)
def test_kernels_agree_with_the_plain_loop(methods):
    layer, steps = build(*methods)
    assert assert_layer_twins(layer, steps, batch=3)["grad.input.weight"].any()

    if layer.neuron.stepwise:
        # Batch statistics and ASGL's mask belong to one call, so these split in evaluation only.
        layer.train(layer.streams and layer.surrogate.name != "asgl")
        x, state = random_call(layer, steps, 3)
        whole = layer_outcome(layer, x, state)
        layer.backend = "numba"
        assert_same(layer_outcome(layer, x, state, cuts=(4, 9)), whole)


@pytest.mark.parametrize(
    "methods", [("spsn", "stbp", True), ("pmsn", "ottt", False), ("lif", "notd", True)]
)
def test_a_combination_without_meaning_is_refused(methods):
    neuron, rule, recurrent = methods
    with pytest.raises(ntb.UserError, match=r"no recurrent form|no steps"):
        ntb.spiking_layer(neuron, 4, in_features=2, rule=rule, recurrent=recurrent)


@pytest.mark.parametrize("neuron", AXES["neuron"])
def test_no_neuron_sees_a_later_input(neuron):
    layer = ntb.spiking_layer(neuron, 9, in_features=4, max_steps=40, threshold=0.1).eval()
    layer.backend = "torch"  # Other tests hold the kernels to it.
    coarsen_weights(layer)
    x = torch.randn(40, 3, 4)
    before, after = layer(x)[0], layer(torch.cat([x[:25], 5 * torch.randn(15, 3, 4)]))[0]
    assert torch.equal(before[:25], after[:25])
    assert not torch.equal(before[25:], after[25:])
