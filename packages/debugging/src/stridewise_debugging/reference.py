"""What eager's operators give for part of a graph, and how far rounding alone can move that."""

import re
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from stridewise_ir import leaves, map_leaves

from .probes import has_storage

_TRIALS = 24
_NOISE_IN_ULPS = 16
"""In 32 and 64 bits. A 16-bit result is computed in float32, so it can only round to its other neighbour."""
_SUMS = re.compile(r"mm\b|convolution|attention|sum|mean|var|prod")
_SUM_GAIN = 16
"""These may add hundreds of terms in a row, or transform their operands as Winograd's convolution does."""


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
        is called wrong, eager runs again: with each operator in float64, since its own long sums drift, and with its
        operands off by a few bits. Each element may be twice as far out as those runs are.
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
            rounding = _rounding(expected, any(map(_adds_up, self.nodes)))
            wrong &= ~(error <= rounding * size + torch.finfo(expected.dtype).smallest_normal)
        for call in self._call_wide, *[self._call_disturbed] * _TRIALS:
            if not wrong.any():
                break
            try:
                trial = self._run(call)[node]
            except (IndexError, RuntimeError):  # an operand is no longer one that its operator takes
                continue
            if trial.shape == expected.shape:
                reach = 2 * (_wide(trial) - _wide(expected)).abs()
                wrong &= _unequal(actual, trial) & ~((error <= reach) & (reach > 0))
        return wrong

    def _run(self, call: Callable[[Node, Any, Any], Any] | None = None, unset: int = 0) -> dict[Node, Any]:
        """`call` stands in for each operator that computes. `unset` is what uninitialised memory holds."""
        values = dict(self.given)
        for node in self.nodes:
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            computes = not getattr(node.target, "is_view", "flex_attention" not in str(node.target))
            values[node] = (call if call and computes else _call)(node, args, kwargs)
            if _is_uninitialised(node):
                values[node].fill_(unset)
        return values

    def _call_wide(self, node: Node, args: Any, kwargs: Any) -> Any:
        result = _call(node, map_leaves(lambda x: _wide(x) if _is_float(x) else x, args), kwargs)
        usual = leaves(self.values[node])
        return map_leaves(lambda x: x.to(like.dtype) if _is_float(like := next(usual)) else x, result)

    def _call_disturbed(self, node: Node, args: Any, kwargs: Any) -> Any:
        args = map_leaves(partial(self._disturbed, summed=_adds_up(node)), args)
        result = _call(node, args, kwargs)
        if "gelu" in str(node.target):  # in eager, 1 + erf(x) cancels inside the operator
            result += (self._disturbed(args[0].float()) - args[0]).to(result.dtype)
        return result

    def _disturbed(self, x: Any, summed: bool = False) -> Any:
        if not _is_float(x):
            return x
        noise = torch.rand(x.shape, generator=self._noise, dtype=torch.float64, device="cpu").to(x.device)
        return torch.empty_like(x).copy_(x * (1 + (2 * noise - 1) * _rounding(x, summed)))


def _call(node: Node, args: Any, kwargs: Any) -> Any:
    return node.target(*args, **kwargs)  # type: ignore[operator]


def _is_float(x: Any) -> bool:
    return has_storage(x) and bool(x.is_floating_point()) and x.itemsize >= 2


def _adds_up(node: Node) -> bool:
    return bool(_SUMS.search(str(node.target)))


def _rounding(x: Tensor, summed: bool) -> float:
    return torch.finfo(x.dtype).eps * (1 if x.itemsize == 2 else _NOISE_IN_ULPS * (_SUM_GAIN if summed else 1))


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.float64)


def _unequal(a: Tensor, b: Tensor) -> Tensor:
    return (a != b) & ~(a.isnan() & b.isnan())


def _is_uninitialised(node: Node) -> bool:
    return str(node.target).startswith(("aten.empty", "aten.new_empty"))
