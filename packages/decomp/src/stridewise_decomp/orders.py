"""The order in memory that eager gives the result of a call, where torch's fake kernel may give another."""

import contextlib
import itertools
import operator
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true
from torch.fx.node import map_aggregate, map_arg

from stridewise_decomp._torch import (
    OpOverload,
    example_of,
    is_channels_last,
    is_known_contiguous,
    is_plain_traced,
    is_read_from_data,
    is_transformed,
    makes_new_memory,
    plain_eager,
)
from stridewise_decomp.calls import CONVOLUTIONS, function_of, is_pointwise, is_torchs_own, name_of, told
from stridewise_decomp.layouts import Order, format_of

EagerOrder = Callable[[Tensor, Any, Any], Order | None]
"""From a call's result, `args` and `kwargs` to the order in memory that eager gives the result, if that is known."""
_Layout = tuple[list[int], list[int]]

# Their layout follows from the order of their operands' strides, as that of ATen's pointwise operators does.
_LIKE_POINTWISE = {
    *("getitem", "truediv", "floordiv", "floor_divide", "mod", "and_", "or_", "xor", "heaviside"),
    *("rpow", "rfloordiv", "rtruediv", "rmod"),
    *("special_xlogy", "special_xlog1py", "rrelu", "normal", "binary_cross_entropy", "index_fill"),
    *("flip", "fliplr", "flipud"),
}
NORMS_WITH_STATISTICS = {"native_group_norm", "native_batch_norm", "_native_batch_norm_legit"}
_KEEP_THE_FORMAT_ON_A_CPU = {
    *("roll", "channel_shuffle", "group_norm", "batch_norm", *NORMS_WITH_STATISTICS),
    *("reflection_pad2d", "reflection_pad3d", "replication_pad2d", "replication_pad3d"),
}
_GRADIENTS_OF_IMAGES = "native_group_norm", "native_batch_norm", "reflection_pad", "replication_pad", "upsample"
_INDICES = torch.int64, torch.int32
_SMALL = 3


def order_of(x: Tensor) -> Order | None:
    """At the sizes that were traced. None if it depends on data."""
    strides, sizes = list(map(example_of, x.stride())), _sizes(x)
    return None if None in strides else tuple(sorted(range(x.ndim), key=lambda dim: (-strides[dim], sizes[dim] == 1)))


def fits(x: Tensor, order: Order | None) -> bool:
    if order is None or len(order) != x.ndim or (own := order_of(x)) is None or 0 in map(example_of, x.shape):
        return True
    long = [example_of(n) != 1 for n in x.shape]
    if [dim for dim in own if long[dim]] != [dim for dim in order if long[dim]]:
        return False
    if x.dtype in _INDICES and own != order:  # those of a subscript's other dimensions decide its result's order
        return False
    if all(long) or not _has_a_format(x) or None in (sizes := _sizes(x)):
        return True
    with plain_eager():  # the strides of its other dimensions decide whether later operators see it as channels-last
        images = (torch.empty_permuted(sizes, each, device="meta") for each in (own, order))
        first, second = (is_channels_last(image.unsqueeze(2) if x.ndim == 3 else image) for image in images)
    return first == second


def _has_a_format(x: Tensor) -> bool:
    """An image has, and so has a signal of one channel, which a convolution takes as an image of one line."""
    return x.ndim in (4, 5) or (x.ndim == 3 and example_of(x.shape[1]) == 1)


def in_order(x: Tensor, order: Order) -> Tensor:
    return x if fits(x, order) else torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)


def eager_order_of(call: Node, result: Tensor) -> EagerOrder | None:
    if not is_torchs_own(call):
        return None
    return _rule_for(name_of(call), function_of(call), *map_arg((call.args, call.kwargs), told), result)


def eager_order_of_operator(op: OpOverload, args: Any, kwargs: Any, result: Tensor) -> Order | None:
    """For its first result."""
    name = op.overloadpacket.__name__
    function: Any = op
    if op.namespace != "aten" or not makes_new_memory(op):
        return None
    if name == "index":
        name, function = "getitem", operator.getitem
        args = args[0], tuple(slice(None) if index is None else index for index in args[1])
    rule = _rule_for(name, function, args, kwargs, result)
    return rule and rule(result, args, kwargs)


def _rule_for(name: str, function: Any, args: Any, kwargs: Any, result: Tensor) -> EagerOrder | None:
    if (first := _first(args, kwargs)) is None or (name == "getitem" and not isinstance(first, Tensor)):
        return None
    if name.endswith("_backward") and name.startswith(_GRADIENTS_OF_IMAGES):
        layout = _true_layout
    elif is_plain_traced(first) and _keeps_the_format(name, first, args, kwargs):
        return rolled_order if name == "roll" else _kept_format
    elif name in CONVOLUTIONS and _may_lose_channels_last(args, kwargs) and not is_known_contiguous(result):
        layout = _true_layout  # the sizes and the device decide which of ATen's kernels runs
    elif name in _LIKE_POINTWISE or is_pointwise(name):
        layout = _small_layout
    else:
        return None
    return lambda result, args, kwargs: _tried(function, args, kwargs, layout)


def _first(args: Sequence[Any], kwargs: Any) -> Any:
    return args[0] if args else kwargs.get("input", kwargs.get("self"))


def _may_lose_channels_last(args: Any, kwargs: Any) -> bool:
    """ATen makes the operands dense and judges their format again, which one element a row or group does not show."""
    x, weight = _first(args, kwargs), args[1] if len(args) > 1 else kwargs["weight"]
    is_doubtful = {*_sizes(weight)[1:]} == {1} or {*_sizes(x)[2:]} == {1}
    # A trial of a weight with gaps could leave cuDNN a wrong plan. There such a weight keeps the traced format.
    return is_doubtful and (x.is_cpu or is_known_contiguous(weight))


def _keeps_the_format(name: str, x: Tensor, args: Any, kwargs: Any) -> bool:
    arguments = [*args[1:], *kwargs.values()]
    words = {word for word in arguments if isinstance(word, str)}
    if name.startswith(("interpolate", "upsample")):
        return "area" not in words
    if name == "pad" and words & {"reflect", "replicate"}:
        widths = next((x for x in arguments if isinstance(x, list | tuple)), ())
        return x.is_cpu and len(widths) == 2 * (x.ndim - 2)
    if name == "roll" and len(args) < 3 and not kwargs.get("dims"):
        return False
    return x.is_cpu and name in _KEEP_THE_FORMAT_ON_A_CPU


def _kept_format(result: Tensor, args: Any, kwargs: Any) -> Order:
    return format_of(0)(result, [_with_a_batch(_first(args, kwargs))])


def rolled_order(result: Tensor, args: Any, kwargs: Any) -> Order | None:
    """Eager joins two slices, and one that is empty or narrow may not count as channels-last."""
    if not is_channels_last(_with_a_batch(_first(args, kwargs))):
        return None
    named = dict(zip(("input", "shifts", "dims"), args)) | kwargs
    _guard_the_slices(_first(args, kwargs), named["shifts"], named["dims"])
    return _tried(torch.roll, args, kwargs, _true_layout) or _kept_format(result, args, kwargs)


def is_ordered_by_data(call: Node) -> bool:
    """Whether it is a roll for which no guard can decide `rolled_order`."""
    if name_of(call) != "roll" or not is_torchs_own(call):
        return False
    args, kwargs = map_arg((call.args, call.kwargs), told)
    x = _first(args, kwargs)
    numbers = (n for n in map(told, call.all_input_nodes) if n is not x)
    if not any(isinstance(n, Tensor) or is_read_from_data(n) for n in numbers):
        return False
    may_keep = is_transformed(x) or (is_plain_traced(x) and is_channels_last(_with_a_batch(x)))
    return may_keep and _keeps_the_format("roll", x, args, kwargs)


def _guard_the_slices(x: Tensor, shifts: Any, dims: Any) -> None:
    """A trial holds only for the shifts and sizes at which the same slices of a roll are empty or narrow."""
    shifts, dims = (each if isinstance(each, list | tuple) else [each] for each in (shifts, dims))
    for shift, dim in zip(shifts, dims):
        if isinstance(shift, Tensor) or not example_of(size := x.shape[dim]):
            continue
        if not any(statically_known_true(n > 0) and statically_known_true(n < size) for n in (shift, -shift)):
            guard_or_false(shift % size == 0)
        if dim % x.ndim and sum(n != 1 for n in _sizes(x)[1:]) == 1:  # a slice could be a single element
            guard_or_false((shift % size == 1) | (shift % size == size - 1))


def _with_a_batch(x: Tensor) -> Tensor:
    """A batch that a mask selects has the format that it would have at any size."""
    sizes, strides = _true_layout(x)
    if sizes[:1] != [None] or None in (*sizes[1:], *strides):
        return x
    with plain_eager():
        return torch.empty_strided([_SMALL, *sizes[1:]], strides, device="meta")


def _tried(function: Callable[..., Any], args: Any, kwargs: Any, layout: Callable[[Tensor], _Layout]) -> Order | None:
    """The order of the result for real operands, each with the `layout` of a traced one."""
    tensors: list[Tensor] = []
    map_aggregate((args, kwargs), lambda x: tensors.append(x) if isinstance(x, Tensor) else None)
    is_subscript = function is operator.getitem
    # The strides of dimensions of one element decide the order of an indexed result, and an image's format.
    telling = [x for x in tensors if x.dtype in _INDICES or _has_a_format(x)]
    has_odd_strides = any(order_of(x) != tuple(range(x.ndim)) for x in telling)
    is_doubtful = has_odd_strides or (is_subscript and any(1 in _sizes(x) for x in tensors))
    if all(map(is_known_contiguous, tensors)) and not is_doubtful:
        return None
    if any(None in (*_sizes(x), order_of(x)) or x.ndim > 8 for x in tensors):
        return None
    operands = {id(x): x for x in tensors}
    if is_subscript and isinstance(args[1], tuple):
        operands[id(args[0])] = _sliced(*args)
        args = args[0], tuple(map(_within_reach, args[1]))
    if layout is _small_layout and any(map(_sizes_break_a_tie, operands.values())):
        layout = partial(_small_layout, ranked=sorted({n for x in operands.values() for n in _sizes(x) if n > 1}))
    layouts = {key: (layout(x), x.dtype) for key, x in operands.items()}

    def stand_in(x: Any, common: torch.dtype | None) -> Any:
        if not isinstance(x, Tensor):
            return 1 if example_of(x) is None and isinstance(x, torch.SymInt | torch.SymFloat) else example_of(x)
        (shape, strides), dtype = layouts[id(x)][0], common or layouts[id(x)][1]
        reach = 1 + sum(n * step for n, step in zip(shape, strides))
        device = x.device if layout is _true_layout else "cpu"
        return torch.full((reach,), int(not is_subscript), dtype=dtype, device=device).as_strided(shape, strides)

    # A CPU promotes an operand by a copy, in which an expanded dimension gets a place. A GPU makes no copy.
    is_expanded = len(tensors) > 1 and any(0 in strides for (_, strides), _ in layouts.values())
    copies_less = is_expanded and layout is not _true_layout and not is_subscript and any(x.is_cuda for x in tensors)
    for common in (torch.float32, torch.int64, None) if copies_less else (None,):
        # A call that fails here is one that a CPU lacks or that eager refuses, and keeps the traced layout.
        with plain_eager(), torch.random.fork_rng([]), contextlib.suppress(RuntimeError, IndexError, ValueError):
            small_args, small_kwargs = map_aggregate((args, kwargs), partial(stand_in, common=common))
            result = function(*small_args, **small_kwargs)
            return order_of(result[0] if isinstance(result, tuple) else result)
    return None


def _sizes(x: Tensor) -> list[Any]:
    return list(map(example_of, x.shape))


def _sizes_break_a_tie(x: Tensor) -> bool:
    """Of two dimensions with one stride, as in overlapping windows, eager puts a shorter first one inside."""
    long = [(size, stride) for size, stride in zip(*_true_layout(x)) if size > 1 and stride]
    return any(m < n and a == b for (m, a), (n, b) in itertools.combinations(long, 2))


def _sliced(x: Tensor, subscript: tuple[Any, ...]) -> Tensor:
    """With the layout that the slices alone leave."""
    slices: list[Any] = []
    for index in subscript:
        if isinstance(index, slice):
            parts = index.start, index.stop, index.step
            slices.append(slice(*(None if isinstance(n, Tensor) else example_of(n) for n in parts)))
        elif index is Ellipsis:
            slices.append(index)
        elif not (index is None or isinstance(index, bool)):
            slices += [slice(None)] * (index.ndim if isinstance(index, Tensor) and index.dtype == torch.bool else 1)
    with plain_eager():
        return torch.empty_strided(*_true_layout(x), device="meta")[tuple(slices)]


def _within_reach(index: Any) -> Any:
    if isinstance(index, slice):
        return slice(None)
    return 0 if isinstance(index, int | torch.SymInt) and not isinstance(index, bool) else index


def _true_layout(x: Tensor) -> _Layout:
    return _sizes(x), list(map(example_of, x.stride()))


def _small_layout(x: Tensor, ranked: Sequence[int] = ()) -> _Layout:
    """Sizes and strides with the same order, ties, zeros and gaps. Of the sizes, only the `ranked` stay apart."""

    def shrunk(size: int) -> int:
        return size if size < 2 else _SMALL + bisect_left(ranked, size)

    sizes, strides = _true_layout(x)
    small = {0: 0}
    extent = small_extent = 1
    for stride, size in sorted(zip(strides, sizes)):
        if stride not in small:
            least = max(small.values()) + 1
            small[stride] = least if stride < extent else max(least, small_extent + (stride > extent))
        if stride and size > 1:
            extent, small_extent = stride * size, small[stride] * shrunk(size)
    return list(map(shrunk, sizes)), [small[stride] for stride in strides]
