"""The one form of kernel that targets compile."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, TypeAlias

from .dtypes import DType
from .expr import TRUE, Contraction, Expr, Reduce, Require, Scalar
from .index import Axis, Index, Symbol
from .memory import Pointer, View
from .node import Node, printed, rewrite, walk
from .ops import Op


@dataclass(frozen=True)
class Store:
    """Write `value` where `mask` holds, or with `combine` (ADD, MUL, MINIMUM, MAXIMUM) fold it into what is there.

    Each position has an address of its own, unless the store `scatters`: then positions of the inner axes may
    collide, and the last one wins. Positions of the outer axes never collide.
    """

    target: View | Pointer
    indices: tuple[Index, ...]
    value: Expr
    mask: Expr | None = None
    combine: Op | None = None
    scatters: bool = False

    @cached_property
    def address(self) -> Index:
        return self.target.address(self.indices)

    @property
    def roots(self) -> tuple[Any, ...]:
        return *self.indices, self.value, self.mask

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return frozenset().union(*(root.axes for root in self.roots if isinstance(root, Node)))


def roots_of(stores: Iterable[Store]) -> list[Any]:
    return [root for store in stores for root in store.roots]


def rewrite_stores(stores: Iterable[Store], changes: Any = None, rule: Any = None) -> tuple[Store, ...]:
    """`rewrite` over everything in `stores` at once."""
    stores = tuple(stores)
    new = iter(rewrite(roots_of(stores), changes, rule))

    def rebuilt(store: Store) -> Store:
        indices, value, mask = tuple(next(new) for _ in store.indices), next(new), next(new)
        return Store(store.target, indices, value, None if mask is TRUE else mask, store.combine, store.scatters)

    return tuple(map(rebuilt, stores))


def as_sums(stores: Iterable[Store]) -> tuple[Store, ...]:
    """The stores with a `Reduce` for each `Contraction`."""
    return rewrite_stores(stores, rule=lambda node: node.as_sum() if isinstance(node, Contraction) else node)


@dataclass(frozen=True)
class Matmul:
    """`a[batch, m, k]` and `b[batch, k, n]` give `[batch, m, n]`."""


@dataclass(frozen=True)
class Convolution:
    """A sum of products among `x[n, c, *pixel]`, `weight[o, c / groups, *tap]` and `y[n, o, *place]`, in 1-d or 2-d.

    Three elements belong together if `pixel == place * stride + tap * dilation - padding`. Two of the tensors are the
    operands, and the sum gives the third. Padding adds no terms, so an infinity never meets it.
    """

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    kind: Literal["forward", "transposed", "weight_gradient"] = "forward"
    """In this order: `x` and `weight` give `y`; `y` and `weight` give `x`; `x` and `y` give `weight`."""


Form: TypeAlias = Matmul | Convolution


@dataclass(frozen=True)
class Tile:
    """An operand of an anchor. Its first element is at the pointer.

    With `block`, it is in the `Blocked` layout of that size which the target asked for, and its strides mean nothing.
    """

    pointer: Pointer
    shape: tuple[Index, ...]
    strides: tuple[Index, ...]
    block: int = 0


@dataclass(frozen=True)
class Anchor:
    """A convolution, whose result the kernel's stores read as `AnchorValue`: they are its epilogue."""

    form: Convolution
    operands: tuple[Tile, ...]


@dataclass(frozen=True)
class Kernel:
    """Independent rows over the `outer` axes, each made of `sweeps` over the `inner` axes.

    Axes are listed from the largest stride to the smallest; either list may be empty, and an extent may be 0 at run
    time. Every `Reduce` and `Scan` is over exactly the inner axes. The unit stride may be on an outer axis, as in a
    column sum. Loads come before stores: a pointer that is both read and written is read only at the address
    written, and no other pointer overlaps a written one. Equal kernels are equal objects, whatever their `name`.

    A kernel that holds a `Contraction` holds no `Reduce` or `Scan`. Its outer axes are a batch, a row and a column,
    in that order, and its one inner axis is the depth. A left operand does not use the column, nor a right one the
    row. The rest of the stores is the epilogue, whose addresses are affine in the batch and the column.
    If contractions are nested, the kernel `attends`, and `Attention` describes it instead.

    A launcher takes the `pointers` and then the `numbers`.
    """

    outer: tuple[Axis, ...]
    inner: tuple[Axis, ...]
    stores: tuple[Store, ...]
    pointers: tuple[Pointer, ...]
    """Each has its position as its number, so a target may number its own from their count on."""
    numbers: tuple[Symbol | Scalar, ...] = ()
    serial: Axis | None = None
    """Partial results carried across a block of rows, as for the gradient of a norm's weight.

    The one outer axis then counts blocks, and this axis the rows of a block. A `Reduce` over `(serial,)` depends on
    the inner axes, is only ever the whole value of a store, and is stored when the block ends.
    """
    limit: Index | None = None
    """Where blocks are uneven: the first of `serial` and the inner axes stops here, if that is before its extent.

    It depends on `outer[0]` alone, which counts blocks, and may be zero or less.
    """
    head: Anchor | None = None
    """With an anchor, the outer axes are the dimensions of its result, in order, and there are no inner axes.

    Addresses in the stores and their loads are then affine in each axis.
    """
    workspace: Pointer | None = None
    """Scratch memory of the size that `Target.workspace` asked for. It is the last of the pointers."""
    batched: bool = False
    """The launcher takes the arguments of many independent runs, one after the other. There are no inner axes."""
    sorts: bool = False
    """It is a `Sort` from its first pointer to its second, and has no stores.

    The outer axes are the rows and the positions that are wanted of each. The inner one runs over a row's keys.
    """
    name: str = field(default="kernel", compare=False)
    """An identifier that tells what it does."""

    @cached_property
    def nodes(self) -> list[Node]:
        return walk(roots_of(self.stores))

    @property
    def contractions(self) -> list[Contraction]:
        return [node for node in self.nodes if isinstance(node, Contraction)]

    @cached_property
    def attends(self) -> bool:
        return any(isinstance(x, Contraction) for x in walk(node.left for node in self.contractions))

    @property
    def may_fault(self) -> bool:
        """It checks a value, or it holds a product, which may need scratch memory."""
        return self.head is not None or any(isinstance(node, Require | Contraction) for node in self.nodes)

    @property
    def parameter_types(self) -> tuple[DType, ...]:
        """How each argument of one run is passed: pointers and symbols are int64."""
        numbers = (n.dtype if isinstance(n, Scalar) else DType.INT64 for n in self.numbers)
        return *(DType.INT64 for _ in self.pointers), *numbers

    def __getstate__(self) -> dict[str, Any]:
        # With operands listed first, pickle never has to recurse along a chain.
        return {"nodes": self.nodes, **vars(self)}

    def __str__(self) -> str:
        return printed(self)


@dataclass(frozen=True)
class Sweep:
    """One pass over the inner axes of a row. Scans that it needs are computed along the way."""

    reductions: tuple[Reduce, ...]
    stores: tuple[Store, ...]


def sweeps(kernel: Kernel) -> tuple[list[Sweep], list[Store]]:
    """The passes that a row takes, in order, and the stores that then happen once for the row.

    A sweep uses only the reductions of earlier ones. All stores along the inner axes are in the last, so that an
    update in place cannot be read back; one whose pointer is never loaded may be moved earlier.
    """
    passes: dict[Node, int] = {}
    reductions: dict[int, list[Reduce]] = {}
    for node in kernel.nodes:
        passes[node] = max((passes[child] for child in node.children), default=0)
        if isinstance(node, Reduce) and node.over != (kernel.serial,):
            reductions.setdefault(passes[node], []).append(node)
            passes[node] += 1
    along = [s for s in kernel.stores if kernel.inner and (s.scatters or not s.axes.isdisjoint(kernel.inner))]
    needed = max((passes[root] + 1 for root in roots_of(along) if isinstance(root, Node)), default=0)
    count = max(needed, len(reductions))
    found = [Sweep(tuple(reductions.get(n, ())), tuple(along) if n == count - 1 else ()) for n in range(count)]
    return found, [store for store in kernel.stores if store not in along]
