"""Turns a nest into a kernel that names nothing of its program, so that equal layers compile once."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from stridewise_ir import (
    Axis,
    Buffer,
    DType,
    Head,
    HeadValue,
    Index,
    Kernel,
    Launch,
    Load,
    Origin,
    Pointer,
    Reduce,
    Scalar,
    Scan,
    Store,
    Symbol,
    Target,
    Tile,
    View,
    hint,
    is_nonnegative,
    load,
    product,
    rewrite,
    rewrite_stores,
    terms,
    total,
    volume,
    walk,
)

from .loops import arrange
from .nests import Nest, buffer_of
from .splitting import split

_PLUMBING = {"to_copy", "clone", "copy", "convert_element_type", "restride", "full", "scalar_tensor"}
_ARITHMETIC = {"add", "sub", "mul", "div", "neg", "where", "reciprocal"}


def launches(nest: Nest, target: Target, refusals: Mapping[Buffer, str]) -> Iterator[Launch]:
    for part in split(arrange(nest), target.traits):
        launch = _with_workspace(_launch(part), target)
        yield replace(launch, boundaries=tuple((b.name, str(refusals[b])) for b in part.reads if b in refusals))


def _launch(nest: Nest) -> Launch:
    offsets = _offsets(nest)
    operands = [*nest.head.operands, nest.head.product.statistics] if nest.head else []
    views = [view for view in operands if view is not None]
    pointers = {source: Pointer(len(views) + n, source.dtype) for n, source in enumerate(offsets)}

    def relative(access: Any, source: Any) -> tuple[Pointer, tuple[Index]]:
        return pointers[source], (access.address - offsets[source],)

    stores = rewrite_stores(
        nest.stores, rule=lambda n: load(*relative(n, n.source), n.mask) if isinstance(n, Load) else n
    )
    stores = tuple(replace(s, target=relative(s, s.target)[0], indices=relative(s, s.target)[1]) for s in stores)

    axes = (*nest.outer, *([] if nest.serial is None else [nest.serial]), *nest.inner)
    layouts = [(view.shape, view.steps) for view in (nest.head.product.operands if nest.head else ())]
    layouts += [(view.shape, view.steps) for view in views[len(layouts) :]]
    if nest.head and nest.head.panel:
        layouts[1] = layouts[1][0], (0,) * len(layouts[1][0])
    sizes = [
        *(axis.extent for axis in axes),
        *(n for layout in layouts for sizes in layout for n in sizes),
        nest.limit,
    ]
    numbers = [n for n in walk([*sizes, *(r for s in stores for r in s.roots)]) if isinstance(n, Symbol | Scalar)]
    names: dict[Any, Any] = {number: _anonymous(number, n) for n, number in enumerate(numbers)}
    extents = rewrite([axis.extent for axis in axes], names)
    names |= {axis: Axis(n, extent) for n, (axis, extent) in enumerate(zip(axes, extents))}

    def renamed(items: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(rewrite(items, names))

    def rebind(node: Any) -> Any:
        if isinstance(node, Reduce | Scan):
            return type(node)(node.op, renamed(node.over), node.body)
        return HeadValue(renamed(node.at), node.dtype) if isinstance(node, HeadValue) else node

    tiles = [
        Tile(Pointer(n, view.dtype), renamed(shape), renamed(strides))
        for n, (view, (shape, strides)) in enumerate(zip(views, layouts))
    ]
    head = None
    if nest.head:
        count = len(nest.head.operands)
        tiles[1] = replace(tiles[1], panel=nest.head.panel)
        head = Head(nest.head.product.form, tuple(tiles[:count]), *tiles[count:])
    kernel = Kernel(
        outer=renamed(nest.outer),
        inner=renamed(nest.inner),
        stores=rewrite_stores(stores, names, rebind),
        pointers=(*(tile.pointer for tile in tiles), *pointers.values()),
        numbers=renamed(numbers),
        serial=names.get(nest.serial),
        limit=renamed([nest.limit])[0],
        head=head,
        name=_name(nest.origins),
    )
    starts = [_start(view, view.offset) for view in views] + [_start(*pair) for pair in offsets.items()]
    row = (*starts, *numbers)
    return Launch(kernel, nest.device, (row,), nest.reads, nest.writes, _bytes_moved(nest), origins=nest.origins)


def _start(view: View, offset: Index) -> View:
    return View(view.buffer, (), (), offset, view.dtype)


def _offsets(nest: Nest) -> dict[View, Index]:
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
    return Symbol(f"n{position}", number.low, number.high, _round_up(number.hint))


def _round_up(typical: int) -> int:
    return 1 << max(typical - 1, 0).bit_length()


def _bytes_moved(nest: Nest) -> Index:
    blocks = () if nest.serial is None else (nest.serial,)
    moved: dict[tuple[Buffer, bool], Index] = {}
    for access in nest.accesses:
        key = buffer_of(access), isinstance(access, Store)
        nbytes = volume(a for a in nest.axes + blocks if a in access.axes) * key[0].dtype.itemsize
        moved[key] = min(moved.get(key, 0) + nbytes, key[0].nbytes, key=hint)
    for view in nest.head.operands if nest.head else ():
        moved[view.buffer, False] = min(product(view.shape) * view.dtype.itemsize, view.buffer.nbytes, key=hint)
    return total(moved.values())


def _name(origins: Sequence[Origin]) -> str:
    """Up to three of the operators, the most telling ones."""
    words = [re.sub(r"\W", "_", (o.operator.replace("::", ".").split(".") * 2)[1]).strip("_") for o in origins]
    words = [re.sub(r"native_|_legit.*|_with_indices|_for_cpu|scaled_dot_product_", "", word) for word in words]
    words = list(dict.fromkeys(word for word in words if word.isascii() and word.isidentifier()))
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
