"""The list of our decompositions, and the wrapper that gives each one eager's layout."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from stridewise_decomp._torch import (
    Operator,
    OpOverload,
    contiguous_strides,
    is_known_contiguous,
    overloads,
    untraced,
)
from stridewise_decomp.operators import restride

Decomposition = Callable[..., Any]
Body = TypeVar("Body", bound=Decomposition)

DETERMINISTIC: dict[OpOverload, Decomposition] = {}
RANDOM: dict[OpOverload, Decomposition] = {}

_PLAIN_DTYPES = frozenset(
    (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
    + (torch.float16, torch.bfloat16, torch.float32, torch.float64)
)


def decomposes(
    *operators: Operator, table: dict[OpOverload, Decomposition] = DETERMINISTIC, own_layout: bool = False
) -> Callable[[Body], Body]:
    """Enter a function as the decomposition of these operators.

    It sees dense, real tensors only, of any strides, and may return `NotImplemented` to keep the
    operator. Its results get the operator's strides, unless `own_layout` says that they have them.
    """

    def enter(body: Body) -> Body:
        for operator in operators:
            for overload in overloads(operator):
                table[overload] = _for_plain_tensors(body if own_layout else with_layout_of(overload, body))
        return body

    return enter


def _for_plain_tensors(body: Decomposition) -> Decomposition:
    """Leave complex, sparse, quantised and float8 tensors to ATen's whole operator, which is faster."""

    @functools.wraps(body)
    def checked(*args: Any, **kwargs: Any) -> Any:
        plain = (kwargs.get("dtype") or torch.float32) in _PLAIN_DTYPES and all(
            x.dtype in _PLAIN_DTYPES and x.layout == torch.strided and not x.is_nested
            for x in _tensors((*args, *kwargs.values()))
        )
        return body(*args, **kwargs) if plain else NotImplemented

    return checked


def with_layout_of(operator: OpOverload, body: Decomposition) -> Decomposition:
    """`body`, with results that lie in new memory and in the order that `operator` gives them."""

    @functools.wraps(body)
    def laid_out(*args: Any, **kwargs: Any) -> Any:
        found = body(*args, **kwargs)
        if found is NotImplemented or found is None:
            return found
        several = isinstance(found, tuple | list)
        results = found if several else [found]
        inputs = list(_tensors((*args, *kwargs.values())))
        all_contiguous = all(map(is_known_contiguous, _tensors((*inputs, *results))))
        if operator.namespace == "aten" and all_contiguous and "memory_format" not in kwargs:
            models = results  # contiguous operands give contiguous results: no need to ask
        else:
            models = untraced(operator, *args, **kwargs)
            models = models if several else [models]
        results = [_like(x, model, inputs) for x, model in zip(results, models, strict=True)]
        return (list if isinstance(found, list) else tuple)(results) if several else results[0]

    return laid_out


def _like(result: Any, model: Any, inputs: list[Tensor]) -> Any:
    if not isinstance(result, Tensor) or not isinstance(model, Tensor):
        return result
    shared = any(result.untyped_storage() is x.untyped_storage() for x in inputs)
    if is_known_contiguous(model):
        if is_known_contiguous(result) and not shared:
            return result
        return result.clone(memory_format=torch.contiguous_format)
    order = model.dim_order()
    if is_known_contiguous(untraced(result.permute, order)) and not shared:
        return result
    # The model's own strides may be symbols that the tracer has never seen: derive them again.
    strides = contiguous_strides([result.shape[d] for d in order])
    return restride(result, [strides[order.index(d)] for d in range(result.ndim)])


def _tensors(values: Iterable[object]) -> Iterator[Tensor]:
    for value in values:
        for item in value if isinstance(value, list | tuple) else (value,):
            if isinstance(item, Tensor):
                yield item
