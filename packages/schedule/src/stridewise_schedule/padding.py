"""Odd sizes around matrix products: private buffers get aligned rows, and the library gets sizes that it likes."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from stridewise_ir import (
    TRUE,
    Buffer,
    Call,
    Compute,
    Expr,
    Index,
    Matmul,
    Placement,
    Product,
    Program,
    Step,
    Store,
    Target,
    View,
    axes_for,
    ceil_div,
    const,
    dense_strides,
    load,
    nonnegative,
    positions,
    stride_order,
    where,
)

from .moving import copy_step, is_movable, is_only_saved, moved_program
from .usage import Usage, is_barrier

_SHORTEST_PADDED_ROW = 256  # padding then costs little memory


def pad_products(
    program: Program, targets: Mapping[str, Target], placements: Mapping[str, Placement], saved: Collection[int]
) -> Program:
    moves = _roomy_buffers(program, targets, saved)
    program = moved_program(program, moves)
    widener = _Widener({new: old.shape for old, new in moves.items()})
    for step in program.steps:
        if isinstance(step, Product) and (multiple := placements[step.result.buffer.name].multiple) > 1:
            widener.add_widened(step, multiple)
        else:
            widener.add(step)
    return replace(program, steps=tuple(widener.steps))


def _roomy_buffers(program: Program, targets: Mapping[str, Target], saved: Collection[int]) -> dict[Buffer, Buffer]:
    """For each private buffer with odd rows that a matmul touches, one with longer rows to take its place."""
    usage = Usage(program)
    moves: dict[Buffer, Buffer] = {}
    for step in program.steps:
        if not isinstance(step, Product) or not isinstance(step.form, Matmul) or step.accumulator.is_integer:
            continue
        for buffer in (view.buffer for view in (*step.operands, step.result)):
            target = targets.get(buffer.device_type)
            new = _with_room(buffer, target.traits.row_alignment) if target else None
            if new is None or buffer in moves or buffer in usage.given:
                continue
            calls = [w.library if isinstance(w, Product) else w for w in usage.writers[buffer]]
            allocated = all(buffer in call.writes for call in calls if isinstance(call, Call))
            if allocated and is_only_saved(buffer, new, program, saved) and is_movable(buffer, new, usage):
                moves[buffer] = new
    return moves


def _with_room(buffer: Buffer, alignment: int) -> Buffer | None:
    shape = [n for n in buffer.shape if isinstance(n, int)]
    if not alignment or len(shape) < len(buffer.shape) or not all(isinstance(s, int) for s in buffer.strides):
        return None
    order = stride_order(buffer.strides)
    long = [d for d in order if shape[d] > 1]
    if len(long) < 2 or shape[long[-1]] < _SHORTEST_PADDED_ROW or shape[long[-1]] * buffer.dtype.itemsize % 16 == 0:
        return None
    unit = alignment // buffer.dtype.itemsize
    room = tuple(_rounded(n, unit) if d == long[-1] else n for d, n in enumerate(shape))
    return replace(buffer, shape=room, strides=dense_strides(room, order))


def _rounded(size: Index, unit: int) -> Index:
    return ceil_div(size, unit) * unit


class _Widener:
    """Rounds up the sizes of matmuls. The operands are zero beyond the true depth, and more results are ignored."""

    def __init__(self, used: Mapping[Buffer, tuple[Index, ...]]) -> None:
        self.steps: list[Step] = []
        self._used = used
        """The part of each roomy buffer that holds values."""
        self._copies: dict[tuple[View, tuple[Index, ...]], View] = {}

    def add(self, step: Step) -> None:
        self.steps.append(step)
        if is_barrier(step):
            self._copies = {}
        elif self._copies:
            self._copies = {key: copy for key, copy in self._copies.items() if key[0].buffer not in step.defines}

    def add_widened(self, step: Product, multiple: int) -> None:
        (left, right), result = step.operands, step.result
        *biases, _, _ = step.library.args
        batch, rows, depth = left.shape
        columns = right.shape[2]
        along_rows = {view.shape[d] for view in (left, right, result) for d in (1, 2) if view.strides[d] == 1}
        m, k, n = (_rounded(size, multiple) if size in along_rows else size for size in (rows, depth, columns))
        if (m, k, n) == (rows, depth, columns) or any(bias.shape != (columns,) for bias in biases):
            return self.add(step)
        wanted = (left, (batch, m, k)), (right, (batch, k, n))
        operands = [self._operand(step, view, shape, zeroed=k != depth) for view, shape in wanted]
        biases = [self._operand(step, bias, (n,), zeroed=False) for bias in biases]
        wide = self._extended(result, (batch, m, n))
        if wide is None:
            wide = self._buffer_like(step, result, (batch, m, n)).whole
        rank = len(step.library.args[-1].shape)
        a, b, out = (View(x.buffer, x.shape[-rank:], x.strides[-rank:], x.offset, x.dtype) for x in (*operands, wide))
        library = replace(
            step.library, args=(*biases, a, b), kwargs={**step.library.kwargs, "out": out}, writes=(wide.buffer,)
        )
        self.add(replace(step, library=library))
        if wide.buffer is not result.buffer:
            shape = self._used.get(result.buffer, result.buffer.shape)
            part = View(wide.buffer, shape, wide.strides[-rank:], 0, wide.dtype)
            self.add(copy_step(result.buffer, part, step.origins))

    def _extended(self, view: View, shape: tuple[Index, ...]) -> View | None:
        """`view` with longer rows, if they are the rows of a buffer that has just that much room."""
        if shape == view.shape:
            return view
        used = self._used.get(view.buffer, ())
        room = [(old, new) for old, new in zip(used, view.buffer.shape) if old != new]
        growth = [(old, new) for old, new in zip(view.shape, shape) if old != new]
        if growth != room:
            return None
        steps = [view.offset, *(s for old, new, s in zip(view.shape, shape, view.strides) if 1 != old == new)]
        along = next(s for old, new, s in zip(view.shape, shape, view.strides) if old != new)
        fits = along == 1 and all(step % room[0][1] == 0 for step in steps)
        return View(view.buffer, shape, view.strides, view.offset, view.dtype) if fits else None

    def _operand(self, step: Product, view: View, shape: tuple[Index, ...], zeroed: bool) -> View:
        if (extended := self._extended(view, shape)) is not None:
            if zeroed:
                self._zero_room(step, view.buffer)
            return extended
        if len(shape) == 3 and view.strides[1] == 1 != view.strides[2]:  # it shares the copy of its transpose
            return _transposed(self._operand(step, _transposed(view), (shape[0], shape[2], shape[1]), zeroed))
        if (view, shape) not in self._copies:
            copy, axes = self._buffer_like(step, view, shape).whole, axes_for(shape)
            at = positions(axes)
            inside: Expr = TRUE
            for position, size in zip(at, view.shape):
                inside &= nonnegative(size - 1 - position)
            value = where(inside, load(view, at, inside), 0)
            self.steps.append(Compute(axes, Store(copy, at, value), origins=step.origins))
            self._copies[view, shape] = copy
        return self._copies[view, shape]

    def _zero_room(self, step: Product, buffer: Buffer) -> None:
        starts = [used if used != size else 0 for used, size in zip(self._used[buffer], buffer.shape)]
        axes = axes_for([size - start for size, start in zip(buffer.shape, starts)])
        at = tuple(position + start for position, start in zip(positions(axes), starts))
        self.steps.append(Compute(axes, Store(buffer.whole, at, const(0, buffer.dtype)), origins=step.origins))

    def _buffer_like(self, step: Product, view: View, shape: tuple[Index, ...]) -> Buffer:
        name = f"{step.result.buffer.name}_wide{len(self.steps)}"
        return Buffer(name, view.dtype, shape, dense_strides(shape), view.buffer.device)


def _transposed(view: View) -> View:
    (batch, rows, columns), (apart, down, across) = view.shape, view.strides
    return View(view.buffer, (batch, columns, rows), (apart, across, down), view.offset, view.dtype)
