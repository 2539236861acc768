"""Layouts, lengths and records: each form of a call equals the layer stepped by hand."""

import pytest
import torch
from cuda_emulator import emulate
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from twins import assert_same, coarse, coarsen_weights, gradients, tiny_trainer

import neurobench_temporal as ntb

slow = pytest.mark.slow
LENGTHS = [4, 9, 0, 1]
LAYERS = {
    "lif": ("lif", {"recurrent": True}),
    "branches": ("dhlif", {}),
    "complex": ("csilif", {}),
    "clock": ("celif", {"max_steps": 80}),
    "traces": ("lif", {"recurrent": True, "rule": "eprop"}),
    "recurrent delays": ("lif", {"recurrent": True, "synapses": "delrec"}),
    "input delays": ("lif", {"synapses": "axonal"}),
}
CASES = [
    pytest.param(kind, backend, marks=[slow] * (backend != "torch" and kind != "lif"))
    for kind in LAYERS
    for backend in ("torch", "numba", "cupy")
]


def make(neuron="lif", size=6, **options):
    torch.manual_seed(0)
    layer = ntb.spiking_layer(neuron, size, **options)
    coarsen_weights(layer, 4)
    return layer.eval()


def weighted(results, x, layer):
    weights = torch.Generator().manual_seed(1)
    loss = sum((v * torch.randn(v.shape, generator=weights)).sum() for v in results.values())
    return results | gradients(loss, {"x": x, **dict(layer.named_parameters())})


def flattened(spikes, state, recorded):
    final = {name: state[name] for name in sorted(state) if name != "t"}
    return {"spikes": spikes, **final, **{f"all {k}": recorded[k] for k in sorted(recorded)}}


def by_single_steps(layer, x, lengths, start=None):
    """What a call with `lengths` and `record=True` should return, from one sample at a time."""
    start = layer.initial_state(x.shape[1]) if start is None else start
    names = start.keys() - {"s", "t", "history", "input_trace", "recurrent_trace"}
    finals, series = [], {name: [] for name in ("s", *names)}
    for b, length in enumerate(lengths):
        states = [{k: v if k == "t" else v[b : b + 1] for k, v in start.items()}]
        for row in x[:length, b : b + 1]:
            states.append(layer(row, states[-1])[1])
        finals.append(states[-1])
        for name, samples in series.items():
            padding = [0 * states[0][name]] * (len(x) - length)
            samples.append(torch.stack([*(state[name] for state in states[1:]), *padding]))
    whole = {name: torch.cat(samples, 1) for name, samples in series.items()}
    final = {name: torch.cat([state[name] for state in finals]) for name in start if name != "t"}
    return whole.pop("s"), final, whole


@pytest.mark.parametrize(("kind", "backend"), CASES)
def test_each_sample_ends_at_its_length_with_its_own_state_and_record(kind, backend, monkeypatch):
    if backend == "cupy":
        emulate(monkeypatch)
    neuron, options = LAYERS[kind]
    layer = make(neuron, in_features=5, backend="torch", **options)
    start = layer(coarse(torch.rand(3, 4, 5)))[1].detach()
    x = coarse(torch.rand(9, 4, 5)).where(
        ntb.padding_mask(torch.tensor(LENGTHS), 9)[..., None], torch.nan
    )
    x.requires_grad_()
    expected = weighted(flattened(*by_single_steps(layer, x, LENGTHS, start)), x, layer)
    layer.backend = backend
    found = weighted(flattened(*layer(x, start, LENGTHS, record=True)), x, layer)
    assert all(value.isfinite().all() for value in (*found.values(), *expected.values()))
    assert_same(found, expected)


@pytest.mark.parametrize("backend", [pytest.param("numba", marks=slow), "snntorch", "spikingjelly"])
def test_a_record_has_the_potential_of_every_step_and_its_gradient(backend):
    if backend != "numba":
        pytest.importorskip(backend)
    x = torch.tensor([0.25, 0.25, 0.5, 0.25] + [0] * 70).view(-1, 1, 1).requires_grad_()
    layer = make(size=1, backend=backend, detach_reset=True)
    spikes, state, recorded = layer(x, record="v")
    assert recorded.v.flatten()[:5].tolist() == [0.25, 0.375, 0.6875, 0.25, 0.125]
    assert spikes.flatten().nonzero().tolist() == [[2]]
    assert state.keys() == {"s", "v", "t"}
    (gradient,) = torch.autograd.grad(recorded.v[2].sum(), x)
    assert gradient.flatten()[:4].tolist() == [0.25, 0.5, 1, 0]


def test_a_backend_that_does_not_record_is_refused():
    class LastStateOnly(ntb.Backend):
        name = "last-state-only"
        run_layer = None

    layer = make()
    layer.backend = LastStateOnly
    with pytest.raises(ntb.UserError, match="need the state of every step"):
        layer(torch.rand(3, 2, 6), lengths=[3, 1])


@pytest.mark.parametrize("batch_first", [False, True])
def test_feature_maps_are_the_flat_layer_in_another_shape(batch_first):
    flat, maps = make(size=24), make(size=(2, 3, 4), batch_first=batch_first)
    x, order = torch.rand(9, 4, 2, 3, 4), (1, 0) if batch_first else (0, 0)
    expected = flattened(*flat(x.flatten(2), flat(x.flatten(2))[1], LENGTHS, True))
    x = x.transpose(*order)
    spikes, state, recorded = maps(x, maps(x)[1], LENGTHS, True)
    assert (spikes.shape, state.v.shape, maps.backend_used) == (x.shape, (4, 2, 3, 4), "numba")
    assert torch.equal(spikes.transpose(*order).flatten(2), expected["spikes"])
    assert torch.equal(recorded.v.transpose(*order).flatten(2), expected["all v"])
    assert torch.equal(state.v.flatten(1), expected["v"])


@pytest.mark.parametrize("neuron", ["alif", "chrono"])
def test_per_channel_runs_one_layer_at_every_position(neuron):
    options = {"backend": "torch", "max_steps": 9}
    shared, single = (
        make(neuron, (2, 3, 4), per_channel=True, **options),
        make(neuron, 2, **options),
    )
    assert_same(shared.state_dict(), single.state_dict())
    x = 9 * torch.rand(9, 4, 2, 3, 4, *shared.current_shape[1:])
    found = flattened(*shared(x, shared(x)[1], LENGTHS, True))
    here = x[:, :, :, 1, 2].flatten(2)
    expected = flattened(*single(here, single(here)[1], LENGTHS, True))
    assert_same({name: value[..., 1, 2] for name, value in found.items()}, expected)


def test_dense_synapses_can_feed_a_feature_map():
    x = torch.rand(5, 3, 4)
    maps, flat = (make(size=size, in_features=4, backend="torch") for size in [(2, 3), 6])
    assert torch.equal(maps(x)[0], flat(x)[0].view(5, 3, 2, 3))


@pytest.mark.parametrize("batch_first", [False, True])
def test_a_packed_sequence_comes_back_packed(batch_first):
    x, lengths = torch.rand(9, 3, 6), [4, 9, 1]
    expected, final = make()(x, lengths=lengths)
    packed = pack_padded_sequence(x, lengths, enforce_sorted=False)
    spikes, state = make(batch_first=batch_first)(packed)
    assert torch.equal(pad_packed_sequence(spikes)[0], expected)
    assert_same(state, final)


def test_layers_without_their_state_chain_in_sequential():
    convolution, x = nn.Conv2d(1, 2, 3), torch.rand(5, 3, 1, 4, 4)
    model = nn.Sequential(
        ntb.TimeDistributed(convolution), make(size=(2, 2, 2), return_state=False)
    )
    current = convolution(x.flatten(0, 1)).view(5, 3, 8)
    assert torch.equal(model(x).flatten(2), make(size=8)(current)[0])
    with pytest.raises(ntb.UserError, match="return_state=False"):
        nn.Sequential(make(), make())(torch.rand(5, 3, 6))


@pytest.mark.parametrize("neuron", ["spsn", "pmsn"])
def test_a_neuron_that_starts_afresh_refuses_a_state(neuron):
    layer, x = make(neuron, backend="torch"), torch.rand(5, 3, 6)
    with pytest.raises(ntb.UserError, match=f"{neuron} starts each call afresh"):
        layer(x, layer(x)[1])


def test_the_layers_of_a_run_record_nothing_for_lengths():
    layer = tiny_trainer(["lif"], backend="torch").network.body.layers[0]
    x = 9 * torch.rand(5, 2, layer.spec.in_features)
    assert torch.equal(layer(x, None, torch.tensor([5, 2]))[1].v, layer(x)[1].v)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"lengths": [5, 6, 1]}, "lengths from 0 to the input's 5 steps; found 1 to 6"),
        ({"lengths": [5, -1, 1]}, "found -1 to 5"),
        ({"lengths": [5, 1]}, "3 whole numbers"),
        ({"lengths": [5, 1.5, 1]}, "3 whole numbers"),
        ({"record": "u"}, "variable to record"),
        ({"state": torch.tensor([5, 1, 1])}, "Pass lengths by name"),
        ({"state": {"v": torch.zeros(3, 6)}}, r"needs \[batch, 2, 3\]"),
        ({"x": torch.zeros(5, 3, 3, 2)}, r"\[steps, batch, 2, 3\], or \[batch, 2, 3\] for one"),
    ],
)
def test_a_wrong_call_is_refused(call, message):
    with pytest.raises(ntb.UserError, match=message):
        make(size=(2, 3))(**{"x": torch.zeros(5, 3, 2, 3), **call})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": (2, 0)}, "size"),
        ({"size": ()}, "size"),
        ({"size": (2, 3), "per_channel": True, "recurrent": True}, "no synapses of its own"),
    ],
)
def test_a_wrong_form_is_refused(options, message):
    with pytest.raises(ntb.UserError, match=message):
        make(**options)
