"""Finds the calls that eager refuses though tracing accepts them, by asking ATen's own kernel.

Fake kernels repeat only some of ATen's checks. So a call is first tried on the CPU, on small tensors of the same
dtypes and ranks. One that fails is left whole, and ATen raises its error when the graph runs.
"""

import functools
import itertools
import math
import re
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import SymFloat, SymInt, Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true
from torch.fx.node import map_arg

from stridewise_decomp._torch import OpOverload, example_of, has_cpu_kernel, parameters, plain_eager
from stridewise_decomp.layouts import tensors_in

_LARGEST_KEPT = 8
"""Sizes up to this are not shrunk, since operators ask for particular ones."""
_MOST_ELEMENTS = 2**24
"""The largest operands that are tried at their true size."""

_NEVER_TRIED = re.compile(
    "repeat_interleave|assert|jagged"  # what these accept depends on values
    "|backward|attention|transformer"  # these trust their callers' checks, and may overrun sizes that do not fit
    "|grouped_mm"  # it wants rows of whole vectors, which shrinking spoils, and its fake kernel has the same checks
    "|histc"  # only a GPU counts integers, and its rule has the checks
)
_NOT_SIZES = ("dim", "dims", "reduction")
_AS_THEY_ARE = (bool, int, float, complex, str, type(None), torch.dtype, torch.layout, torch.memory_format)

Resize = Callable[[Any], Any]


@dataclass(frozen=True)
class _StandIn:
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class _Literal:
    """Keeps 1, 1.0 and True apart in a cache."""

    kind: type
    value: Any


def is_refused(node: Node) -> bool:
    """Whether eager raises an error for this node of an ATen graph, whatever its tensors hold."""
    if not isinstance(node.target, OpOverload) or any("val" not in x.meta for x in node.all_input_nodes):
        return False
    return refuses(node.target, *map_arg((node.args, node.kwargs), lambda x: x.meta["val"]))


def refuses(operator: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """`is_refused` for traced arguments. If they are good only for some symbolic values, it adds guards."""
    named = dict(zip(parameters(operator), args)) | dict(kwargs)
    if not _can_be_tried(operator, named):
        return False
    sizes = [n for x in tensors_in(named.values()) for n in x.shape]
    sizes += [n for name, kind in parameters(operator).items() if "SymInt" in kind for n in _items(named.get(name))]
    sizes = [n for n in sizes if n is not None]

    def fails(resize: Resize, **changes: Any) -> bool:
        return _fails(operator, _describe(operator, named | changes, resize))

    if not fails(resize := _shrunk(sizes, _identity)):
        _guard_signs(operator, named, functools.partial(fails, resize))
        return False
    if not fails(resize := _shrunk(sizes, example_of)):  # it needs two symbols to be equal
        for a, b in itertools.combinations(sizes, 2):
            if example_of(a) == example_of(b):
                guard_or_false(a == b)
        _guard_signs(operator, named, functools.partial(fails, resize))
        return False
    # Shrinking keeps equality and order, but not sums or products.
    if sum(math.prod(map(example_of, x.shape)) for x in tensors_in(named.values())) <= _MOST_ELEMENTS:
        return fails(example_of)
    return not any("int" in kind.lower() and name not in _NOT_SIZES for name, kind in parameters(operator).items())


def _can_be_tried(operator: OpOverload, named: Mapping[str, Any]) -> bool:
    if operator.namespace != "aten" or _NEVER_TRIED.search(operator.name()):
        return False
    items = [item for value in named.values() for item in _items(value)]
    tensors = [x for x in items if isinstance(x, Tensor)]
    symbols = [n for n in (*items, *(n for x in tensors for n in x.shape)) if isinstance(n, SymInt | SymFloat)]
    return (
        bool(tensors)
        and has_cpu_kernel(operator)
        and all(isinstance(x, (Tensor, SymInt, SymFloat, torch.device, *_AS_THEY_ARE)) for x in items)
        and all(example_of(n) is not None for n in symbols)
    )


def _items(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def _identity(size: Any) -> Hashable:
    return size if isinstance(size, int) else str(size)


def _shrunk(sizes: Sequence[Any], key: Callable[[Any], Hashable]) -> Resize:
    """Small sizes in the same order and of the same parity, which differ where their keys do."""
    small: dict[Hashable, int] = {}
    last = 0
    for size in sorted(sizes, key=example_of):
        if key(size) not in small:
            example = example_of(size)
            if example > 1:
                last = max(last + 1, min(example, _LARGEST_KEPT + 1))
                last += (example - last) % 2
            small[key(size)] = last if example > 1 else example
    return lambda size: small[key(size)]


def _guard_signs(operator: OpOverload, named: Mapping[str, Any], fails_with: Callable[..., bool]) -> None:
    """A number that varies may be refused only in a later call."""
    for name, value in named.items():
        is_number = isinstance(value, SymInt | SymFloat) and "SymInt" not in parameters(operator)[name]
        if is_number and not statically_known_true(value > 0):
            kind = type(example_of(value))
            if example_of(value) >= 0 and fails_with(**{name: _Literal(kind, kind(-1))}):
                guard_or_false(value >= 0)
            if example_of(value) != 0 and fails_with(**{name: _Literal(kind, kind(0))}):
                guard_or_false(value != 0)


def _describe(operator: OpOverload, named: Mapping[str, Any], resize: Resize) -> tuple[tuple[str, Any], ...]:
    tensors = list(tensors_in(named.values()))
    floats = {x.dtype for x in tensors if x.is_floating_point()}
    # A GPU has kernels for 16-bit floats that a CPU lacks.
    widens = len(floats) == 1 and any(x.device.type != "cpu" for x in tensors)

    def describe(value: Any, is_size: bool) -> Any:
        if isinstance(value, list | tuple):
            return tuple(describe(item, is_size) for item in value)
        if isinstance(value, Tensor):
            dtype = torch.float32 if widens and _is_half(value.dtype) else value.dtype
            return _StandIn(tuple(map(resize, value.shape)), dtype)
        if isinstance(value, torch.device):
            value = torch.device("cpu")
        elif isinstance(value, int | SymInt | SymFloat):
            value = resize(value) if is_size else example_of(value)
        return value if isinstance(value, _Literal) else _Literal(type(value), value)

    kinds = parameters(operator)
    if widens:
        named = {**named, **{name: False for name in ("half_to_float",) if name in named}}
        named = {name: value for name, value in named.items() if name != "dtype" or not _is_half(value)}
    return tuple((name, describe(value, "SymInt" in kinds[name])) for name, value in named.items())


def _is_half(dtype: object) -> bool:
    return dtype in (torch.float16, torch.bfloat16)


@functools.lru_cache(maxsize=4096)
def _fails(operator: OpOverload, arguments: tuple[tuple[str, Any], ...]) -> bool:
    """With zeros, which are good indices, and with ones, which are good divisors."""

    def build(value: Any, fill: int) -> Any:
        if isinstance(value, tuple):
            return [build(item, fill) for item in value]
        return torch.full(value.shape, fill, dtype=value.dtype) if isinstance(value, _StandIn) else value.value

    def raises(fill: int) -> bool:
        try:
            operator(**{name: build(value, fill) for name, value in arguments})
        except (RuntimeError, IndexError, ValueError, TypeError):
            return True
        return False

    draws = torch.Tag.nondeterministic_seeded in operator.tags
    with plain_eager(), warnings.catch_warnings(action="ignore"), torch.random.fork_rng([], enabled=draws):
        return raises(0) and raises(1)
