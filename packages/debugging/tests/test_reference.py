"""What `verify` takes for rounding, and what for a fault."""

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from stridewise_debugging.reference import Reference


def differences(function, x, actual):
    graph = make_fx(function)(x).graph
    [given], result = graph.find_nodes(op="placeholder"), graph.output_node().args[0]
    return Reference([result], {given: x}).differences(result, actual).nonzero().flatten().tolist()


def test_a_last_bit_passes_and_a_wrong_element_does_not():
    x = torch.linspace(1, 2, 8)
    actual = x.exp().nextafter(torch.tensor(100.0))
    actual[3] *= 1.001
    actual[5] = torch.nan
    assert differences(torch.exp, x, actual) == [3, 5]


def test_a_step_may_go_either_way_only_at_its_edge():
    x = torch.tensor([1.0, 1.25])
    assert differences(lambda x: (x * 2).floor(), x, torch.tensor([1.0, 1.0])) == [1]
