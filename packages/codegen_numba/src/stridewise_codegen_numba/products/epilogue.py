"""The stores of a kernel that holds a product, as an ordinary kernel over one window of the product's result."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from stridewise_ir import (
    AnchorValue,
    Axis,
    DType,
    Expr,
    Index,
    Kernel,
    Load,
    Node,
    Pointer,
    Reduce,
    Scalar,
    Store,
    Symbol,
    as_affine,
    load,
    rewrite_stores,
    roots_of,
    total,
    walk,
)

STRIDE, BATCH, HEAD, FIRST_ROW, ROWS, FIRST_COLUMN, COLUMNS = _WINDOW = tuple(
    Symbol(name, 0, None, 48) for name in ("stride", "batch", "head", "first_row", "rows", "first_column", "columns")
)
WINDOW_WORDS = 1 + len(_WINDOW)
"""The address of the values, and then those numbers: a `Window` of `native/records.py`."""
ROW, COLUMN = Axis(0, ROWS), Axis(1, COLUMNS)


@dataclass(frozen=True)
class Epilogue:
    """`kernel` takes the original's pointers, then a `Window`, then `numbers`, which are in the original's terms."""

    kernel: Kernel
    numbers: tuple[Index | Scalar, ...]


def window_axes(batches: Index, heads: Index, rows: Index, columns: Index) -> tuple[Axis, ...]:
    """Axes for a whole result as its driver sees it, numbered apart from any kernel's."""
    return tuple(Axis(100 + d, extent) for d, extent in enumerate((batches, heads, rows, columns)))


def make_epilogue(kernel: Kernel, axes: Sequence[Axis], positions: Sequence[Index]) -> Epilogue:
    """`positions` gives each of the kernel's outer axes in terms of `axes`, which come from `window_axes`."""
    changes: dict[Node, object] = dict(zip(kernel.outer, positions, strict=True))
    result: Expr = AnchorValue(kernel.outer, DType.FLOAT32) if kernel.head else kernel.contractions[0]
    windows = Windows(kernel.pointers, result.dtype)
    changes[result] = load(windows.values, [ROW * STRIDE + COLUMN])
    return windows.epilogue(
        windows.kernel(rewrite_stores(kernel.stores, changes), axes, "epilogue", may_transpose=True)
    )


class Windows:
    """Makes kernels that share one table of arguments. Strides are among them, so that like products share code."""

    def __init__(self, pointers: Sequence[Pointer], dtype: DType = DType.FLOAT32) -> None:
        self.values = Pointer(len(pointers), dtype)
        self._pointers = *pointers, self.values
        self._given: dict[Symbol | Scalar, Index] = {}
        self._used: dict[Symbol | Scalar, None] = {}

    def epilogue(self, kernel: Kernel) -> Epilogue:
        """With the numbers of all kernels so far."""
        return Epilogue(kernel, tuple(self._given.get(n, n) for n in self._used))

    def kernel(self, stores: Sequence[Store], axes: Sequence[Axis], name: str, may_transpose: bool = False) -> Kernel:
        """`stores` are on `axes`, but for their accesses to the window itself, which are on `ROW` and `COLUMN`.

        With `may_transpose`, the generator gets to see what is contiguous from row to row.
        """
        general: dict[Index, Index] = {}

        def generalise(address: Index) -> Index:
            if address not in general:
                general[address] = address
                if found := as_affine(address, axes):
                    offset, strides = found
                    kept = (0,), (0,), (0, 1) if may_transpose else (0,), (0, 1)
                    steps = [self._argument(stride, *known) for stride, known in zip(strides, kept, strict=True)]
                    general[address] = total([self._argument(offset, 0), *(a * s for a, s in zip(axes, steps))])
            return general[address]

        def generalise_load(node: Node) -> Node:
            return load(node.source, [generalise(node.address)], node.mask) if isinstance(node, Load) else node

        stores = [replace(store, indices=(generalise(store.address),)) for store in stores]
        window = dict(zip(axes, (BATCH, HEAD, FIRST_ROW + ROW, FIRST_COLUMN + COLUMN), strict=True))
        stores = rewrite_stores(rewrite_stores(stores, rule=generalise_load), window)
        nodes = walk(roots_of(stores))
        self._used.update((n, None) for n in nodes if isinstance(n, Symbol | Scalar) and n not in _WINDOW)
        inner = next((node.over for node in nodes if isinstance(node, Reduce)), ())
        if not inner and axes[3].extent != 1 and any(COLUMN not in store.axes for store in stores):
            inner = (COLUMN,)
        outer = tuple(axis for axis in (ROW, COLUMN) if axis not in inner)
        return Kernel(outer, inner, stores, self._pointers, (*_WINDOW, *self._used), name=name)

    def _argument(self, size: Index, *kept: int) -> Index:
        if size in kept:
            return size
        symbol = Symbol(f"size{len(self._given)}", None, None, 64)
        self._given[symbol] = size
        return symbol
