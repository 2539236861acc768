"""An edit takes effect even if no line of the step names the way to the edited value."""

import array
import enum
import functools
import operator

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from twins import coarse, coarsen_weights

import neurobench_temporal as ntb


class Offset(nn.Module):
    def __init__(self):
        super().__init__()
        self.amount = 0.0

    def forward(self, x):
        return x + self.amount


class Plain:
    amount = 0.0


class Descriptor(Plain):
    def __get__(self, owner, kind=None):
        return self.amount


class Reaching(ntb.Neuron):
    """A leaky neuron whose current is lowered by `read(self)`, after `setup(self)`."""

    name = "reaching"

    def build(self):
        self.level = nn.Parameter(torch.zeros(self.size))
        self.setup()

    def initial_state(self, batch):
        return {"v": 0.0}

    def step(self, current, state):
        v = 0.5 * state.v + current - self.read()
        return self.spike(v - 0.5), ntb.State(v=v)


def raising(find):
    return lambda neuron: setattr(find(neuron), "amount", 4.0)


def parametrized(part, edit):
    def setup(self):
        parametrize.register_parametrization(self, "level", part())

    return setup, lambda self: self.level, lambda n: edit(n.parametrizations.level[0])


def as_submodule(find):
    def setup(self):
        self.hidden = nn.Sequential(Offset())

    return setup, lambda self: find(self).amount, raising(lambda n: n.hidden[0])


def visited(module):
    found = []
    module.apply(found.append)
    return found[0]


def held(make, read=lambda value: value.amount, edit=None):
    def setup(self):
        self.held = make()

    return setup, lambda self: read(self.held), lambda n: (edit or raising(lambda v: v))(n.held)


def subclass_of(base, *, on_class=False):
    edit = raising(type) if on_class else None
    return held(lambda: type("Extended", (base,), {"amount": 0.0})(), edit=edit)


def with_amount(value):
    value.amount = 0.0
    return value


def outsider():
    module = Offset()
    module.register_buffer("level", torch.zeros(()))
    return [module]  # A list keeps it from becoming a submodule.


def first(values):
    return next(iter(values))


FUSED = {
    "parametrization": parametrized(Offset, raising(lambda part: part)),
    "PyTorch's parametrization": parametrized(nn.Hardtanh, lambda p: setattr(p, "min_val", 1.0)),
    "get_submodule": as_submodule(lambda n: n.get_submodule("hidden.0")),
    "named_children": as_submodule(lambda n: first(n.named_children())[1][0]),
    "apply": as_submodule(visited),
    "_modules": as_submodule(lambda n: first(n._modules.values())[0]),
    "__getattribute__": (
        lambda self: setattr(self, "part_1", Plain()),
        lambda self: self.__getattribute__(f"part_{self.size // 9}").amount,
        raising(lambda n: n.part_1),
    ),
    "descriptor": (
        lambda self: setattr(type(self), "offset", Descriptor()),
        lambda self: self.offset,
        raising(lambda n: vars(type(n))["offset"]),
    ),
    "cached_property": (
        lambda self: (
            setattr(type(self), "amount", functools.cached_property(id)),
            type(self).amount.__set_name__(type(self), "amount"),
            setattr(self, "amount", 0.0),
        ),
        lambda self: self.amount,
        raising(lambda n: n),
    ),
    **{f"subclass of {base.__name__}": subclass_of(base) for base in (dict, list, tuple, float)},
    "class of a dict": subclass_of(dict, on_class=True),
    "metaclass": held(lambda: type("Meta", (type, Plain), {})("Made", (), {}), edit=raising(type)),
    "enum": held(lambda: with_amount(enum.Enum("Mode", "ONLY").ONLY)),
    "attribute of a tensor": held(lambda: with_amount(torch.zeros(1))),
    "key": held(lambda: {Plain(): 0}, lambda table: first(table).amount, raising(first)),
    "array": held(lambda: array.array("f", [0]), first, lambda values: values.insert(0, 4)),
    "outsider's buffer": held(
        outsider,
        lambda modules: modules[0].level,
        lambda modules: setattr(modules[0], "level", torch.tensor(4.0)),
    ),
    "outsider's hook": held(
        outsider,
        lambda modules: modules[0](0.0),
        lambda modules: modules[0].register_forward_hook(lambda *_: 4.0),
    ),
}
PLAIN = {
    "attrgetter": (
        lambda self: vars(self).update(part=Plain(), find=operator.attrgetter("part.amount")),
        lambda self: self.find(self),
        raising(lambda n: n.part),
    ),
    "attribute of a parameter": (
        lambda self: with_amount(self.level),
        lambda self: self.level.amount,
        raising(lambda n: n.level),
    ),
    "gradient": (
        lambda self: None,
        lambda self: 0.0 if self.level.grad is None else self.level.grad,
        lambda n: setattr(n.level, "grad", torch.full_like(n.level, 4.0)),
    ),
}


@pytest.mark.parametrize("way", FUSED | PLAIN)
def test_an_edit_behind_an_indirect_read_takes_effect(way):
    setup, read, edit = (FUSED | PLAIN)[way]
    torch.manual_seed(0)
    neuron = type("Reading", (Reaching,), {"name": "reading", "setup": setup, "read": read})
    layer, x = ntb.spiking_layer(neuron, 9, in_features=3), coarse(torch.rand(6, 4, 3))
    coarsen_weights(layer.input)
    before = layer(x)[1].v
    edit(layer.neuron)
    found = layer(x)[1].v
    assert layer.backend_used == ("numba" if way in FUSED else "torch")
    layer.backend = "torch"
    assert found.equal(layer(x)[1].v)
    assert (found < before).all()
