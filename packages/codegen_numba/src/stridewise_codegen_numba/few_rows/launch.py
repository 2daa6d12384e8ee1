"""One launch in three steps: copy the small operand in the order of the weights, multiply, and run the epilogue.

The first and the last are ordinary kernels. The copy and the sums wait in the kernel's workspace.
"""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import replace

from stridewise_codegen_numba import tuning
from stridewise_codegen_numba.few_rows.placement import has_fewer_columns
from stridewise_codegen_numba.few_rows.plan import Operands, RowsPlan
from stridewise_codegen_numba.few_rows.roundings import with_cheaper_roundings
from stridewise_codegen_numba.few_rows.tiles import Tiles, write_tiles
from stridewise_codegen_numba.generator import generate, module
from stridewise_codegen_numba.generator.emitter import Emitter, Term, call
from stridewise_codegen_numba.machine import LINE_BYTES, Machine
from stridewise_ir import (
    Contraction,
    DType,
    Expr,
    Index,
    Kernel,
    Pointer,
    Store,
    Symbol,
    axes_for,
    ceil_div,
    larger,
    load,
    masked,
    nonnegative,
    positions,
    rewrite_stores,
    smaller,
    substitute,
    value_range,
    where,
)

MANY_ROWS = "many_rows"
"""The name under which the loader supplies the launch for more rows."""
_BEGIN, _END = Symbol("first_task", 0, None, 0), Symbol("last_task", 0, None, 1)


class FewRows:
    """A kernel with contractions. With more than `most` rows it calls `MANY_ROWS`; with None it takes any number."""

    def __init__(self, kernel: Kernel, machine: Machine, cores: int, most: int | None) -> None:
        self._kernel, self._machine = kernel, machine
        (batch, row, column), (depth,) = kernel.outer, kernel.inner
        is_transposed = len(kernel.contractions) == 1 and has_fewer_columns(row.extent, column.extent)
        row, column = (column, row) if is_transposed else (row, column)
        self.limit = None if most is None or value_range(row.extent)[1] <= most else most
        rows = row.extent if self.limit is None else smaller(row.extent, self.limit)
        self.workspace: Index = 0
        self._plans: dict[Contraction, RowsPlan] = {}
        self._factors: dict[Contraction, Index] = {}
        self._sums: dict[Contraction, Index] = {}
        copies: dict[object, Index] = {}
        for node in kernel.contractions:
            factor, weight = (node.right, node.left) if is_transposed else (node.left, node.right)
            weight = with_cheaper_roundings(weight)
            plan = RowsPlan.of(Operands(batch, row, column, depth, factor, weight, node.dtype, rows), machine, cores)
            all_rows = batch.extent * plan.padded_rows
            alike = factor, plan.dtype, plan.along_depth, plan.period if plan.along_depth else 1, all_rows
            if alike not in copies:
                copies[alike] = self._reserve(all_rows * plan.factor_pitch * plan.dtype.itemsize)
            self._plans[node], self._factors[node] = plan, copies[alike]
            self._sums[node] = self._reserve(plan.splits * all_rows * plan.sums_pitch * node.dtype.itemsize)

    def _reserve(self, nbytes: Index) -> Index:
        start = self.workspace
        self.workspace += ceil_div(nbytes, LINE_BYTES) * LINE_BYTES
        return start

    def sources(self) -> tuple[str, dict[str, tuple[str, str]]]:
        """The source of `launch`, and for each other name that it uses, a source and the function in it."""
        copies = {offset: self._plans[node] for node, offset in self._factors.items()}
        kernels = {f"copy{n}": self._copy(plan, offset) for n, (offset, plan) in enumerate(copies.items())}
        tiles = {node: write_tiles(plan) for node, plan in self._plans.items()}
        names = {source: f"tiles{n}" for n, source in enumerate(dict.fromkeys(x.source for x in tiles.values()))}

        tasks = self._emitter()
        count: Index = 0
        for node, each in tiles.items():
            first, last = tasks.index(larger(_BEGIN - count, 0)), tasks.index(smaller(_END - count, each.count))
            with tasks.block(f"if {first.text} < {last.text}"):
                tasks.line(call("call", names[each.source], first, last, self._arguments(tasks, node, each)).text)
            count += each.count

        code, [plan, *_] = self._emitter(), self._plans.values()
        if self.limit is not None:
            with code.block(f"if {code.index(plan.operands.row.extent).text} > {self.limit}"):
                code.line(f"call({MANY_ROWS}, pool, threads, args)")
                code.line("return")
        for name in kernels:
            code.line(f"call({name}, pool, threads, args)")
        work = plan.task_columns * ceil_div(plan.operands.depth.extent, plan.splits) * math.ceil(plan.tile[0] / 2)
        grain = tuning.FEW_ROWS_THREAD_WORK // larger(work, 1) + 1
        code.line(call("parallel", "pool", "tasks", code.index(count), code.index(grain), "args").text)
        code.line("call(epilogue, pool, threads, args)")

        kernels["epilogue"] = self._epilogue()
        linked = {name: (generate(kernel, self._machine), "launch") for name, kernel in kernels.items()}
        entry = module(
            ("def tasks(begin, end, args):", tasks.scopes[0].lines),
            ("def launch(pool, threads, args):", code.scopes[0].lines),
        )
        return entry, linked | {name: (source, "tasks") for source, name in names.items()}

    def _emitter(self) -> Emitter:
        """Every argument is a plain word to it."""
        code, parameters = Emitter(), self._kernel.pointers + self._kernel.numbers
        code.parameters.update({x: Term(f"args[{slot}]") for slot, x in enumerate(parameters)})
        code.parameters.update({_BEGIN: Term("begin"), _END: Term("end")})
        return code

    def _arguments(self, code: Emitter, node: Contraction, tiles: Tiles) -> Term:
        def moved(pointer: Pointer | None, nbytes: Index) -> str:
            return f"{code.parameters[pointer].text} + {code.index(nbytes).operand}"

        words = [
            "address_of(args - 1)",
            moved(self._kernel.workspace, self._factors[node]),
            moved(self._kernel.workspace, self._sums[node]),
            code.index(self._plans[node].operands.column.extent).text,
            *(moved(pointer, start * pointer.dtype.itemsize) for pointer, start in tiles.pointers),
            *(code.parameters[number].text for number in tiles.numbers),
        ]
        table = code.variable(call("scratch", "int64", len(words)), "words")
        for slot, word in enumerate(words):
            code.line(f"store({table.text} + {slot}, {word})")
        return table

    def _with_workspace_as(self, dtype: DType) -> tuple[Kernel, Pointer]:
        *others, last = self._kernel.pointers
        pointer = Pointer(last.number, dtype)
        return replace(self._kernel, inner=(), pointers=(*others, pointer), workspace=None), pointer

    def _copy(self, plan: RowsPlan, offset: Index) -> Kernel:
        """Zeros fill the last tile of rows, and the last step of the depth."""
        batch, row, _, depth = plan.axes
        period, lanes = (plan.period, plan.lanes) if plan.along_depth else (1, 1)
        steps = ceil_div(depth.extent, period * lanes)
        axes = axes_for(
            (batch.extent, plan.padded_rows, *((steps, period, lanes) if period > 1 else (1, 1, steps * lanes)))
        )
        b, m, step, field, lane = positions(axes)
        k = (step * lanes + lane) * period + field
        inside = nonnegative(row.extent - 1 - m) & nonnegative(depth.extent - 1 - k)
        factor = substitute(plan.operands.factor, {batch: b, row: m, depth: k}).to(plan.dtype)
        kernel, copy = self._with_workspace_as(plan.dtype)
        start = offset // plan.dtype.itemsize + (b * plan.padded_rows + m) * plan.factor_pitch
        store = Store(copy, (start + (step * period + field) * lanes + lane,), where(inside, masked(factor, inside), 0))
        return replace(kernel, outer=tuple(axis for axis in axes if axis.extent != 1), stores=(store,))

    def _epilogue(self) -> Kernel:
        kernel, sums = self._with_workspace_as(self._kernel.contractions[0].dtype)

        def summed(node: Contraction, plan: RowsPlan) -> Expr:
            b, m, n, _ = positions(plan.axes)
            start = self._sums[node] // node.dtype.itemsize + (n if plan.along_depth else plan.place_in_vectors(n))
            rows = ((split * plan.operands.batch.extent + b) * plan.padded_rows + m for split in range(plan.splits))
            return functools.reduce(operator.add, (load(sums, [start + row * plan.sums_pitch]) for row in rows))

        stores = rewrite_stores(kernel.stores, {node: summed(node, plan) for node, plan in self._plans.items()})
        return replace(kernel, outer=tuple(axis for axis in kernel.outer if axis.extent != 1), stores=stores)
