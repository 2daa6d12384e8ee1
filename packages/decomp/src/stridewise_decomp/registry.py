"""The list of our decompositions."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from stridewise_decomp._torch import Operator, OpOverload, overloads
from stridewise_decomp.layouts import Decomposition, Layout, tensors_in, with_layout_of
from stridewise_decomp.refusals import refuses

Body = TypeVar("Body", bound=Decomposition)

DETERMINISTIC: dict[OpOverload, Decomposition] = {}
RANDOM: dict[OpOverload, Decomposition] = {}
STANDALONE: dict[OpOverload, Decomposition] = {}

_PLAIN_DTYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
}


def decomposes(
    *operators: Operator,
    table: dict[OpOverload, Decomposition] = DETERMINISTIC,
    own_layout: bool = False,
    cpu_layout: Layout | None = None,
) -> Callable[[Body], Body]:
    """Enter a function as the decomposition of these operators.

    It sees dense, real tensors only, of any strides, in calls that eager accepts. It may return `NotImplemented`
    to keep the operator. Its results get the operator's strides, unless `own_layout` says that they have them.
    `cpu_layout` is for operators whose fake kernel gives other strides than the real one for CPUs.
    """

    def enter(body: Body) -> Body:
        for operator in operators:
            for overload in overloads(operator):
                laid_out = body if own_layout else with_layout_of(overload, body, cpu_layout)
                table[overload] = _for_plain_calls(overload, laid_out)
        return body

    return enter


def _for_plain_calls(operator: OpOverload, body: Decomposition) -> Decomposition:
    """Leave complex, sparse, quantised and float8 tensors to ATen's whole operator, which is faster.

    It also gets the calls that it refuses, so that it raises its own error.
    """

    @functools.wraps(body)
    def checked(*args: Any, **kwargs: Any) -> Any:
        plain = (kwargs.get("dtype") or torch.float32) in _PLAIN_DTYPES and all(
            x.dtype in _PLAIN_DTYPES and x.layout == torch.strided and not x.is_nested
            for x in tensors_in((*args, *kwargs.values()))
        )
        return body(*args, **kwargs) if plain and not refuses(operator, args, kwargs) else NotImplemented

    return checked
