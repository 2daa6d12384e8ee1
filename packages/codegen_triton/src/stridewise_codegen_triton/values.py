"""Writes the statements that compute expressions and addresses on a tile."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from stridewise_ir import (
    Apply,
    Axis,
    Const,
    DType,
    Expr,
    Fault,
    FloorDiv,
    Index,
    IndexValue,
    Indirect,
    Load,
    Max,
    Min,
    Mod,
    Node,
    NonNegative,
    Op,
    Require,
    Store,
    Sum,
    Symbolic,
    format_polynomial,
    int64_terms,
    is_nonnegative,
    roots_of,
    stride_along,
    walk,
)

from .nest import GridNest, axes_of, is_atomic
from .operators import bare_number, filled, roundings, short_nodes, template
from .variants import Variant, comparison, is_multiple

_LONGEST_INLINE = 48
MESSAGES = {
    Fault.INDEX: "index out of range",
    Fault.ZERO_DIVISION: "integer division by zero",
    Fault.VALUE: "a value is not allowed",
}


@dataclass(frozen=True, eq=False)
class Piece:
    """Some columns of the tile. `mask` tells those that exist, and is None if all do."""

    width: int
    mask: str | None
    lanes: str | None = None
    """In the aligned part of a peeled row: the column, counted from the start of that part."""


@dataclass(frozen=True)
class Setting:
    faults: Fault
    """Those that fail an assertion."""
    overlaps: bool
    """A kernel starts while the one before it ends, and waits for that before it touches memory."""
    has_bfloat16: bool
    """Instructions round to it. Without them, Triton's casts do so in software."""


class Values:
    """The lines of a function's body, and what is already computed at the end of them.

    A value that depends on the columns is computed once for each piece, and any other once for the tile.
    """

    def __init__(self, nest: GridNest, variant: Variant, setting: Setting) -> None:
        self.nest = nest
        self.variant = variant
        self.lines: list[str] = []
        self.row_mask: str | None = None
        self.tile_rows = variant.tiling.rows
        self.index_type = "tl.int32" if variant.narrow else "tl.int64"
        self._faults = setting.faults
        self._depth = 1
        self._counts: Counter[str] = Counter()
        self._texts: dict[tuple[Node, Piece | None], str] = {}
        self._loose: set[str] = set()
        self._uses = Counter([*(c for node in nest.nodes for c in node.children), *roots_of(nest.stores)])
        self._short = short_nodes(nest.nodes, nest.stores)
        self._roundings = roundings(nest.nodes) if setting.has_bfloat16 else {}

    def continue_after(self, outer: Values) -> None:
        """Write on in the same function, where `outer` stands."""
        self.lines, self._depth, self._counts = outer.lines, outer._depth, outer._counts
        self._texts, self._loose = dict(outer._texts), outer._loose

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    def name(self, prefix: str, text: str) -> str:
        """Assign `text` to a new variable."""
        name = f"{prefix}{self._counts[prefix]}"
        self._counts[prefix] += 1
        self.line(f"{name} = {text}")
        return name

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        """A loop or a branch: what is computed inside is not known afterwards."""
        known, row_mask = dict(self._texts), self.row_mask
        self.line(f"{header}:")
        self._depth += 1
        yield
        self._depth -= 1
        self._texts, self.row_mask = known, row_mask

    def _key(self, node: Node, piece: Piece | None) -> tuple[Node, Piece | None]:
        return node, piece if self.nest.columns in node.axes else None

    def define(self, node: Node, text: str, piece: Piece | None = None) -> None:
        self._texts[self._key(node, piece)] = text

    def missing(self, roots: Iterable[Any], piece: Piece | None) -> list[Node]:
        """What `roots` still need, operands first."""

        def is_known(node: Node) -> bool:
            return self._key(node, piece) in self._texts

        return [node for node in walk(roots, is_known) if not is_known(node)]

    def text(self, root: Any, piece: Piece | None = None) -> str:
        """Compute an expression or an index. Reductions and scans in it must be defined already."""
        if isinstance(root, int):
            return str(root)
        if self._key(root, piece) not in self._texts:
            for node in self.missing([root], piece):
                self.define(node, self._compute(node, piece), piece)
        return self._texts[self._key(root, piece)]

    def operand(self, root: Any, piece: Piece | None = None) -> str:
        text = self.text(root, piece)
        return f"({text})" if text in self._loose else text

    def typed(self, index: Index, piece: Piece | None = None) -> str:
        """An index that is a Triton value even when it is constant."""
        return f"tl.full([], {index}, {self.index_type})" if isinstance(index, int) else self.text(index, piece)

    def shape(self, piece: Piece | None, rows: bool = True) -> str:
        """The shape of the tile, or with no piece that of one value for each row."""
        tiling = self.variant.tiling
        sizes = [self.tile_rows if rows else 1] if tiling.rows > 1 else []
        if tiling.width > 1 and (piece or sizes):
            sizes.append(piece.width if piece else 1)
        return str(sizes)

    def broadcast(self, text: str, axes: frozenset[Axis], piece: Piece | None, rows: bool = True) -> str:
        """A value that depends on `axes`, with an element for each position of the tile."""
        lacks_rows = rows and self.tile_rows > 1 and self.nest.rows not in axes
        lacks_columns = piece is not None and piece.width > 1 and self.nest.columns not in axes
        return f"tl.broadcast_to({text}, {self.shape(piece, rows)})" if lacks_rows or lacks_columns else text

    def mask(self, axes: Iterable[Axis], piece: Piece | None, extra: Expr | None = None) -> str | None:
        """The lanes that exist along `axes`, and for which `extra` holds."""
        parts = [
            self.row_mask if self.nest.rows in axes else None,
            piece.mask if piece and self.nest.columns in axes else None,
            None if extra is None else self.operand(extra, piece),
        ]
        return " & ".join(filter(None, parts)) or None

    def _compute(self, node: Node, piece: Piece | None) -> str:
        match node:
            case Const():
                return filled(node.value, node.dtype)
            case Load():
                return self.name("x", self._load(node, piece))
            case Require():
                return self._require(node, piece)
            case Indirect():
                return self.name("i", f"{self.operand(node.value, piece)}.to({self.index_type})")
            case FloorDiv() | Mod() | Min() | Max():
                return self.name("i", self._index_operation(node, piece))
            case Sum():
                text = self._sum(node, piece)
                self._loose.add(text)
                return text
            case IndexValue():
                text, loose = f"{self.operand(node.index, piece)}.to(tl.int64)", False
            case NonNegative():
                text, loose = self._comparison(node.index, piece), True
            case Apply() if node in self._roundings:
                form, exact = self._roundings[node]
                text, loose = form.format(self.operand(exact, piece)), False
            case Apply():
                form, loose = template(node, node in self._short)
                show = self.operand if loose or form.startswith("{") else self.text
                operands = [bare_number(node, x) or show(x, piece) for x in node.args]
                text = form.format(*operands)
            case _:
                raise TypeError(f"{node} has no value here")
        if self._uses[node] > 1 or len(text) > _LONGEST_INLINE:
            return self.name("v", text)
        if loose:
            self._loose.add(text)
        return text

    def _sum(self, index: Index, piece: Piece | None) -> str:
        """Scalars first and columns last, so that few additions are on whole tiles."""
        nest = self.nest

        def rank(term: tuple[tuple[Symbolic, ...], int]) -> tuple[bool, bool, bool]:
            atoms = term[0]
            return any(nest.columns in a.axes for a in atoms), any(nest.rows in a.axes for a in atoms), not atoms

        return format_polynomial(
            ([self.operand(atom, piece) for atom in sorted(atoms, key=lambda atom: atom.varies)], factor)
            for atoms, factor in sorted(int64_terms(index), key=rank)
        )

    def _index_operation(self, node: FloorDiv | Mod | Min | Max, piece: Piece | None) -> str:
        if isinstance(node, Min | Max):
            function = "tl.minimum" if isinstance(node, Min) else "tl.maximum"
            return f"{function}({self.typed(node.left, piece)}, {self.typed(node.right, piece)})"
        left, right = self.operand(node.left, piece), self.operand(node.right, piece)
        if is_nonnegative(node.left):
            function = "sw.remainder" if isinstance(node, Mod) else "sw.quotient"
            return f"{function}({self.typed(node.left, piece)}, {self.text(node.right, piece)})"
        quotient = f"sw.floor_div({self.typed(node.left, piece)}, {self.typed(node.right, piece)})"
        return f"{left} - {right} * {quotient}" if isinstance(node, Mod) else quotient

    def _comparison(self, index: Index, piece: Piece | None) -> str:
        left, relation, right = comparison(self.nest, index)
        return f"{self.text(left, piece)} {relation} {self.text(right, piece)}"

    def _require(self, node: Require, piece: Piece | None) -> str:
        holds = self.name("holds", self.text(node.condition, piece))
        if node.fault & self._faults:
            lanes = self.mask(node.condition.axes, piece)
            self.line(f'tl.device_assert({holds}{f" | ~({lanes})" if lanes else ""}, "{MESSAGES[node.fault]}")')
        return self.name("v", f"tl.where({holds}, {self.text(node.value, piece)}, {filled(0, node.dtype)})")

    def _address(self, access: Load | Store, piece: Piece | None) -> str:
        pointer, address = access.source if isinstance(access, Load) else access.target, access.address
        nest, variant = self.nest, self.variant
        if piece and piece.lanes and stride_along(address, nest.columns) == 1:
            start = address - nest.columns
            if is_multiple(start - variant.phase, nest.vector, variant.multiples):
                aligned = (start + nest.vector - 1) // nest.vector * nest.vector
                return f"{pointer} + ({self.text(aligned, piece)} + {piece.lanes})"
        return str(pointer) if address == 0 else f"{pointer} + {self.operand(address, piece)}"

    def _load(self, node: Load, piece: Piece | None) -> str:
        address, mask = self._address(node, piece), self.mask(node.axes, piece, node.mask)
        if mask:
            along = piece if self.nest.columns in node.axes else None
            address = self.broadcast(address, axes_of(node.address), along, self.nest.rows in node.axes)
        loaded = f"tl.load({address}{f', {mask}' if mask else ''})"
        return f"{loaded} != 0" if node.dtype is DType.BOOL else loaded

    def store(self, store: Store, piece: Piece | None) -> None:
        """Write a store, along the columns if there is a piece."""
        nest, dtype = self.nest, store.value.dtype
        rows = nest.rows in store.axes or store.scatters or nest.kernel.serial is None
        address = self.broadcast(self._address(store, piece), axes_of(store.address), piece, rows)
        mask = self.mask((nest.rows, nest.columns) if rows else (nest.columns,), piece, store.mask)
        masked = f", {mask}" if mask else ""
        if store.combine is None:
            value = self.operand(store.value, piece) if dtype is DType.BOOL else self.text(store.value, piece)
        elif store.scatters and is_atomic(store):
            value = self.broadcast(self.text(store.value, piece), store.value.axes, piece)
            if dtype.is_float and store.combine is not Op.ADD:
                everywhere = mask or filled(True, DType.BOOL)
                self.line(f"sw.atomic_extreme({address}, {value}, {everywhere}, {store.combine is Op.MAXIMUM})")
            else:
                self.line(f'tl.atomic_{store.combine.label[:3]}({address}, {value}{masked}, sem="relaxed")')
            return
        else:
            address = self.name("at", address)
            old = self.name("x", f"tl.load({address}{masked})" + (" != 0" if dtype is DType.BOOL else ""))
            value = self.name("v", f"sw.{store.combine.label}({old}, {self.text(store.value, piece)})")
            self.line("tl.debug_barrier()")
        self.line(f"tl.store({address}, {value}{'.to(tl.uint8)' if dtype is DType.BOOL else ''}{masked})")
        if store.combine is not None:
            self.line("tl.debug_barrier()")  # another thread may be the next to read it
