"""Rewrites steps when a buffer is replaced by another of the same shape or of a larger one, or by a view."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from stridewise_ir import (
    Assert,
    Attend,
    Bind,
    Buffer,
    Call,
    Compute,
    Index,
    Load,
    Origin,
    Product,
    Program,
    Sort,
    Step,
    Store,
    View,
    as_affine,
    axes_for,
    exact_quotient,
    is_dense,
    leaves,
    load,
    map_leaves,
    positions,
    rewrite_stores,
)

from .usage import Usage

Moves = Mapping[Buffer, Buffer | View]
_S = TypeVar("_S", bound=Step)


@dataclass(frozen=True, eq=False)
class Relayout(Compute):
    """A copy that is made for the sake of its strides, and so is never inlined."""


def copy_step(target: Buffer, source: View, origins: tuple[Origin, ...] = ()) -> Compute:
    axes = axes_for(source.shape)
    at = positions(axes)
    return Compute(axes, Store(target.whole, at, load(source, at).to(target.dtype)), origins=origins)


def _place(new: Buffer | View) -> View:
    return new.whole if isinstance(new, Buffer) else new


def _shifted(view: View, place: View) -> View | None:
    """The same elements there, if they keep their strides."""
    offset = exact_quotient(place.offset * place.dtype.itemsize, view.dtype.itemsize)
    if place.strides != view.buffer.strides or offset is None:
        return None
    return View(place.buffer, view.shape, view.strides, view.offset + offset, view.dtype)


def moved_view(view: View, new: Buffer | View) -> View | None:
    """The same elements in `new`, or None if no strides reach them."""
    place = _place(new)
    if view is view.buffer.whole:
        return View(place.buffer, view.shape, place.strides, place.offset, place.dtype)
    if (shifted := _shifted(view, place)) is not None:
        return shifted
    if view.dtype is not place.dtype:
        return None
    axes = axes_for(view.shape)
    if (affine := as_affine(place.address(view.coordinates(positions(axes))), axes)) is None:
        return None
    strides = tuple(old if n == 1 else stride for n, old, stride in zip(view.shape, view.strides, affine[1]))
    return View(place.buffer, view.shape, strides, affine[0], view.dtype)


def views_of(step: Step, buffer: Buffer) -> Iterator[View]:
    found: list[Any]
    if isinstance(step, Compute):
        found = [step.store.target, *(node.source for node in step.nodes if isinstance(node, Load))]
    elif isinstance(step, Attend):
        attention = step.attention
        found = [*(x.target for x in attention.stores), *(x.source for x in attention.nodes if isinstance(x, Load))]
    elif isinstance(step, Call):
        found = [step.args, dict(step.kwargs)]
    else:
        assert isinstance(step, Product)
        found = [step.operands, step.result, step.bias, step.library.args, dict(step.library.kwargs)]
    return (view for view in leaves(found) if isinstance(view, View) and view.buffer is buffer)


def can_move(step: Step, old: Buffer, new: Buffer | View) -> bool:
    """Whether the step works just as well on `new`. Only kernels and products take other strides."""
    place = _place(new)
    if old.strides == place.strides and place is place.buffer.whole:
        return True
    if not isinstance(step, Compute | Attend | Call | Product):
        return False
    others = [view for view in views_of(step, old) if _shifted(view, place) is None]
    if isinstance(step, Compute):
        return all(view.dtype is old.dtype for view in others)
    # The operands of attention must keep their contiguous rows.
    adapts = isinstance(step, Product) or (isinstance(step, Call) and step.follows_layout)
    return all(adapts and moved_view(view, place) is not None for view in others)


def move_tree(tree: Any, moves: Moves) -> Any:
    def move(leaf: Any) -> Any:
        if isinstance(leaf, View) and leaf.buffer in moves:
            view = moved_view(leaf, moves[leaf.buffer])
            assert view is not None
            return view
        return _place(moves[leaf]).buffer if isinstance(leaf, Buffer) and leaf in moves else leaf

    return map_leaves(move, tree)


def move_step(step: _S, moves: Moves) -> _S:
    if not any(variable in moves for variable in step.uses + step.defines):
        return step
    changes: dict[str, Any] = {}
    if isinstance(step, Compute):
        changes["store"] = _move_store(step.store, moves)
    elif isinstance(step, Attend):
        changes["attention"] = replace(
            step.attention, stores=tuple(_move_store(x, moves) for x in step.attention.stores)
        )
    elif isinstance(step, Call):
        changes["kwargs"] = move_tree(dict(step.kwargs), moves)
        changes |= {name: move_tree(getattr(step, name), moves) for name in ("args", "results", "writes")}
    elif isinstance(step, Sort):
        changes = move_tree({"keys": step.keys, "order": step.order}, moves)
    elif isinstance(step, Product):
        changes["library"] = move_step(step.library, moves)
        views = ("operands", "result", "bias")
        changes |= {name: move_tree(getattr(step, name), moves) for name in views}
    else:
        assert isinstance(step, Bind | Assert)
        name = "value" if isinstance(step, Bind) else "condition"
        changes[name] = getattr(step, name).map_leaves(lambda x: move_tree(x, moves))
    return replace(step, **changes)


def _move_store(store: Store, moves: Moves) -> Store:
    def access(view: Any, indices: tuple[Index, ...]) -> tuple[View, tuple[Index, ...]]:
        new = moves.get(view.buffer)
        if new is None:
            return view, indices
        keeps_views = isinstance(new, View) or new.strides == view.buffer.strides
        if keeps_views and (moved := moved_view(view, new)) is not None:
            return moved, indices
        return _place(new), view.coordinates(indices)

    def move_load(node: Any) -> Any:
        return load(*access(node.source, node.indices), node.mask) if isinstance(node, Load) else node

    [store] = rewrite_stores([store], rule=move_load)
    target, indices = access(store.target, store.indices)
    return replace(store, target=target, indices=indices)


def moved_program(program: Program, moves: Moves) -> Program:
    if not moves:
        return program
    steps = tuple(move_step(step, moves) for step in program.steps)
    return replace(program, steps=steps, outputs=move_tree(program.outputs, moves))


def is_movable(old: Buffer, new: Buffer, usage: Usage) -> bool:
    steps = usage.writers[old] + usage.readers[old]
    return old not in usage.shared and is_dense(old.whole) and all(can_move(step, old, new) for step in steps)


def is_only_saved(old: Buffer, new: Buffer, program: Program, saved: Collection[int]) -> bool:
    """Whether the outputs in `old` are all at `saved` positions, and can be views of `new` instead."""
    outputs = ((n, x) for n, output in enumerate(program.outputs) for x in leaves(output) if isinstance(x, View))
    return all(n in saved and moved_view(view, new) is not None for n, view in outputs if view.buffer is old)
