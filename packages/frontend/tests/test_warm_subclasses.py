"""A graph with a tensor subclass is stored under what the subclass does, whatever code or state decides that."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint


class Scaled(torch.Tensor):
    """Whole numbers that stand for their multiples."""

    def __new__(cls, whole, factor):
        return cls._make_wrapper_subclass(cls, whole.shape, whole.stride(), dtype=torch.float32)

    def __init__(self, whole, factor):
        self.whole, self.factor = whole, factor

    def __repr__(self):
        return "Scaled"

    def __tensor_flatten__(self):
        return ["whole"], self.factor

    @staticmethod
    def __tensor_unflatten__(inner, factor, size, strides):
        return Scaled(inner["whole"], factor)

    def expanded(self):
        return self.whole.float() * self.factor

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is F.linear:
            return cls.linear(*args)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))

    @staticmethod
    def linear(x, weight):
        return x @ weight.t()

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        if operator.is_view or operator in (torch.ops.aten.clone.default, torch.ops.aten.copy_.default):
            return cls(operator(*tree_map_only(cls, lambda x: x.whole, args)), args[0].factor)
        return operator(*tree_map_only(cls, cls.expanded, args), **(kwargs or {}))


def layer(x, weight):
    return F.linear(x.abs(), weight) + 1


def arguments(rows=3, factor=0.5, dtype=torch.int8, **settings):
    return torch.randn(rows, 4, **settings), Scaled(torch.randint(9, (5, 4), dtype=dtype), factor)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_graph_with_a_subclass_is_stored(start, requires_grad, dynamic):
    calls = [arguments(rows, requires_grad=requires_grad) for rows in (3, 6 if dynamic else 3)]
    assert [start(layer, call, dynamic=dynamic) for call in calls] == ["miss", "hit"]


def test_its_attributes_and_inner_tensors_are_in_the_key(start):
    calls = arguments(), arguments(factor=0.25), arguments(dtype=torch.int16), arguments()
    assert [start(layer, call) for call in calls] == ["miss", "miss", "miss", "hit"]


class Doubling(torch.autograd.Function):
    forward = staticmethod(lambda _, x, weight: x @ weight.t())
    backward = staticmethod(lambda _, gradient: (gradient[:, :4] * 2, None))


@pytest.mark.parametrize(
    ("name", "replacement"),
    [
        ("expanded", lambda self: self.whole.float() * self.factor * 2),
        ("linear", lambda x, weight: x @ weight.t() * torch.tensor(3.0)),
        ("linear", Doubling.apply),
        ("__init__", lambda self, whole, factor: vars(self).update(whole=whole.clamp(max=4), factor=factor)),
    ],
    ids=["dispatch", "function", "gradient", "constructor"],
)
def test_what_its_code_does_is_in_the_key(start, monkeypatch, name, replacement):
    assert start(layer, arguments(requires_grad=True)) == "miss"
    with monkeypatch.context() as patched:
        patched.setattr(Scaled, name, replacement)
        assert [start(layer, arguments(requires_grad=True)) for _ in range(2)] == ["miss", "hit"]
    assert start(layer, arguments(requires_grad=True)) == "hit"


@pytest.mark.parametrize(
    ("region", "is_inside"),
    [
        (torch.no_grad, lambda: not torch.is_grad_enabled()),
        (lambda: torch.autocast("cpu"), torch.is_autocast_cpu_enabled),
    ],
    ids=["no_grad", "autocast"],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_what_it_does_only_in_a_region_is_in_the_key(start, monkeypatch, region, is_inside):
    def function(x, weight):
        with region():
            return F.linear(x, weight)

    said = []
    for factor in 1, 2, 1:
        monkeypatch.setattr(Scaled, "linear", lambda x, _, factor=factor: x * (factor if is_inside() else 1))
        said.append(start(function, arguments()))
    assert said == ["miss", "miss", "hit"]


def test_a_write_to_its_inner_tensor_shows_in_it():
    def function(x, weight):
        weight.whole.clamp_(max=4)
        return layer(x, weight)

    x, weight = arguments()
    actual = torch.compile(function, backend="stridewise", options={"target": "interpreter"})(x, weight)
    assert weight.whole.max() <= 4
    torch.testing.assert_close(actual, layer(x, weight))


def test_what_it_cannot_be_held_to_is_not_stored(start, monkeypatch):
    def writing(x, weight, other):
        weight.copy_(other)
        return x + 1

    class Factor(float):
        pass

    @torch.library.custom_op("warm_subclass_tests::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    twice.register_fake(torch.empty_like)
    assert "hit" not in [start(writing, (*arguments(), arguments()[1])) for _ in range(2)]
    assert start(lambda *args: checkpoint(layer, *args, use_reentrant=False), arguments()) == "not stored"
    assert start(layer, arguments(factor=Factor(2))) == "not stored"
    x, weight = arguments(requires_grad=True)
    assert start(layer, (x, weight.requires_grad_())) == "not stored"
    monkeypatch.setattr(Scaled, "linear", lambda x, _: twice(x))
    assert start(layer, arguments()) == "not stored"
