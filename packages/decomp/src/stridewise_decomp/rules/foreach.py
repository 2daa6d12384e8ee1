"""The `_foreach_` operators of the optimizers, as one ordinary operator for each tensor."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stridewise_decomp._torch import aten
from stridewise_decomp.registry import decomposes
from stridewise_decomp.rules.common import cast, widen


def _with_value(operator: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, a, b, value=1: operator(x, a, b, value=value)


def _extreme(of_tensors: Callable[..., Tensor], of_scalar: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, other: (of_tensors if isinstance(other, Tensor) else of_scalar)(x, other)


def _power_sum(x: Tensor, order: float = 2, dtype: torch.dtype | None = None) -> Tensor:
    return cast(widen(x := cast(x, dtype)).abs().pow(order).sum(), x.dtype)


_SAME_NAME = (
    *("abs", "acos", "add", "asin", "atan", "ceil", "clamp_max", "clamp_min", "clone", "cos", "cosh", "div"),
    *("erf", "erfc", "exp", "expm1", "floor", "frac", "lerp", "lgamma", "log", "log10", "log1p", "log2", "mm"),
    *("mul", "neg", "pow", "reciprocal", "round", "rsqrt", "sigmoid", "sign", "sin", "sinh", "sqrt", "sub"),
    *("tan", "tanh", "trunc"),
)

_FOR_ONE_TENSOR: dict[str, Callable[..., Tensor]] = {name: getattr(torch, name) for name in _SAME_NAME} | {
    "copy": aten.copy.default,
    "addcdiv": _with_value(torch.addcdiv),
    "addcmul": _with_value(torch.addcmul),
    "maximum": _extreme(torch.maximum, torch.clamp_min),
    "minimum": _extreme(torch.minimum, torch.clamp_max),
    "max": torch.amax,
    "norm": lambda x, order=2, dtype=None: torch.linalg.vector_norm(x, order, dtype=dtype),
    "powsum": _power_sum,
    "zero": torch.zeros_like,
}


def for_each(operator: Callable[..., Tensor], *args: Any, **kwargs: Any) -> list[Tensor]:
    """Call the operator on the matching items of the lists among `args`, repeating the others."""
    count = next(len(arg) for arg in args if isinstance(arg, list | tuple))
    columns = [arg if isinstance(arg, list | tuple) else [arg] * count for arg in args]
    return [operator(*row, **kwargs) for row in zip(*columns, strict=True)]


for _name, _operator in _FOR_ONE_TENSOR.items():
    if hasattr(aten, f"_foreach_{_name}"):  # the list grows from one version of torch to the next
        decomposes(getattr(aten, f"_foreach_{_name}"), own_layout=True)(functools.partial(for_each, _operator))


def _add_scaled(
    combine: Callable[[Tensor, Tensor], Tensor],
    xs: Sequence[Tensor],
    firsts: Sequence[Tensor],
    seconds: Sequence[Tensor],
    values: Tensor,
) -> list[Tensor]:
    """`addcmul` and `addcdiv` whose factors are the elements of a tensor."""

    def one(x: Tensor, a: Tensor, b: Tensor, value: Tensor) -> Tensor:
        return cast(x + combine(widen(a) * value, b), torch.promote_types(x.dtype, torch.result_type(a, b)))

    return for_each(one, xs, firsts, seconds, values.unbind())


decomposes(aten._foreach_addcmul.Tensor, own_layout=True)(functools.partial(_add_scaled, torch.mul))
decomposes(aten._foreach_addcdiv.Tensor, own_layout=True)(functools.partial(_add_scaled, torch.div))
