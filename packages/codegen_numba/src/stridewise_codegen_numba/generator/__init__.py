"""A kernel as Numba source, whose entry is `launch(pool, threads, args)`.

`args` points to the kernel's arguments as 64-bit words. The three words before them are the number of runs
of a batched kernel, the number of threads, and the faults so far.
"""

from __future__ import annotations

import math
import textwrap
from collections.abc import Sequence
from dataclasses import replace

from stridewise_codegen_numba import tuning
from stridewise_codegen_numba.generator.emitter import Emitter, Term, call
from stridewise_codegen_numba.generator.loops import TileGrid, loop
from stridewise_codegen_numba.generator.plan import LoopPlan, looped_axes, plan_kernel
from stridewise_codegen_numba.generator.printing import element
from stridewise_codegen_numba.generator.ragged import with_limit
from stridewise_codegen_numba.generator.tasks import TaskEmitter
from stridewise_codegen_numba.generator.unrolling import jammed, unrolled
from stridewise_codegen_numba.machine import Machine
from stridewise_ir import (
    FALSE,
    Axis,
    Index,
    Kernel,
    Scalar,
    Symbol,
    ceil_div,
    hint,
    larger,
    product,
    smaller,
    volume,
)

_IMPORT = "from stridewise_codegen_numba.vectors import *"
LAUNCH, TASKS = "def launch(pool, threads, args):", "def tasks(begin, end, args):"
_TASK_AXIS = 1000
_THREADS = Symbol("threads", 1, None, 2)
BEGIN, END, _BAND = Symbol("begin", 0, None, 0), Symbol("end", 0, None, 1), Symbol("band", 1, None, 512)


def generate(kernel: Kernel, machine: Machine) -> str:
    kernel = replace(kernel, stores=tuple(store for store in kernel.stores if store.mask is not FALSE))
    if not kernel.stores or volume(kernel.outer) == 0:
        return module((LAUNCH, []))
    kernel = with_limit(kernel)
    forms = [
        (form, plan_kernel(form, machine))
        for form in (kernel, unrolled(kernel), jammed(kernel))
        if form and form.stores
    ]
    kernel, plan = min(forms, key=lambda form: form[1].work * hint(volume(form[0].outer + looped_axes(form[0]))))
    tiling = _tiling(kernel, plan)
    size = volume(kernel.outer + looped_axes(kernel))
    is_small = isinstance(size, int) and size * plan.work <= tuning.THREAD_WORK and plan.across is None
    if not kernel.batched and ((is_small and not plan.banded) or tiling.counter.extent == 1) and not plan.streamed:
        code = _emitter(kernel, plan)
        TaskEmitter(code, kernel, plan).emit({axis: (0, axis.extent) for axis in kernel.outer})
        return module((LAUNCH, code.scopes[0].lines))

    code = _emitter(kernel, plan)
    if kernel.batched:
        code.parameters["faults"] = Term("pointer(faults, int64)")
    with loop(code, tiling.counter, (BEGIN, END), name="task"):
        TaskEmitter(code, kernel, plan).emit(tiling.spans)
    tasks = code.scopes[0].lines + (["finish_streams()"] if plan.streamed else [])

    code = _emitter(kernel, plan, "run" if kernel.batched else "args")
    count = code.index(tiling.counter.extent).text
    if kernel.batched:
        return _batched(kernel, plan, tasks, [*code.scopes[0].lines, f"count = {count}"])
    task_size = product(smaller(_chunk(plan, axis), axis.extent) for axis in kernel.outer)
    grain = math.ceil(tuning.THREAD_WORK / plan.work) // larger(task_size * volume(looped_axes(kernel)), 1)
    code.line(call("parallel", "pool", "tasks", count, code.index(larger(grain, 1)), "args").text)
    return module((TASKS, tasks), (LAUNCH, code.scopes[0].lines))


def module(*functions: tuple[str, list[str]], imports: Sequence[str] = ()) -> str:
    """Source with a function for each header and its lines."""
    texts = [header + "\n" + textwrap.indent("\n".join(lines or ["pass"]), "    ") for header, lines in functions]
    return "\n\n\n".join(["\n".join([_IMPORT, *imports]), *texts]) + "\n"


def _chunk(plan: LoopPlan, axis: Axis) -> Index:
    return _BAND * plan.width if plan.banded and axis is plan.axis else plan.chunks[axis]


def _tiling(kernel: Kernel, plan: LoopPlan) -> TileGrid:
    if plan.banded:
        plan = replace(plan, chunks=dict.fromkeys(kernel.outer, 1))
    chunks = {axis: _chunk(plan, axis) for axis in kernel.outer}
    return TileGrid.of(_TASK_AXIS, {axis: axis.extent for axis in kernel.outer}, chunks)


def kernel_emitter(kernel: Kernel, args: str = "args") -> Emitter:
    """For a function that has the kernel's `args`, and may have the `BEGIN` and the `END` of its tasks."""
    code = Emitter()
    for slot, pointer in enumerate(kernel.pointers):
        code.parameters[pointer] = call("pointer", f"{args}[{slot}]", element(pointer.dtype))
    for slot, number in enumerate(kernel.numbers, len(kernel.pointers)):
        typed = isinstance(number, Scalar) and call("load", call("pointer", f"{args} + {slot}", element(number.dtype)))
        code.parameters[number] = typed or Term(f"{args}[{slot}]")
    code.parameters.update({BEGIN: Term("begin"), END: Term("end"), _THREADS: Term("args[-2]")})
    code.parameters["faults"] = Term("args - 1")
    return code


def _emitter(kernel: Kernel, plan: LoopPlan, args: str = "args") -> Emitter:
    code = kernel_emitter(kernel, args)
    if plan.banded and plan.axis is not None:
        # As wide as can be while each thread still gets a block of columns.
        others = volume(axis for axis in kernel.outer if axis is not plan.axis)
        steps = ceil_div(plan.axis.extent, plan.width)
        shares = ceil_div(_THREADS, larger(others, 1))
        blocks = shares * ceil_div(steps, shares * (tuning.WIDEST_BAND // plan.width))
        code.define(_BAND, code.variable(code.index(larger(ceil_div(steps, larger(blocks, 1)), 1)), "band"))
    return code


def _batched(kernel: Kernel, plan: LoopPlan, tasks: list[str], counting: list[str]) -> str:
    """Number the tasks of all the runs in one sequence, and give each thread a stretch of it."""

    def over_runs(*lines: str) -> list[str]:
        step = len(kernel.parameter_types)
        body = [f"run = args + {step} * number", *counting, *lines]
        return [
            "first = 0",
            "for number in range(args[-3]):",
            *(f"    {x}" for x in (*body, "first += count")),
        ]

    grain = max(int(tuning.THREAD_WORK / plan.work / math.prod(plan.chunks.values())), 1)
    share = "call(run_tasks, maximum(begin - first, 0), minimum(end - first, count), run, args - 1)"
    return module(
        ("def run_tasks(begin, end, args, faults):", tasks),
        (TASKS, over_runs(share)),
        (LAUNCH, [*over_runs(), f"parallel(pool, tasks, first, {grain}, args)"]),
    )
