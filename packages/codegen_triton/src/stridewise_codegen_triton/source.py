"""Writes one variant of a kernel as a Triton function."""

import re
from dataclasses import dataclass, replace
from typing import Any

from stridewise_ir import DType, Kernel, Pointer, Reduce, Scalar, const, hint, volume

from . import tuning
from .nest import GridNest, Pattern
from .operators import filled
from .sweeps import RowWriter
from .tiling import tile_counts
from .values import Setting, Values
from .variants import Variant

_HEADER = """\
import triton
import triton.language as tl
from triton.language.extra.cuda import libdevice

from stridewise_codegen_triton import language as sw

"""
_SIGNATURE_TYPES = {"bool": "u8", "bfloat": "bf", "float": "fp", "uint": "u", "int": "i"}


@dataclass(frozen=True)
class Source:
    """A Triton function, and all that compiling and calling it takes."""

    name: str
    text: str
    types: tuple[str, ...]
    """Triton's name for the type of each argument of one run."""
    aligned: tuple[int, ...]
    """The arguments that are multiples of 16."""
    warps: int
    overlaps: bool
    runs: int = 0
    """If batched: the one parameter is a tuple of this many runs, each led by the number of its first program."""
    resident: int = 0
    """If not 0: only this many programs need fit on a multiprocessor, so a thread may have more registers."""
    by_warps: bool = False
    """Each `tl.dot` is made of the instructions of single warps, even where groups of warps have their own."""


def parameter_names(kernel: Kernel) -> dict[Any, str]:
    numbers = {x: f"{'c' if isinstance(x, Scalar) else 's'}{n}" for n, x in enumerate(kernel.numbers)}
    return {**{pointer: str(pointer) for pointer in kernel.pointers}, **numbers}


def write_source(nest: GridNest, variant: Variant, setting: Setting) -> Source:
    values = Values(nest, variant, setting)
    begin(values, setting)
    chunk = _locate(values)
    writer = RowWriter(values)
    if nest.is_pointwise:
        writer.write_chunk(nest.stores, chunk)
    else:
        if not variant.tiling.loops:
            writer.hold()
        if nest.form is Pattern.CARRIED:
            _carry(writer)
        else:
            writer.write_rows(nest.stores)
    return finish(values, setting)


def _batched_runs(kernel: Kernel) -> int:
    return max(tuning.MOST_BATCHED_WORDS // (len(kernel.parameter_types) + 1), 1) if kernel.batched else 0


def finish(values: Values, setting: Setting) -> Source:
    """The function around the lines that have been written."""
    kernel, variant = values.nest.kernel, values.variant
    names, runs = parameter_names(kernel), _batched_runs(kernel)
    name = "triton_" + re.sub(r"[^A-Za-z0-9_]", "_", kernel.name)
    head = f"@triton.jit\ndef {name}({'runs' if runs else ', '.join(names.values())}):"
    leading = ("i64",) if runs else ()
    types = leading + tuple(map(_signature_type, names))
    aligned = tuple(len(leading) + kernel.pointers.index(pointer) for pointer in variant.aligned)
    text = "\n".join([_HEADER, head, *values.lines, ""])
    return Source(name, text, types, aligned, variant.tiling.warps, setting.overlaps, runs)


def _signature_type(parameter: Any) -> str:
    dtype = parameter.dtype if isinstance(parameter, Pointer | Scalar) else DType.INT64
    name = re.sub("[a-z]+", lambda kind: _SIGNATURE_TYPES[kind[0]], str(dtype))
    return f"*{name}" if isinstance(parameter, Pointer) else name


def begin(values: Values, setting: Setting) -> None:
    """Name the program and the numbers."""
    kernel = values.nest.kernel
    names, runs = parameter_names(kernel), _batched_runs(kernel)
    variant, vector = values.variant, values.nest.vector
    if setting.overlaps:
        values.line("sw.await_earlier_kernels()")
        if hint(volume((*kernel.outer, *kernel.inner))) <= tuning.MOST_POINTS_TO_ADMIT:
            values.line("sw.admit_next_kernel()")
    values.line("program = tl.program_id(0)" + ("" if variant.narrow else ".to(tl.int64)"))
    if runs:
        fields = ", ".join(["first", *names.values()])
        values.line(f"{fields} = runs[0]")
        with (
            values.block(f"for run in tl.static_range(1, {runs})"),
            values.block("if program >= runs[run][0].to(program.dtype)"),
        ):
            values.line(f"{fields} = runs[run]")
        values.line("program -= first.to(program.dtype)")
    for number in values.nest.kernel.numbers:
        name = names[number]
        values.define(number, name)
        if not isinstance(number, Scalar) and variant.narrow:
            values.line(f"{name} = {name}.to(tl.int32)")
        if number in variant.multiples:
            values.line(f"{name} = {name} // {vector} * {vector}  # shows Triton that it is a multiple")


def _locate(values: Values) -> str | None:
    """Split the program's number into its place on each axis. Returns its place along the columns."""
    nest, tiling = values.nest, values.variant.tiling
    tiles, chunks = tile_counts(nest, tiling)
    counts = {"chunk": chunks, "tile": tiles, **{f"block{axis.number}": axis.extent for axis in reversed(nest.grid)}}
    varying = [name for name, count in counts.items() if count not in (0, 1)]
    for name in varying[:-1]:
        count = values.operand(counts[name])
        values.line(f"program, {name} = program // {count}, program % {count}")
    for name in varying[-1:]:
        values.line(f"{name} = program")
    for axis in nest.grid:
        name = f"block{axis.number}"
        values.define(axis, name if name in varying else values.typed(0))
    if nest.form is not Pattern.CARRIED:
        start = "tile" if tiling.rows == 1 else f"tile * {tiling.rows}"
        _name_rows(values, start if "tile" in varying else None)
    return "chunk" if "chunk" in varying else None


def _name_rows(values: Values, start: str | None) -> None:
    nest, tiling = values.nest, values.variant.tiling
    lanes = f"tl.arange(0, {tiling.rows})" + ("[:, None]" if tiling.width > 1 else "")
    if tiling.rows == 1:
        row = start or values.typed(0)
    else:
        row = (f"{start} + " if start else "") + lanes + ("" if values.variant.narrow else ".to(tl.int64)")
    if nest.rows.extent != 1 or any(nest.rows in node.axes for node in nest.nodes):
        values.line(f"row = {row}")
    values.define(nest.rows, "row")
    if tiling.rows > 1 and not (isinstance(nest.row_stop, int) and nest.row_stop % tiling.rows == 0):
        values.row_mask = values.name("present", f"row < {values.text(nest.row_stop)}")


def _carry(writer: RowWriter) -> None:
    """Loop over a block of rows. Partial results stay in registers if the row does, and else in their targets."""
    values, nest, tiling = writer.values, writer.nest, writer.tiling
    totals = {s: s.value for s in nest.stores if isinstance(s.value, Reduce) and s.value.over == (nest.rows,)}
    steps = {store: replace(store, value=node.body, combine=node.op) for store, node in totals.items()}
    starts = {store: const(node.op.identity(node.dtype), node.dtype) for store, node in totals.items()}
    places = [(s, piece) for s in totals for piece in (writer.held if nest.columns in s.axes else [None])]
    if tiling.loops:
        writer.write_rows([replace(store, value=start) for store, start in starts.items()])
        values.line("tl.debug_barrier()")
        places = []
    for store, piece in places:
        start = filled(starts[store].value, store.value.dtype, values.shape(piece))
        writer.carried[steps[store], piece] = values.name("carried", start)
    stop = values.text(nest.row_stop) if values.variant.narrow else values.typed(nest.row_stop)
    with values.block(f"for first_row in tl.range(0, {stop}, {tiling.rows}, num_stages={tiling.stages})"):
        _name_rows(values, "first_row")
        writer.write_rows([*(store for store in nest.stores if nest.rows in store.axes), *steps.values()])
    values.tile_rows = 1
    for store, piece in places:
        node = totals[store]
        values.define(node, writer.fold(writer.carried[steps[store], piece], node.op, node.dtype, True), piece)
        values.store(store, piece)
    writer.write_rows([store for store in nest.stores if nest.rows not in store.axes and store not in totals])
