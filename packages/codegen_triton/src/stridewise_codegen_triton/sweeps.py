"""Writes the passes over a tile's rows: in registers, or as loops."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from stridewise_ir import (
    Apply,
    DType,
    Expr,
    Index,
    Kernel,
    Load,
    Node,
    Op,
    Reduce,
    Scan,
    Store,
    Sweep,
    apply,
    const,
    is_nonnegative,
    larger,
    nonnegative,
    roots_of,
    sweeps,
    where,
)

from .nest import Pattern
from .operators import filled
from .values import Piece, Values
from .variants import is_multiple


class RowWriter:
    """Writes stores for the rows that are current in `values`."""

    def __init__(self, values: Values) -> None:
        self.values = values
        self.nest, self.tiling = values.nest, values.variant.tiling
        self.is_flat = self.tiling.rows == 1 or self.tiling.width == 1
        self.carried: dict[tuple[Store, Piece | None], str] = {}
        """The variables that take these stores instead of memory."""
        self.held: list[Piece] = []
        self._hides_barriers = self.nest.form is Pattern.COLUMNS and self.tiling.stages > 1
        # The row is `head` elements, an aligned `body`, and a tail.
        stop, vector, variant = self.nest.column_stop, self.nest.vector, values.variant
        self._head: Index = 0
        self._body = stop
        if self.tiling.peels:
            self._head = 0 if is_multiple(variant.phase, vector, variant.multiples) else -variant.phase % vector
            self._body = larger(stop - self._head, 0) // vector * vector

    # Pieces

    def hold(self) -> None:
        """Name the pieces of a row that stays in registers."""
        start = 0
        for width in self.tiling.columns:
            fits = is_nonnegative(self._body - start - width)
            self.held.append(self._piece(str(start) if start else None, width, fits))
            start += width
        if self.tiling.peels:
            self.held.append(self._edges())

    def chunk(self, start: str | None) -> Piece:
        """The columns of one program, or of one turn of a loop."""
        width = self.tiling.width
        reach = self._body if self.tiling.loops else self.nest.columns.extent  # programs cover the edges too
        whole = isinstance(reach, int) and reach == self._body and reach > 0 and reach % width == 0
        return self._piece(start, width, whole)

    def _lanes(self, width: int) -> str:
        lanes = f"tl.arange(0, {width})" + ("[None, :]" if self.tiling.rows > 1 else "")
        return lanes if self.values.variant.narrow else f"{lanes}.to(tl.int64)"

    def _piece(self, start: str | None, width: int, whole: bool) -> Piece:
        values = self.values
        first = values.typed(0) if width == 1 else self._lanes(width)
        lanes = values.name("lane" if self.tiling.peels else "column", f"{start} + {first}" if start else first)
        mask = None if whole else values.name("inside", f"{lanes} < {values.text(self._body)}")
        piece = Piece(width, mask, lanes if self.tiling.peels else None)
        column = lanes if self._head == 0 else values.name("column", f"{values.text(self._head)} + {lanes}")
        values.define(self.nest.columns, column, piece)
        return piece

    def _edges(self) -> Piece:
        values, vector = self.values, self.nest.vector
        lanes, head = values.name("lane", self._lanes(2 * vector)), values.operand(self._head)
        column = values.name("column", f"{lanes} + tl.where({lanes} < {head}, 0, {values.typed(self._body)})")
        piece = Piece(2 * vector, values.name("inside", f"{column} < {values.text(self.nest.column_stop)}"))
        values.define(self.nest.columns, column, piece)
        return piece

    def _each_piece(self) -> Iterator[Piece]:
        """What the caller writes for a piece lands inside the loop, if there is one."""
        if not self.tiling.loops:
            yield from self.held
            return
        values = self.values
        stop = values.text(self._body) if values.variant.narrow else values.typed(self._body)
        bounds, stages = f"0, {stop}, {self.tiling.width}", self.tiling.stages
        turns = f"tl.range({bounds}, num_stages={stages})" if stages > 1 else f"range({bounds})"
        with values.block(f"for start in {turns}"):
            yield self.chunk("start")
        if self.tiling.peels:
            yield self._edges()

    # Stores

    def write_chunk(self, stores: Sequence[Store], chunk: str | None) -> None:
        """A pointwise tile. `chunk` counts the programs along a row."""
        piece = self.chunk(chunk and f"{chunk} * {self.tiling.width}")
        self._load_early(stores, [piece])
        self.store(stores, piece)
        if self.tiling.peels and chunk:
            with self.values.block(f"if {chunk} == 0"):
                self.store(stores, self._edges())
        elif self.tiling.peels:
            self.store(stores, self._edges())

    def write_rows(self, stores: Sequence[Store]) -> None:
        nest = self.nest
        passes, once = sweeps(Kernel((nest.rows,), (nest.columns,), tuple(stores), ()))
        assert len(passes) <= 1 or not self._hides_barriers, "a prefetch could overtake an earlier pass's store"
        self._load_early(stores, self.held)
        online = self._online_sums(passes)
        totals: dict[Reduce, str] = {}
        for sweep in passes:
            for node in sweep.reductions:
                if node in totals:
                    self._rescale(node, online[node], totals[node])
            left = tuple(node for node in sweep.reductions if node not in totals)
            if left or sweep.stores:
                started = self._sweep(replace(sweep, reductions=left), set(online.values()))
                totals |= {node: started[top] for node, top in online.items() if top in started}
        self.store(once, None)

    def store(self, stores: Sequence[Store], piece: Piece | None) -> None:
        values = self.values
        for root in roots_of(stores):
            if isinstance(root, Node):
                values.text(root, piece)
        written = {store.target for store in stores}
        if any(isinstance(node, Load) and node.source in written for node in self.nest.nodes):
            # Several threads may read what one of them writes.
            values.line("sw.await_other_threads()" if self._hides_barriers else "tl.debug_barrier()")
        for store in stores:
            if store.combine and (partial := self.carried.get((store, piece))):
                self._accumulate(partial, store.combine, store.value, values.row_mask, piece)
            else:
                values.store(store, piece)

    def _load_early(self, stores: Sequence[Store], pieces: Sequence[Piece]) -> None:
        """Start all loads first: the compiler moves none across a reduction, or the branches of a division."""
        for piece in pieces:
            waiting: set[Node] = set()
            for node in self.values.missing(roots_of(stores), piece):
                if isinstance(node, Reduce | Scan) or not waiting.isdisjoint(node.children):
                    waiting.add(node)
                elif isinstance(node, Load):
                    self.values.text(node, piece)

    def _hoist(self, roots: Sequence[Any]) -> list[Scan]:
        """Compute what is the same for all columns, and return the scans that are needed."""
        needed = self.values.missing(roots, self.held[0] if self.held else None)
        for node in needed:
            if self.nest.columns not in node.axes:
                self.values.text(node)
        return [node for node in needed if isinstance(node, Scan)]

    # Reductions and scans

    def _sweep(self, sweep: Sweep, softmaxes: set[Reduce]) -> dict[Reduce, str]:
        """One pass. For each maximum in `softmaxes`, returns the sum of exponentials that it ran beside."""
        values, loops = self.values, self.tiling.loops
        scans = self._hoist([*(node.body for node in sweep.reductions), *roots_of(sweep.stores)])
        carries = {scan: self._start("carry", scan, None) for scan in scans} if loops else {}
        tops = {node: self._start("top", node, None) for node in sweep.reductions if node in softmaxes}
        totals = {node: values.name("total", filled(0.0, node.dtype, values.shape(None))) for node in tops}
        plain = [node for node in sweep.reductions if node not in tops]
        tile = Piece(self.tiling.width, None)
        lanes = {node: self._start("partial", node, tile) for node in plain} if loops else {}
        parts = {node: {tile.width: lanes[node]} if loops else {} for node in plain}
        for number, piece in enumerate(self._each_piece()):
            for scan in scans:
                self._scan(scan, piece, carries, last=not loops and piece is self.held[-1])
            for node, top in tops.items():
                values.line(
                    f"{top}, {totals[node]} = sw.softmax_step({top}, {totals[node]}, {self._padded(node, piece)})"
                )
            for node in plain:
                if loops and number == 0:
                    self._accumulate(lanes[node], node.op, node.body, piece.mask, piece)
                elif part := parts[node].get(piece.width):  # pieces of one width share the exchange between threads
                    values.line(f"{part} = {_combined(node.op, part, self._padded(node, piece))}")
                else:
                    parts[node][piece.width] = values.name("part", self._padded(node, piece))
            self.store(sweep.stores, piece)
        for node, by_width in parts.items():
            first, *others = (self.fold(part, node.op, node.dtype) for part in by_width.values())
            result = values.name(node.op.label, first)
            for other in others:
                values.line(f"{result} = {_combined(node.op, result, other)}")
            values.define(node, result)
        for node, top in tops.items():
            values.define(node, top)
        return totals

    def _start(self, prefix: str, node: Reduce | Scan, piece: Piece | None) -> str:
        return self.values.name(prefix, filled(node.op.identity(node.dtype), node.dtype, self.values.shape(piece)))

    def _padded(self, node: Reduce, piece: Piece) -> str:
        """The body of a reduction on a whole piece, with no effect from the lanes past the end."""
        body = self.values.broadcast(self.values.operand(node.body, piece), node.body.axes, piece)
        if piece.mask is None:
            return body
        return f"tl.where({piece.mask}, {body}, {filled(node.op.identity(node.dtype), node.dtype)})"

    def _accumulate(self, name: str, op: Op, body: Expr, mask: str | None, piece: Piece | None) -> None:
        combined = _combined(op, name, self.values.operand(body, piece))
        self.values.line(f"{name} = {f'tl.where({mask}, {combined}, {name})' if mask else combined}")

    def fold(self, tile: str, op: Op, dtype: DType, across_rows: bool = False) -> str:
        """Reduce a tile along the columns, or else along the rows."""
        if (self.tiling.rows if across_rows else self.tiling.width) == 1:
            return tile
        axis = 0 if self.is_flat or across_rows else 1
        return _on_integers(
            "tl.reduce", tile, dtype, f"{axis}, sw.{op.label}" + ("" if self.is_flat else ", keep_dims=True")
        )

    def _scan(self, node: Scan, piece: Piece, carries: dict[Scan, str], last: bool) -> None:
        values = self.values
        running = values.broadcast(values.text(node.body, piece), node.body.axes, piece)
        if piece.width > 1:
            running = _on_integers(
                "tl.associative_scan", running, node.dtype, f"{int(not self.is_flat)}, sw.{node.op.label}"
            )
        running = values.name("scan", running)
        if node in carries:
            values.line(f"{running} = {_combined(node.op, carries[node], running)}")
        values.define(node, running, piece)
        if last:
            return
        pick = Op.MAXIMUM if node.op is Op.LOGADDEXP else node.op
        if piece.width > 1:
            neutral = filled(pick.identity(node.dtype), node.dtype)
            running = f"tl.where({self._lanes(piece.width)} == {piece.width - 1}, {running}, {neutral})"
        if node in carries:
            values.line(f"{carries[node]} = {self.fold(running, pick, node.dtype)}")
        else:
            carries[node] = values.name("carry", self.fold(running, pick, node.dtype))

    # Online softmax

    def _online_sums(self, passes: Sequence[Sweep]) -> dict[Reduce, Reduce]:
        """Each sum of `exp(x - shift)` that can share the loop of an earlier maximum of `x`, and that maximum."""
        if not self.tiling.loops or self.nest.form is not Pattern.ROWS:
            return {}
        found: dict[Reduce, Reduce] = {}
        maxima: dict[Expr, Reduce] = {}
        for sweep in passes:
            for node in sweep.reductions:
                parts = _shifted_exponential(node)
                if parts and parts[0] in maxima and self.nest.columns not in parts[1].axes:
                    found[node] = maxima[parts[0]]
            maxima |= {node.body: node for node in sweep.reductions if node.op is Op.MAXIMUM}
        return found

    def _rescale(self, node: Reduce, top: Reduce, total: str) -> None:
        parts = _shifted_exponential(node)
        assert parts is not None
        scale = where(nonnegative(self.nest.column_stop - 1), apply(Op.EXP, top - parts[1]), const(0, node.dtype))
        self.values.define(node, self.values.name("add", f"{total} * {self.values.operand(scale)}"))


def _shifted_exponential(node: Reduce) -> tuple[Expr, ...] | None:
    match node:
        case Reduce(op=Op.ADD, body=Apply(op=Op.EXP, args=(Apply(op=Op.SUB, dtype=DType.FLOAT32) as gap,))):
            return gap.args
    return None


def _combined(op: Op, a: str, b: str) -> str:
    return {Op.ADD: f"{a} + {b}", Op.MUL: f"{a} * {b}"}.get(op, f"sw.{op.label}({a}, {b})")


def _on_integers(function: str, tile: str, dtype: DType, arguments: str) -> str:
    """Threads exchange no single bits."""
    if dtype is DType.BOOL:
        return f"({function}(({tile}).to(tl.int32), {arguments}) != 0)"
    return f"{function}({tile}, {arguments})"
