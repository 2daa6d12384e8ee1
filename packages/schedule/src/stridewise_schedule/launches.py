"""Turns a nest into a kernel that names nothing of its program, so that equal layers compile once."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import is_
from typing import Any

from stridewise_ir import (
    Anchor,
    AnchorValue,
    Axis,
    Buffer,
    DType,
    Index,
    Indirect,
    Kernel,
    Launch,
    Load,
    Matmul,
    Pointer,
    Scalar,
    Sort,
    Store,
    Symbol,
    Target,
    Tile,
    View,
    axes_for,
    hint,
    is_nonnegative,
    load,
    product,
    rebound,
    rewrite,
    rewrite_stores,
    roots_of,
    smaller,
    terms,
    total,
    volume,
    walk,
)

from .loops import arrange
from .nests import Nest, buffer_of
from .products import Anchored
from .splitting import split

_PLUMBING = {"to_copy", "clone", "copy", "convert_element_type", "restride", "full", "scalar_tensor"}
_MATMULS = {"mm", "bmm", "addmm", "baddbmm", "int_mm", "out_dtype"}
_ARITHMETIC = {"add", "sub", "mul", "div", "neg", "where", "reciprocal"}


def launches(nest: Nest, target: Target, refusals: Mapping[Buffer, str]) -> Iterator[Launch]:
    for part in [nest] if nest.is_anchored else split(arrange(nest), target.traits):
        launch = _with_workspace(_launch(part), target)
        yield replace(launch, boundaries=tuple((b.name, str(refusals[b])) for b in part.reads if b in refusals))


def sorting_launch(step: Sort, target: Target) -> Launch:
    keys, order = step.keys, step.order
    rows, wanted, length = axes_for([product(keys.shape[:-1]), order.shape[-1], keys.shape[-1]])
    kernel, numbers = without_names(
        Kernel((rows, wanted), (length,), (), (Pointer(0, keys.dtype), Pointer(1, order.dtype)))
    )
    kernel, row = replace(kernel, sorts=True, name="sort"), (_start(keys.whole, 0), _start(order.whole, 0), *numbers)
    launch = Launch(kernel, keys.device, (row,), (keys,), (order,), keys.nbytes + order.nbytes, origins=step.origins)
    return _with_workspace(launch, target)


def _launch(nest: Nest) -> Launch:
    anchor, views = _anchor(nest.anchor) if nest.anchor else (None, [])
    offsets = _offsets(nest)
    pointers = {source: Pointer(len(views) + n, source.dtype) for n, source in enumerate(offsets)}

    def relative_load(node: Any) -> Any:
        if not isinstance(node, Load):
            return node
        return load(pointers[node.source], [node.address - offsets[node.source]], node.mask)

    stores = tuple(
        replace(store, target=pointers[store.target], indices=(store.address - offsets[store.target],))
        for store in rewrite_stores(nest.stores, rule=relative_load)
    )
    parameters = (*(tile.pointer for tile in _tiles(anchor)), *pointers.values())
    named = Kernel(nest.outer, nest.inner, stores, parameters, serial=nest.serial, limit=nest.limit, head=anchor)
    kernel, numbers = without_names(named)
    starts = [_start(view, view.offset) for view in views] + [_start(*pair) for pair in offsets.items()]
    kernel, row = replace(kernel, name=_name(nest)), (*starts, *numbers)
    return Launch(kernel, nest.device, (row,), nest.reads, nest.writes, _bytes_moved(nest), origins=nest.origins)


def _anchor(step: Anchored) -> tuple[Anchor, list[View]]:
    """The anchor of a product's kernel, and the view that each of its tiles points to."""
    operands = step.product.operands
    tiles = [Tile(Pointer(n, x.dtype), x.shape, x.steps) for n, x in enumerate(operands)]
    if step.block:
        tiles[1] = replace(tiles[1], strides=(0,) * len(tiles[1].shape), block=step.block)
    assert not isinstance(step.product.form, Matmul)
    return Anchor(step.product.form, tuple(tiles)), list(step.operands)


def _tiles(anchor: Anchor | None) -> list[Tile]:
    return list(anchor.operands) if anchor else []


def without_names(kernel: Kernel) -> tuple[Kernel, list[Symbol | Scalar]]:
    """The kernel with its axes and numbers named by position, and the program's numbers that it takes."""
    axes = (*kernel.outer, *([] if kernel.serial is None else [kernel.serial]), *kernel.inner)
    extents = [axis.extent for axis in axes]
    layouts = [n for tile in _tiles(kernel.head) for n in tile.shape + tile.strides]
    nodes = walk([*extents, *layouts, kernel.limit, *roots_of(kernel.stores)])
    numbers = [node for node in nodes if isinstance(node, Symbol | Scalar)]
    names: dict[Any, Any] = {number: _anonymous(number, n) for n, number in enumerate(numbers)}
    names |= {axis: Axis(n, extent) for n, (axis, extent) in enumerate(zip(axes, rewrite(extents, names)))}

    def renamed(items: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(rewrite(items, names))

    def renamed_tile(tile: Tile) -> Tile:
        return replace(tile, shape=renamed(tile.shape), strides=renamed(tile.strides))

    def rebind(node: Any) -> Any:
        return AnchorValue(renamed(node.at), node.dtype) if isinstance(node, AnchorValue) else rebound(node, names)

    if anchor := kernel.head:
        anchor = Anchor(anchor.form, tuple(map(renamed_tile, anchor.operands)))
    serial, limit = renamed([kernel.serial, kernel.limit])
    stores = rewrite_stores(kernel.stores, names, rebind)
    outer, inner = renamed(kernel.outer), renamed(kernel.inner)
    return Kernel(outer, inner, stores, kernel.pointers, renamed(numbers), serial, limit, anchor), numbers


def _start(view: View, offset: Index) -> View:
    return View(view.buffer, (), (), offset, view.dtype)


def _offsets(nest: Nest) -> dict[Any, Index]:
    """For each buffer, the part of its addresses that goes into the pointer: slices then share a kernel."""
    addresses: defaultdict[Any, list[Index]] = defaultdict(list)
    for access in nest.accesses:
        addresses[access.source if isinstance(access, Load) else access.target].append(access.address)
    offsets = {}
    for source, found in addresses.items():
        starts = [
            total(product([n, *atoms]) for atoms, n in terms(a) if not any(x.varies for x in atoms)) for a in found
        ]
        start = min(starts, key=hint)
        inside = hint(start) >= 0 and all(is_nonnegative(address - start) for address in found)
        offsets[source] = start if inside else 0
    return offsets


def _anonymous(number: Symbol | Scalar, position: int) -> Symbol | Scalar:
    if isinstance(number, Scalar):
        return Scalar(f"n{position}", number.dtype)
    power_of_two = 1 << max(number.hint - 1, 0).bit_length()
    return Symbol(f"n{position}", number.low, number.high, power_of_two)


def _bytes_moved(nest: Nest) -> Index:
    blocks = () if nest.serial is None else (nest.serial,)
    moved: dict[tuple[Buffer, bool], Index] = {}
    for access in nest.accesses:
        key = buffer_of(access), isinstance(access, Store)
        nbytes = _elements(access, [a for a in nest.axes + blocks if a in access.axes]) * key[0].dtype.itemsize
        moved[key] = min(moved.get(key, 0) + nbytes, key[0].nbytes, key=hint)
    for view in nest.anchor.operands if nest.anchor else ():
        moved[view.buffer, False] = min(product(view.shape) * view.dtype.itemsize, view.buffer.nbytes, key=hint)
    return total(moved.values())


def _elements(access: Load | Store, axes: Sequence[Axis]) -> Index:
    """However many turns the loops take, a computed index has no more values than its bound."""
    count = volume(axes)
    for index in (node for node in walk([access.address]) if isinstance(node, Indirect)):
        beside = set(walk([access.address], partial(is_, index)))
        count = smaller(count, index.bound * volume(axis for axis in axes if axis in beside))
    return count


def _name(nest: Nest) -> str:
    """Up to three of the operators, the most telling ones. Those that make a contraction's operands are left out."""
    words = [re.sub(r"\W", "_", (o.operator.replace("::", ".").split(".") * 2)[1]).strip("_") for o in nest.origins]
    words = [re.sub(r"native_|_legit.*|_with_indices|_for_cpu|scaled_dot_product_", "", word) for word in words]
    words = list(dict.fromkeys(word for word in words if word.isascii() and word.isidentifier()))
    if nest.attends:
        return "attention" if nest.attention.is_forward else "attention_backward"
    if nest.contractions:
        words = words[next((at for at, word in enumerate(words) if word in _MATMULS), 0) :]
    best = sorted(words, key=lambda word: (word in _PLUMBING, word in _ARITHMETIC))[:3]
    return "_".join(word for word in words if word in best) or "copy"


def _with_workspace(launch: Launch, target: Target) -> Launch:
    kernel, [row] = launch.kernel, launch.rows
    count = len(kernel.pointers)
    [nbytes] = rewrite([target.workspace(kernel)], dict(zip(kernel.numbers, row[count:])))
    if nbytes == 0:
        return launch
    scratch = Buffer(f"{launch.writes[0].name}_scratch", DType.UINT8, (nbytes,), (1,), launch.device)
    pointer = Pointer(count, DType.UINT8)
    kernel = replace(kernel, pointers=(*kernel.pointers, pointer), workspace=pointer)
    row = (*row[:count], _start(scratch.whole, 0), *row[count:])
    return replace(launch, kernel=kernel, rows=(row,), writes=(*launch.writes, scratch))


def of_any_length(launch: Launch) -> Launch | None:
    """The launch as one run of a batched kernel, whose length is an argument. None if it cannot be one."""
    kernel, [row] = launch.kernel, launch.rows
    if kernel.inner or kernel.head or kernel.workspace is not None or len(kernel.outer) > 1:
        return None
    if not kernel.outer:
        return replace(launch, kernel=replace(kernel, batched=True))
    [axis] = kernel.outer
    if not isinstance(axis.extent, int):
        return None
    length = Symbol(f"n{len(kernel.numbers)}", 0, None, 1 << 16)
    free = Axis(0, length)
    stores = rewrite_stores(kernel.stores, {axis: free})
    kernel = replace(kernel, outer=(free,), stores=stores, numbers=(*kernel.numbers, length), batched=True)
    return replace(launch, kernel=kernel, rows=((*row, axis.extent),))
