"""The code of one task: a tile of the outer axes, and the sweeps of its rows."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from stridewise_codegen_numba import tuning
from stridewise_codegen_numba.generator.emitter import Emitter, Term, call, combined
from stridewise_codegen_numba.generator.loops import Spans, TileGrid, loop, loops, vector_loop
from stridewise_codegen_numba.generator.plan import LoopPlan, cut, looped_axes
from stridewise_codegen_numba.generator.prefetching import Stream, next_row, next_runs, next_tile
from stridewise_codegen_numba.generator.printing import COMBINERS, element, literal
from stridewise_codegen_numba.generator.reuse import sweep_roots, worth_keeping
from stridewise_ir import (
    DType,
    Expr,
    Index,
    Kernel,
    Load,
    Node,
    Op,
    Pointer,
    Reduce,
    Scan,
    Store,
    Sweep,
    const,
    flatten,
    hint,
    load,
    smaller,
    stride_along,
    substitute,
    sweeps,
    value_range,
    volume,
    walk,
)

_LONGEST_PLAIN_SUM = 256
"""A float32 accumulator takes no more additions than this before it is emptied into a float64."""
_BLOCK_AXIS = 1001
_NOWHERE = Pointer(-1, DType.BOOL)


class TaskEmitter:
    """Emits a task. The vector loop is inside each sweep if its axis is an inner one, and else around them."""

    def __init__(self, code: Emitter, kernel: Kernel, plan: LoopPlan) -> None:
        self.code, self.kernel, self.plan = code, kernel, plan
        self._pointer_numbers = itertools.count(len(kernel.pointers))
        self._kept_bytes = 0
        self._prefetches: list[Stream] = []
        self._extents = {axis: axis.extent for axis in looped_axes(kernel)}
        if kernel.limit is not None:
            first = looped_axes(kernel)[0]
            self._extents[first] = smaller(first.extent, kernel.limit)

    def emit(self, spans: Spans) -> None:
        code, plan = self.code, self.plan
        stores, write_back = self._stage_transposes(spans)
        if plan.axis is not None and plan.axis in spans and plan.across is None:
            self._prefetches = next_runs(self.kernel, plan.axis)
        elif plan.axis is not None and plan.axis in spans and plan.across is not None and plan.across in spans:
            starts = {axis: span[0] for axis, span in spans.items()}
            self._prefetches = next_tile(self.kernel, plan.axis, plan.across, starts, plan.chunks)
        code.streamed = {store.target for store in plan.streamed}
        with loops(code, spans, skip=plan.axis):
            if plan.axis is None or plan.axis not in spans:
                self._rows(stores)
            elif plan.banded:
                self._bands(stores, spans[plan.axis])
            else:
                has_scan = any(isinstance(node, Scan) for node in self.kernel.nodes)
                inside = None if has_scan or self.kernel.limit is not None else self.kernel.inner
                vector_loop(code, plan, spans[plan.axis], stores, self._row, inside, code.stashed)
        for line in write_back:
            code.line(line.text)

    def _prefetch(self) -> None:
        code = self.code
        if code.lanes and not code.lanes.count:
            for pointer, address in self._prefetches:
                code.line(call("prefetch", code.place(pointer, address), 1, code.lanes.width).text)

    def _scratch(self, dtype: DType, count: int) -> Pointer:
        pointer = Pointer(next(self._pointer_numbers), dtype)
        self.code.define(pointer, self.code.variable(call("scratch", element(dtype), count), "kept"))
        return pointer

    def _stage_transposes(self, spans: Spans) -> tuple[list[Store], list[Term]]:
        """Copy transposed inputs to tiles. Returns stores that use tiles, and the lines that empty those."""
        code, axis, across = self.code, self.plan.axis, self.plan.across
        stores, write_back = list(self.kernel.stores), []
        if axis is None or across is None:
            return stores, []
        (left, right), (top, bottom) = (spans.get(side, (0, side.extent)) for side in (axis, across))
        length, breadth = (self.plan.chunks.get(side, hint(side.extent)) for side in (axis, across))
        pitch = -(-length // 16) * 16
        corner = {axis: left, across: top, **{other: span[0] for other, span in spans.items()}}
        within = ((across - top) * pitch + axis - left,)
        for access in self.plan.transposed:
            pointer = access.source if isinstance(access, Load) else access.target
            tile = self._scratch(pointer.dtype, pitch * breadth)
            near = code.place(tile, 0), pitch
            stride = stride_along(access.address, axis)
            assert stride is not None
            far = code.place(pointer, substitute(access.address, corner)), code.index(stride)
            width, height = code.index(right - left), code.index(bottom - top)
            if isinstance(access, Load):
                code.line(call("copy_transposed", *near, *far, width, height).text)
                code.stashed[access] = load(tile, within)
            else:
                stores[stores.index(access)] = replace(access, target=tile, indices=within)
                write_back.append(call("copy_transposed", *far, *near, height, width))
        return stores, write_back

    def _rows(self, stores: Sequence[Store]) -> None:
        """One row, or a block of them with partial results that are carried in their own output."""
        serial = self.kernel.serial
        if serial is None:
            return self._row(stores)
        carried = {s: s.value for s in stores if isinstance(s.value, Reduce) and s.value.over == (serial,)}
        self._row([replace(s, value=const(r.op.identity(r.dtype), r.dtype)) for s, r in carried.items()])
        with loop(self.code, serial, (0, self._extents[serial])):
            updates = {s: replace(s, value=r.body, combine=r.op) for s, r in carried.items()}
            self._row([updates.get(store, store) for store in stores])

    def _row(self, stores: Sequence[Store]) -> None:
        code = self.code
        passes, last = sweeps(replace(self.kernel, stores=tuple(stores)))
        stashed_before = dict(code.stashed)
        settled: list[Node] = []
        for number, sweep in enumerate(passes):
            if self.plan.axis in self.kernel.inner:
                self._prefetches = next_row(self.kernel, self.plan.axis) if number == 1 else []
            kept = self._keep(sweep, passes[number + 1 :])
            keeping = [Store(place.source, place.indices, value) for value, place in kept.items()]
            results = self._sweep(replace(sweep, stores=(*sweep.stores, *keeping)), settled)
            for reduction, result in zip(sweep.reductions, results, strict=True):
                code.define(reduction, code.variable(result, COMBINERS[reduction.op][:3], code.depth))
            code.stashed.update(kept)
            settled += sweep.reductions
        if not self.kernel.inner:
            self._prefetch()
        code.store(last)
        code.stashed = stashed_before

    def _keep(self, sweep: Sweep, later: Sequence[Sweep]) -> dict[Expr, Load]:
        """Where each costly value waits: in an output that is yet to be written, or else on the stack."""
        kernel, axis, stashed = self.kernel, self.plan.axis, self.code.stashed
        if not later or axis is None:
            return {}
        is_one_step = kernel.inner == (axis,) and isinstance(axis.extent, int) and axis.extent <= self.plan.width
        if is_one_step and not any(isinstance(node, Scan) for node in kernel.nodes):
            return {}  # LLVM finds the value in its registers
        taken = {node.source for node in (*kernel.nodes, *stashed.values()) if isinstance(node, Load)}
        outputs = [
            store
            for store in later[-1].stores
            if store.mask is None and not store.combine and not store.scatters and store.target not in taken
            if stride_along(store.address, axis) == 1 and store.axes >= set(kernel.inner)
        ]
        longest = value_range(volume(kernel.inner))[1]
        kept = {}
        for value in worth_keeping(sweep, later, axis, stashed):
            if value.axes.isdisjoint(kernel.inner):
                continue
            output = next((store for store in outputs if store.target.dtype is value.dtype), None)
            if output is not None:
                outputs.remove(output)
                kept[value] = Load(output.target, output.indices, None)
            elif axis in kernel.inner and self._kept_bytes + longest * value.dtype.itemsize <= tuning.KEPT_BYTES:
                self._kept_bytes += int(longest) * value.dtype.itemsize
                order = sorted(kernel.inner, key=lambda other: other is axis)
                position = flatten(order, [other.extent for other in order])
                kept[value] = Load(self._scratch(value.dtype, int(longest)), (position,), None)
        return kept

    def _is_long(self, fold: Reduce | Scan, lanes: int = 1) -> bool:
        is_sum = fold.op is Op.ADD and fold.dtype is DType.FLOAT32
        return is_sum and value_range(volume(fold.over))[1] > _LONGEST_PLAIN_SUM * lanes

    def _start(self, fold: Reduce | Scan, dtype: DType, depth: int, lanes: int = 0) -> Term:
        """A new accumulator. Without `lanes`, it is as wide as the fold's result."""
        if not lanes:
            lanes = self.code.lanes.width if self.code.lanes and self.code.varies(fold) else 1
        return self.code.variable(Term(literal(fold.op.identity(fold.dtype), dtype, True, lanes)), "acc", depth)

    def _scans(self, sweep: Sweep) -> list[Scan]:
        nodes = walk(sweep_roots(sweep), lambda node: isinstance(node, Reduce) or node in self.code.stashed)
        return [node for node in nodes if isinstance(node, Scan) and node not in self.code.stashed]

    def _sweep(self, sweep: Sweep, settled: Sequence[Node]) -> list[Term]:
        """One pass over a row. Returns the results of its reductions."""
        code, plan, inner = self.code, self.plan, self.kernel.inner
        extents = {axis: self._extents[axis] for axis in inner}
        code.carries = {
            scan: self._start(scan, DType.FLOAT64 if self._is_long(scan) else scan.dtype, code.depth)
            for scan in self._scans(sweep)
        }
        lanes = plan.width if plan.axis in inner else 1
        if not any(self._is_long(reduction, lanes) for reduction in sweep.reductions):
            return self._accumulate(sweep, {axis: (0, extent) for axis, extent in extents.items()}, settled)

        units = {plan.axis: lanes} if plan.axis in inner else {}
        blocks = TileGrid.of(_BLOCK_AXIS, extents, cut(inner, _LONGEST_PLAIN_SUM * lanes, units))
        wide = [DType.FLOAT64 if self._is_long(r, lanes) else r.dtype for r in sweep.reductions]
        totals = [self._start(r, dtype, code.depth) for r, dtype in zip(sweep.reductions, wide, strict=True)]
        with loop(code, blocks.counter, (0, blocks.counter.extent), name="block"):
            partials = self._accumulate(sweep, blocks.spans, settled)
            for reduction, total, partial in zip(sweep.reductions, totals, partials, strict=True):
                code.line(f"{total.text} = {combined(reduction.op, total, call('cast_like', partial, total)).text}")
        return [call("cast", total, element(r.dtype)) for r, total in zip(sweep.reductions, totals, strict=True)]

    def _accumulate(self, sweep: Sweep, spans: Spans, settled: Sequence[Node]) -> list[Term]:
        """Loop over a block of the inner axes. Returns the reductions of that block."""
        code, plan, home = self.code, self.plan, self.code.depth
        along_lanes = plan.axis in spans
        count = len(sweep.reductions)
        accumulators: list[dict[int, Term]] = [{} for _ in sweep.reductions]

        def step(stores: Sequence[Store]) -> None:
            self._prefetch()
            values = code.store(stores[count:], [store.value for store in stores[:count]])
            lanes = code.lanes if along_lanes else None
            width = lanes.width if lanes else 0
            for reduction, by_width, value in zip(sweep.reductions, accumulators, values, strict=True):
                if width not in by_width:
                    by_width[width] = self._start(reduction, reduction.dtype, home, width)
                updated = combined(reduction.op, by_width[width], value)
                if lanes and lanes.count:
                    updated = call("where", call("first_lanes", lanes.count, width), updated, by_width[width])
                code.line(f"{by_width[width].text} = {updated.text}")

        # The bodies of reductions travel as stores to nowhere, so that a region simplifies them too.
        stores = [*(Store(_NOWHERE, (0,), reduction.body) for reduction in sweep.reductions), *sweep.stores]
        with loops(code, spans, skip=plan.axis):
            if plan.axis is not None and plan.axis in spans:
                inside = None if code.carries else ()
                vector_loop(code, plan, spans[plan.axis], stores, step, inside, {*settled, *code.stashed})
            else:
                step(stores)
        return [_finish(*pair) for pair in zip(sweep.reductions, accumulators, strict=True)]

    def _bands(self, stores: Sequence[Store], span: tuple[Index, Index]) -> None:
        """Sweep a wide block of columns a few rows at a time, with the running results on the stack."""
        code, plan, kernel = self.code, self.plan, self.kernel
        assert plan.axis is not None
        column = plan.axis - span[0]
        passes, last = sweeps(replace(kernel, stores=tuple(stores)))
        for sweep in passes:
            folds: list[Reduce | Scan] = [*sweep.reductions, *self._scans(sweep)]
            slots = {}
            for fold in folds:
                is_long = self._is_long(fold, 1 if isinstance(fold, Scan) else 4)
                slots[fold] = slot = self._scratch(DType.FLOAT64 if is_long else fold.dtype, tuning.WIDEST_BAND)
                identity = literal(fold.op.identity(fold.dtype), slot.dtype, True, plan.width)
                code.line(call("fill", code.place(slot, 0), identity, code.index(span[1] - span[0])).text)
            self._band_sweep(sweep, slots, span)
            code.stashed.update({r: load(slots[r], (column,)).to(r.dtype) for r in sweep.reductions})
        if last:
            vector_loop(code, plan, span, last, code.store)

    def _band_sweep(self, sweep: Sweep, slots: dict[Reduce | Scan, Pointer], span: tuple[Index, Index]) -> None:
        code, plan, inner = self.code, self.plan, self.kernel.inner
        assert plan.axis is not None
        column = plan.axis - span[0]
        nodes = walk(sweep_roots(sweep), lambda node: isinstance(node, Reduce))
        accesses: list[Load | Store] = [*sweep.stores, *(node for node in nodes if isinstance(node, Load))]
        streams = sum(plan.axis in a.axes and not a.axes.isdisjoint(inner) for a in accesses)
        height = max(tuning.BAND_STREAMS // max(streams, 1), 2)
        bands = TileGrid.of(_BLOCK_AXIS, {axis: self._extents[axis] for axis in inner}, cut(inner, height, {}))

        def step(_: Sequence[Store]) -> None:
            assert code.lanes is not None
            places = {fold: code.place(slot, column) for fold, slot in slots.items()}
            running = {fold: call("load", place, code.lanes.width) for fold, place in places.items()}
            code.carries = {
                fold: code.variable(running[fold], "acc", code.depth) for fold in slots if isinstance(fold, Scan)
            }
            partials = self._accumulate(sweep, bands.spans, ())
            for reduction, partial in zip(sweep.reductions, partials, strict=True):
                widened = call("cast", partial, element(slots[reduction].dtype))
                code.line(call("store", places[reduction], combined(reduction.op, running[reduction], widened)).text)
            for scan, carry in code.carries.items():
                code.line(call("store", places[scan], carry).text)

        with loop(code, bands.counter, (0, bands.counter.extent), name="band"):
            vector_loop(code, plan, span, (), step)


def _finish(reduction: Reduce, by_width: dict[int, Term]) -> Term:
    """Combine the accumulators of one reduction, widest first. Width 0 stands for one not along the lanes."""
    if not by_width:
        return Term(literal(reduction.op.identity(reduction.dtype), reduction.dtype, typed=True))
    widths = sorted(by_width, reverse=True)
    result = by_width[widths[0]]
    for width in widths[1:]:
        result = combined(reduction.op, call("fold", result, COMBINERS[reduction.op], width), by_width[width])
    return call("fold", result, COMBINERS[reduction.op]) if widths[0] else result
