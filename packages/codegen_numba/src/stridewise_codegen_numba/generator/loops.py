"""Loops over axes: scalar ones, tiles, and the vector loop with its regions and edges."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass

from stridewise_codegen_numba import tuning
from stridewise_codegen_numba.generator.emitter import Emitter, Lanes, Term, call, infix
from stridewise_codegen_numba.generator.plan import LoopPlan
from stridewise_codegen_numba.generator.regions import Region, find_interior
from stridewise_ir import (
    Axis,
    Index,
    Load,
    Min,
    Node,
    Require,
    Store,
    Symbol,
    ceil_div,
    hint,
    is_nonnegative,
    larger,
    product,
    rewrite_stores,
    roots_of,
    smaller,
    substitute,
    unflatten,
    walk,
)

Span = tuple[Index, Index]
Spans = Mapping[Axis, Span]
Body = Callable[[Sequence[Store]], object]


@dataclass(frozen=True)
class TileGrid:
    """Axes cut into tiles, which one `counter` numbers in row-major order."""

    counter: Axis
    spans: Spans

    @staticmethod
    def of(number: int, extents: Mapping[Axis, Index], chunks: Mapping[Axis, Index]) -> TileGrid:
        counts = [ceil_div(extent, chunks[axis]) for axis, extent in extents.items()]
        counter = Axis(number, product(counts))
        spans = {}
        for (axis, extent), digit in zip(extents.items(), unflatten(counter, counts), strict=True):
            start = digit * chunks[axis]
            spans[axis] = start, start + 1 if chunks[axis] == 1 else smaller(start + chunks[axis], extent)
        return TileGrid(counter, spans)


@contextmanager
def loop(code: Emitter, axis: Axis, span: Span, step: int = 1, name: str = "") -> Iterator[None]:
    """Bind `axis` to each position of the span. A span that is proved to have just one needs no loop."""
    start, stop = span
    if isinstance(stop - start, int) and 0 < hint(stop - start) <= step:
        first = code.index(start)
        with code.group():
            first = code.variable(first, "at") if first.compound else first
            code.define(axis, Term(first.text, code.depth))
            yield
        return
    name = name or f"i{axis.number}"
    bounds = map(code.index, (start, stop) if start != 0 or step > 1 else (stop,))
    with code.block(f"for {name} in {call('range', *bounds, step if step > 1 else None).text}"):
        code.define(axis, Term(name, code.depth))
        yield


@contextmanager
def loops(code: Emitter, spans: Spans, skip: Axis | None = None) -> Iterator[None]:
    with ExitStack() as stack:
        for axis, span in spans.items():
            if axis is not skip:
                stack.enter_context(loop(code, axis, span))
        yield


def vector_loop(
    code: Emitter,
    plan: LoopPlan,
    span: Span,
    stores: Sequence[Store],
    body: Body,
    inside: Collection[Axis] | None = None,
    settled: Collection[Node] = (),
) -> None:
    """Cover a span of the plan's axis with calls of `body`, each with `code.lanes` set.

    If `inside` lists the axes that `body` loops over, the order is free, and `body` may get simpler stores.
    """
    if plan.axis is None:
        body(stores)
        return
    line = _Line(code, plan, plan.axis, body, set(walk(roots_of(stores))))
    if inside is None:
        return line.cover(span, stores, ())
    interior = find_interior(stores, plan.axis, inside, settled, plan.native)
    if is_nonnegative(interior.margin):
        return line.cover(span, interior.stores, interior.regions)
    with code.guarded(interior.margin, line.safe):
        line.cover(span, interior.stores, interior.regions)
    with code.block(f"if {code.index(interior.margin).text} < 0"):
        line.edge(span, stores)


@dataclass(frozen=True)
class _Line:
    """The loops along the vector axis of one row."""

    code: Emitter
    plan: LoopPlan
    axis: Axis
    body: Body
    safe: Collection[Node]
    """The kernel's own nodes. A region's have lost their masks, and so must not run where it is empty."""

    def cover(self, span: Span, stores: Sequence[Store], regions: Sequence[Region]) -> None:
        plan, (start, stop) = self.plan, span
        if plan.may_repeat and (edges := _thin_edges(span, regions, plan.native)) is not None:
            for region in regions:
                self._overlapping_steps(region)
            for position in edges:
                self.body(rewrite_stores(stores, {self.axis: position}))
        elif not regions and not plan.streamed and (last := _known_end(span, self.axis, plan.width)) is not None:
            whole = last - last % plan.width
            if not is_nonnegative(start - whole):
                self._steps((start, smaller(stop, whole)), plan.width, stores)
            if whole < last:
                code = self.code
                with code.group() if stop == last else code.block(f"if {code.index(stop).text} > {whole}"):
                    self.edge((whole, last), stores)
        else:
            self._regions_and_gaps(span, stores, regions or [Region(0, stop, hint(self.axis.extent), tuple(stores))])

    def edge(self, span: Span, stores: Sequence[Store]) -> None:
        length, native = span[1] - span[0], self.plan.native
        if isinstance(length, int) and length <= self.plan.width:
            width = max(4, 1 << (length - 1).bit_length())
            self._steps(span, width, stores, None if length == width else lambda: Term(str(length)))
        elif length % native == 0:
            self._steps(span, native, stores)
        else:
            self._steps(span, native, stores, lambda: self.code.index(span[1] - self.axis))

    def _steps(self, span: Span, width: int, stores: Sequence[Store], count: Callable[[], Term] | None = None) -> None:
        with loop(self.code, self.axis, span, width):
            self._step(stores, width, count and count())

    def _step(self, stores: Sequence[Store], width: int, count: Term | None = None) -> None:
        self.code.lanes = Lanes(self.axis, width, count)
        self.body(stores)
        self.code.lanes = None

    def _regions_and_gaps(self, span: Span, stores: Sequence[Store], regions: Sequence[Region]) -> None:
        code, plan, (reached, stop) = self.code, self.plan, span
        gaps = []
        for region in regions:
            width = _widest_step(plan, region.typical_length, lambda length, width: length % width)
            first = larger(region.start, reached)
            if plan.streamed:
                first += _steps_to_line(code, plan.streamed[0], self.axis, first)
            first = smaller(first, stop)
            end = first + larger(smaller(region.stop, stop) - first, 0) // width * width
            with code.guarded(end - first - 1, self.safe) if self._would_hoist(region) else nullcontext():
                self._steps((first, end), width, region.stores)
            gaps.append((reached, first))
            reached = end
        gaps = [gap for gap in (*gaps, (reached, stop)) if not is_nonnegative(gap[0] - gap[1])]
        if gaps:
            with _each_gap(code, gaps) if len(gaps) > 1 else nullcontext(gaps[0]) as gap:
                self.edge(gap, stores)

    def _would_hoist(self, region: Region) -> bool:
        unmasked = (node for node in walk(roots_of(region.stores)) if node not in self.safe)
        return any(isinstance(node, Load | Require) and self.axis not in node.axes for node in unmasked)

    def _overlapping_steps(self, region: Region) -> None:
        """Whole vectors, of which the last ends where the region does."""
        code = self.code
        width = _widest_step(self.plan, hint(region.stop - region.start), lambda length, width: -length % width)
        with code.block(f"for step in range({region.start}, {region.stop}, {width})"):
            code.define(self.axis, code.variable(Term(f"minimum(step, {region.stop - width})", code.depth), "at"))
            self._step(region.stores, width)


def _thin_edges(span: Span, regions: Sequence[Region], native: int) -> list[int] | None:
    """The positions outside the regions, if all is static, and they are so few that masks would cost more."""
    bounds = [span[0], *(bound for region in regions for bound in (region.start, region.stop)), span[1]]
    known = [bound for bound in bounds if isinstance(bound, int)]
    if not regions or len(known) < len(bounds) or known != sorted(known):
        return None
    gaps = [range(start, stop) for start, stop in zip(known[::2], known[1::2])]
    fill_vectors = all(stop - start >= native for start, stop in zip(known[1::2], known[2::2]))
    is_thin = sum(map(len, gaps)) <= tuning.MOST_SCALAR_EDGES
    return [position for gap in gaps for position in gap] if fill_vectors and is_thin else None


def _known_end(span: Span, axis: Axis, width: int) -> int | None:
    """Where the span ends, if that is known whenever it does not end on a whole step."""
    start, stop = span
    if not isinstance(axis.extent, int) or start % width != 0:
        return None
    if isinstance(stop, int):
        return stop
    ends = (stop.left, stop.right) if isinstance(stop, Min) else (stop,)
    return axis.extent if all(end == axis.extent or end % width == 0 for end in ends) else None


def _steps_to_line(code: Emitter, store: Store, axis: Axis, position: Index) -> Symbol:
    """How many positions further on the store reaches the start of a cache line."""
    place = code.place(store.target, substitute(store.address, {axis: position}))
    steps = code.variable(call("elements_to_line", place), "skew", code.depth)
    symbol = Symbol(steps.text, 0, 63, 0)
    code.define(symbol, steps)
    return symbol


def _widest_step(plan: LoopPlan, length: int, waste: Callable[[int, int], int]) -> int:
    """The widest step that fits a stretch of this length, and wastes little of it."""
    width = plan.width
    while width > plan.native and (width > length or waste(length, width) > max(plan.native - 1, length // 8)):
        width //= 2
    return width


@contextmanager
def _each_gap(code: Emitter, gaps: Sequence[Span]) -> Iterator[Span]:
    """A loop over the gaps, so that they share one copy of the general code."""
    bounds = [[code.index(bound) for bound in gap] for gap in gaps]
    with code.block(f"for gap in range({len(gaps)})"):
        ends = Symbol("gap_start", 0, None, 0), Symbol("gap_stop", 0, None, 0)
        for side, symbol in enumerate(ends):
            chosen = bounds[-1][side]
            for number in reversed(range(len(gaps) - 1)):
                is_this = infix(Term("gap"), "==", Term(str(number)))
                chosen = call("where", is_this, bounds[number][side], chosen)
            code.define(symbol, code.variable(chosen, "edge", code.depth))
        yield ends
