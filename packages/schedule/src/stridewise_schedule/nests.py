"""A loop nest: a kernel in the making, whose loads and stores have flat addresses in named buffers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from stridewise_ir import (
    AnchorValue,
    Attend,
    Attention,
    Axis,
    Buffer,
    Compute,
    Contraction,
    DType,
    Expr,
    Index,
    Load,
    Node,
    Origin,
    Placement,
    Reduce,
    Scan,
    Store,
    View,
    load,
    rewrite_stores,
    roots_of,
    walk,
)

from .products import Anchored, Tiled


def flat(buffer: Buffer, dtype: DType | None = None) -> View:
    """The buffer as plain memory."""
    return View(buffer, (-1,), (1,), 0, dtype or buffer.dtype)


def put(buffer: Buffer, address: Index, value: Expr) -> Store:
    return Store(flat(buffer), (address,), value)


def buffer_of(access: Load | Store) -> Buffer:
    view = access.source if isinstance(access, Load) else access.target
    assert isinstance(view, View)
    return view.buffer


@dataclass(frozen=True, eq=False)
class Nest:
    """As a `Kernel`, but for one thing: a `Reduce` may also be over the outer axes, as a column sum beside rows."""

    outer: tuple[Axis, ...]
    inner: tuple[Axis, ...]
    stores: tuple[Store, ...]
    device: str
    origins: tuple[Origin, ...]
    anchor: Anchored | None = None
    serial: Axis | None = None
    limit: Index | None = None
    placement: Placement | None = None
    """What the target said of the contractions, if there are any."""
    attends: bool = False

    @staticmethod
    def of(step: Compute | Anchored | Attend) -> Nest:
        def flatten(node: Any) -> Any:
            if isinstance(node, Load):
                return load(flat(buffer_of(node), node.dtype), [node.address], node.mask)
            return node

        stores = rewrite_stores(step.attention.stores if isinstance(step, Attend) else [step.store], rule=flatten)
        stores = tuple(replace(x, target=flat(buffer_of(x), x.target.dtype), indices=(x.address,)) for x in stores)
        store, buffer = stores[0], buffer_of(stores[0])
        if isinstance(step, Attend):
            return Nest(step.attention.outer, step.attention.inner, stores, buffer.device, step.origins, attends=True)
        if isinstance(step, Compute):
            placement = step.placement if isinstance(step, Tiled) else None
            return Nest(step.axes, step.inner, (store,), buffer.device, step.origins, placement=placement)
        [value] = [node for node in walk([store.value]) if isinstance(node, AnchorValue)]
        return Nest(value.at, (), (store,), buffer.device, step.origins, anchor=step)

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.outer + self.inner

    @cached_property
    def nodes(self) -> list[Node]:
        return walk(roots_of(self.stores))

    @cached_property
    def loads(self) -> list[Load]:
        return [node for node in self.nodes if isinstance(node, Load)]

    @property
    def accesses(self) -> list[Load | Store]:
        return [*self.loads, *self.stores]

    @cached_property
    def folds(self) -> list[Reduce | Scan]:
        return [node for node in self.nodes if isinstance(node, Reduce | Scan)]

    @cached_property
    def contractions(self) -> list[Contraction]:
        return [node for node in self.nodes if isinstance(node, Contraction)]

    @property
    def is_anchored(self) -> bool:
        """Whether a product fixes the loops."""
        return self.anchor is not None or self.placement is not None or self.attends

    @cached_property
    def fused_loads(self) -> list[Load]:
        """The loads that other work can share: all but those in the operands of contractions."""
        if self.placement is None and not self.attends:
            return self.loads
        nodes = walk(roots_of(self.stores), lambda node: isinstance(node, Contraction | Reduce))
        return [node for node in nodes if isinstance(node, Load)]

    @property
    def fused_accesses(self) -> list[Load | Store]:
        return [*self.fused_loads, *self.stores]

    @property
    def operands(self) -> list[Buffer]:
        """What its products read."""
        if self.anchor:
            return [view.buffer for view in self.anchor.operands]
        return [buffer_of(node) for node in walk(self.contractions) if isinstance(node, Load)]

    @cached_property
    def reads(self) -> tuple[Buffer, ...]:
        updated = [buffer_of(store) for store in self.stores if store.combine]
        return tuple(dict.fromkeys([*self.operands, *map(buffer_of, self.loads), *updated]))

    @cached_property
    def writes(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(map(buffer_of, self.stores)))

    @property
    def attention(self) -> Attention:
        return Attention(self.outer, self.inner, self.stores)

    @property
    def scans(self) -> bool:
        return any(isinstance(fold, Scan) for fold in self.folds)

    @property
    def has_statistics(self) -> bool:
        return any(fold.op.is_statistic for fold in self.folds)

    @property
    def scatters(self) -> bool:
        return any(store.scatters or store.combine for store in self.stores)

    @property
    def has_columns(self) -> bool:
        return any(fold.over != self.inner for fold in self.folds)

    def on_axes(self, outer: Sequence[Axis], inner: Sequence[Axis], at: Mapping[Axis, Index]) -> Nest:
        """The same work on other loops. `at` gives the old axes in terms of the new."""
        changes = {old: new for old, new in at.items() if old is not new}
        if not changes and (self.outer, self.inner) == (tuple(outer), tuple(inner)):
            return self
        rebound = {self.outer: tuple(outer), self.inner: tuple(inner)}

        def rebind(node: Any) -> Any:
            return type(node)(node.op, rebound[node.over], node.body) if isinstance(node, Reduce | Scan) else node

        stores = rewrite_stores(self.stores, changes, rebind if self.folds else None)
        return replace(self, outer=tuple(outer), inner=tuple(inner), stores=stores)
