"""What eager's operators give for part of a graph, and how far rounding alone can move that."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from stridewise_ir import map_leaves

from .probes import has_storage

_TRIALS = 24
_NOISE_IN_ULPS = 16
"""In 32 and 64 bits. A 16-bit result is computed in float32, so it can only round to its other neighbour."""


def unknown_ancestors(wanted: Collection[Node], known: Collection[Node]) -> list[Node]:
    """What must be computed to get from `known` nodes to the `wanted` ones, in the graph's order."""
    found: set[Node] = set()
    pending = list(wanted)
    while pending:
        if (node := pending.pop()) not in found and node not in known:
            found.add(node)
            pending += node.all_input_nodes
    return sorted(found)


class Reference:
    """Eager's values of the `wanted` nodes, computed from the `known` values."""

    def __init__(self, wanted: Collection[Node], known: Mapping[Node, Any]) -> None:
        self.nodes = unknown_ancestors(wanted, known)
        self.given = {x: known[x] for node in self.nodes for x in node.all_input_nodes if x in known}
        self.values = self._run()
        self._noise = torch.Generator().manual_seed(0)

    def differences(self, node: Node, actual: Tensor) -> Tensor:
        """Where `actual` is further from the node's value than rounding explains.

        Cancellation, and steps such as `floor` or `argmax`, turn a last bit into a large change. So before an element
        is called wrong, eager runs again with its operands off by a few bits, and each element may be twice as far
        out as those runs are.
        """
        expected = self.values[node]
        wrong = _unequal(actual, expected)
        if wrong.any() and any(map(_is_uninitialised, self.nodes)):
            wrong &= ~_unequal(self._run(unset=1)[node], expected)
        if not wrong.any():
            return wrong
        error, size = (_wide(actual) - _wide(expected)).abs(), _wide(expected).abs()
        if expected.is_floating_point():
            size = size.nan_to_num(0, 0)
            wrong &= ~(error <= _rounding(expected) * size + torch.finfo(expected.dtype).smallest_normal)
        for _ in range(_TRIALS):
            if not wrong.any():
                break
            try:
                trial = self._run(self._disturbed)[node]
            except (IndexError, RuntimeError):  # the noise took an operand outside its operator's domain
                continue
            if trial.shape == expected.shape:
                reach = 2 * (_wide(trial) - _wide(expected)).abs()
                wrong &= _unequal(actual, trial) & ~((error <= reach) & (reach > 0))
        return wrong

    def _run(self, disturb: Callable[[Any], Any] | None = None, unset: int = 0) -> dict[Node, Any]:
        """`unset` is what uninitialised memory holds."""
        values = dict(self.given)
        for node in self.nodes:
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            operator: Any = node.target
            if disturb and not getattr(operator, "is_view", True):
                args = map_leaves(disturb, args)
            values[node] = operator(*args, **kwargs)
            if _is_uninitialised(node):
                values[node].fill_(unset)
            elif disturb and "gelu" in str(operator):  # in eager, 1 + erf(x) cancels inside the operator
                values[node] += (disturb(args[0].float()) - args[0]).to(values[node].dtype)
        return values

    def _disturbed(self, x: Any) -> Any:
        if not has_storage(x) or not x.is_floating_point() or x.itemsize < 2:
            return x
        noise = torch.rand(x.shape, generator=self._noise, dtype=torch.float64, device="cpu").to(x.device)
        return torch.empty_like(x).copy_(x * (1 + (2 * noise - 1) * _rounding(x)))


def _rounding(x: Tensor) -> float:
    return torch.finfo(x.dtype).eps * (1 if x.itemsize == 2 else _NOISE_IN_ULPS)


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.float64)


def _unequal(a: Tensor, b: Tensor) -> Tensor:
    return (a != b) & ~(a.isnan() & b.isnan())


def _is_uninitialised(node: Node) -> bool:
    return str(node.target).startswith(("aten.empty", "aten.new_empty"))
