"""Settles the layout of results that torch traces with other strides than eager's, in a graph of Dynamo's.

Dynamo has put the traced answers of `stride()` into the program. So in a program which may have asked, the memory that
`as_strided` or an opaque operator reads gets the layout that was traced. All other results get eager's.
"""

import contextlib
import itertools
import operator
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate, map_arg

from stridewise_decomp._torch import (
    example_of,
    is_channels_last,
    is_higher_order,
    is_known_contiguous,
    is_plain_fake,
    may_have_read_strides,
    plain_eager,
    was_written,
)
from stridewise_decomp.aliases import written_by
from stridewise_decomp.calls import CONVOLUTIONS, is_pointwise, is_torchs_own, name_of, pass_through, storages_of, told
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
_KEEP_THE_FORMAT_ON_A_CPU = {
    *("roll", "channel_shuffle", "group_norm", "batch_norm"),
    *("reflection_pad2d", "reflection_pad3d", "replication_pad2d", "replication_pad3d"),
}
_CHANGE_STRIDES_IN_PLACE = {"t_", "transpose_", "swapaxes_", "swapdims_", "as_strided_", "set_", "resize_"}
_NEVER_COPY = {"view", "view_as", "_unsafe_view", "view_as_complex"}
_INDICES = torch.int64, torch.int32
_SMALL = 3


def settle_strides(module: GraphModule, *, keep_traced: bool = False) -> None:
    """The results of a subgraph keep the traced layout, since the rest was traced with it.

    With `keep_traced` the graph's own do too, as those of a piece must if its program may have read their strides.
    """
    was_told = keep_traced or may_have_read_strides()
    for part in module.modules():
        if isinstance(part, GraphModule) and _settle(part, keep_traced or part is not module, was_told):
            part.recompile()


def _settle(module: GraphModule, keep_traced: bool, was_told: bool) -> bool:
    nodes = list(module.graph.nodes)
    readers = [node for node in nodes if (was_told and _sees_layout(node)) or (keep_traced and node.op == "output")]
    addressed = {storage for node in readers for x in node.all_input_nodes for storage in storages_of(x)}
    # A view of memory that is written must stay a view, which it can only in the layout that it was traced with.
    written = {storage for node in nodes for x in written_by(node) for storage in storages_of(x)}
    addressed |= written & {storage for node in filter(_is_view_call, nodes) for storage in storages_of(node)}
    moved = {s for node in nodes if name_of(node) in _CHANGE_STRIDES_IN_PLACE for s in storages_of(node)}
    makers = set(_makers(nodes))
    departs = False  # once one result departs from what was told, so may all that follow
    for node in nodes:
        if departs and _is_view_call(node):
            _view_or_copy(node)
        if node not in makers or (order := _order_of(value := told(node))) is None:
            continue
        if eager_order := _eager_order_of(node):
            departs = departs or _departs(node)
            if departs:
                node = pass_through(node, _laying_out(eager_order), node.args, node.kwargs)
        if value.untyped_storage() in addressed - moved:
            conformed = pass_through(node, _in_order, order)
            if not keep_traced:
                _spare_the_caller(node, conformed)
    return len(module.graph.nodes) > len(nodes)


def views_after_a_departure(module: GraphModule) -> set[Node]:
    """In a piece, Dynamo would trace these from operands in eager's layout, by fake kernels, and might refuse them."""
    nodes = list(module.graph.nodes)
    first = next(filter(_departs, _makers(nodes)), None)
    return {node for node in nodes if first is not None and node > first and name_of(node) in _NEVER_COPY}


def _departs(maker: Node) -> bool:
    """Whether eager gives its result another order than was traced, for the operands that were traced."""
    value, eager_order = told(maker), _eager_order_of(maker)
    if eager_order is None or _order_of(value) is None:
        return False
    return not _fits(value, eager_order(value, *map_arg((maker.args, maker.kwargs), told)))


def _makers(nodes: list[Node]) -> Iterator[Node]:
    """The calls that give a plain tensor in new memory. One of several results is made where it is taken."""
    seen: set[object] = set()
    for node in nodes:
        if is_plain_fake(value := told(node)) and value.untyped_storage() not in seen:
            seen.add(value.untyped_storage())
            if node.op in ("call_function", "call_method"):
                yield node


def _sees_layout(node: Node) -> bool:
    if node.op not in ("call_function", "call_method"):
        return False
    if is_higher_order(node.target):
        attributes = (getattr(node.graph.owning_module, str(x.target), None) for x in node.all_input_nodes)
        bodies = [x for x in attributes if isinstance(x, GraphModule)]
        return not bodies or any(_sees_layout(inner) for body in bodies for inner in body.graph.nodes)
    is_operator = (getattr(node.target, "__module__", None) or "").startswith("torch._ops")
    return "as_strided" in name_of(node) or (is_operator and not is_torchs_own(node))


def _is_view_call(node: Node) -> bool:
    return node.op == "call_method" and node.target in ("view", "view_as")


def _view_or_copy(view: Node) -> None:
    """The program may have skipped a `contiguous()` on the word of `is_contiguous()`."""
    source, result = told(view.args[0]), told(view)
    takes_dtype = any(isinstance(x, torch.dtype) for x in (*view.args, *view.kwargs.values()))
    if is_plain_fake(source) and is_plain_fake(result) and not takes_dtype and not view.kwargs:
        view.target = "reshape" if view.target == "view" else "reshape_as"


def _spare_the_caller(original: Node, conformed: Node) -> None:
    """Return the tensor in eager's layout, unless it must stay in one memory with its copy."""
    output = original.graph.output_node()
    sharers = [x for x in output.all_input_nodes if storages_of(x) & storages_of(original)]
    if sharers == [conformed] and not was_written(told(original)):
        output.replace_input_with(conformed, original)


# Orders


def _order_of(x: Tensor) -> Order | None:
    """At the sizes that were traced. None if it depends on data."""
    strides, sizes = list(map(example_of, x.stride())), _sizes(x)
    return None if None in strides else tuple(sorted(range(x.ndim), key=lambda dim: (-strides[dim], sizes[dim] == 1)))


def _fits(x: Tensor, order: Order | None) -> bool:
    if order is None or len(order) != x.ndim or (own := _order_of(x)) is None or 0 in map(example_of, x.shape):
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


def _in_order(x: Tensor, order: Order) -> Tensor:
    return x if _fits(x, order) else torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)


def _laying_out(eager_order: EagerOrder) -> Callable[..., Tensor]:
    def in_eager_order(result: Tensor, args: Any, kwargs: Any) -> Tensor:
        order = eager_order(result, args, kwargs)
        return result if order is None else _in_order(result, order)

    return in_eager_order


# What eager does


def _eager_order_of(call: Node) -> EagerOrder | None:
    if not is_torchs_own(call) or not call.args:
        return None
    name, first = name_of(call), told(call.args[0])
    if name == "getitem" and not isinstance(first, Tensor):
        return None
    if is_plain_fake(first) and _keeps_the_format(name, call, first):
        return _rolled_order if name == "roll" else _kept_format
    if name in CONVOLUTIONS and _may_lose_channels_last(call):
        layout = _true_layout  # the sizes and the device decide which of ATen's kernels runs
    elif name in _LIKE_POINTWISE or is_pointwise(name):
        layout = _small_layout
    else:
        return None
    function = getattr(Tensor, call.target) if isinstance(call.target, str) else call.target
    return lambda result, args, kwargs: _tried(function, args, kwargs, layout)


def _may_lose_channels_last(convolution: Node) -> bool:
    """ATen makes the operands dense and judges their format again, which one element a row or group does not show."""
    x, weight = map(told, (*convolution.args, convolution.kwargs.get("weight"))[:2])
    is_doubtful = {*_sizes(weight)[1:]} == {1} or {*_sizes(x)[2:]} == {1}
    # A trial of a weight with gaps could leave cuDNN a wrong plan. There such a weight keeps the traced format.
    return is_doubtful and (x.is_cpu or is_known_contiguous(weight)) and not is_known_contiguous(told(convolution))


def _keeps_the_format(name: str, call: Node, x: Tensor) -> bool:
    arguments = [*call.args[1:], *call.kwargs.values()]
    words = {word for word in arguments if isinstance(word, str)}
    if name.startswith(("interpolate", "upsample")):
        return "area" not in words
    if name == "pad" and words & {"reflect", "replicate"}:
        widths = next((x for x in arguments if isinstance(x, list | tuple)), ())
        return x.is_cpu and len(widths) == 2 * (x.ndim - 2)
    if name == "roll" and len(call.args) < 3 and not call.kwargs.get("dims"):
        return False
    return x.is_cpu and name in _KEEP_THE_FORMAT_ON_A_CPU


def _kept_format(result: Tensor, args: Any, kwargs: Any) -> Order:
    return format_of(0)(result, [_with_a_batch(args[0])])


def _rolled_order(result: Tensor, args: Any, kwargs: Any) -> Order | None:
    return _kept_format(result, args, kwargs) if is_channels_last(_with_a_batch(args[0])) else None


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
    has_odd_strides = any(_order_of(x) != tuple(range(x.ndim)) for x in telling)
    is_doubtful = has_odd_strides or (is_subscript and any(1 in _sizes(x) for x in tensors))
    if all(map(is_known_contiguous, tensors)) and not is_doubtful:
        return None
    if any(None in (*_sizes(x), _order_of(x)) or x.ndim > 8 for x in tensors):
        return None
    if layout is _small_layout and not is_subscript and any(map(_sizes_break_a_tie, tensors)):
        layout = partial(_small_layout, ranked=sorted({n for x in tensors for n in _sizes(x) if n > 1}))
    layouts = {id(x): (layout(x), x.dtype) for x in tensors}
    if is_subscript and isinstance(args[1], tuple):
        layouts[id(args[0])] = layout(_sliced(*args)), args[0].dtype
        args = args[0], tuple(map(_within_reach, args[1]))

    def stand_in(x: Any, common: torch.dtype | None) -> Any:
        if not isinstance(x, Tensor):
            return example_of(x)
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
            return _order_of(function(*small_args, **small_kwargs))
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
