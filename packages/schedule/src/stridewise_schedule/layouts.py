"""Strides for private buffers: channels-last around convolutions, and aligned rows around matrix products."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from stridewise_ir import (
    Buffer,
    Compute,
    Load,
    Matmul,
    Placement,
    Product,
    Program,
    Step,
    Target,
    View,
    ceil_div,
    dense_strides,
    is_dense,
    leaves,
    stride_order,
    variables,
)

from .moving import can_move, copy_step, move_step, move_tree, moved_view
from .usage import Usage

_CHANNELS_LAST = (0, 2, 3, 1)
_SHORTEST_PADDED_ROW = 256  # padding then costs little memory


def choose_layouts(
    program: Program,
    targets: Mapping[str, Target],
    placements: Mapping[str, Placement],
    pad_strides: bool,
    unseen: Collection[int],
    input_strides: Mapping[int, Sequence[int]],
) -> Program:
    program = _accept_input_strides(program, input_strides)
    # A library's backward gets eager's strides, so in training channels-last would only add copies.
    wanted = {name for name, p in placements.items() if p.channels_last and (p.generated or not unseen)}
    if wanted:
        program = _carry_channels_last(program, wanted)
        program = _copy_to_channels_last(program, wanted, placements)
    return _pad_rows(program, targets, unseen) if pad_strides else program


def _moved(program: Program, moves: Mapping[Buffer, Buffer]) -> Program:
    if not moves:
        return program
    steps = tuple(move_step(step, moves) for step in program.steps)
    return replace(program, steps=steps, outputs=move_tree(program.outputs, moves))


def _is_movable(old: Buffer, new: Buffer, usage: Usage) -> bool:
    steps = usage.writers[old] + usage.readers[old]
    return old not in usage.shared and is_dense(old.whole) and all(can_move(step, old, new) for step in steps)


def _accept_input_strides(program: Program, strides: Mapping[int, Sequence[int]]) -> Program:
    usage = Usage(program)
    inputs = list(program.inputs)
    moves, copies = {}, []
    for position, given in strides.items():
        old = inputs[position]
        if isinstance(old, Buffer) and old.strides != tuple(given):
            new = inputs[position] = replace(old, name=f"{old.name}_padded", strides=tuple(given))
            if old not in usage.returned and _is_movable(old, new, usage):
                moves[old] = new
            else:
                copies.append(copy_step(old, new.whole))
    return _moved(replace(program, inputs=tuple(inputs), steps=(*copies, *program.steps)), moves)


def _is_channels_last(view: View) -> bool:
    wanted = dense_strides(view.shape, _CHANNELS_LAST)
    return all(n == 1 or a == b for n, a, b in zip(view.shape, view.steps, wanted))


def _carry_channels_last(program: Program, convolutions: Collection[str]) -> Program:
    """Lay out the convolutions' private operands channels-last, and whatever is computed from those."""
    usage = Usage(program)
    moves: dict[Buffer, Buffer] = {}

    def turn(buffer: Buffer) -> None:
        if len(buffer.shape) == 4 and buffer not in moves and usage.is_private(buffer):
            new = replace(buffer, strides=dense_strides(buffer.shape, _CHANNELS_LAST))
            products = [step for step in usage.writers[buffer] if isinstance(step, Product)]
            if all(p.result.buffer.name in convolutions for p in products) and _is_movable(buffer, new, usage):
                moves[buffer] = new

    for step in program.steps:
        if isinstance(step, Product) and step.result.buffer.name in convolutions:
            for view in (step.operands[0], step.result):
                if view.shape == view.buffer.shape:
                    turn(view.buffer)
        elif isinstance(step, Compute):
            sources: list[Any] = [node.source for node in step.nodes if isinstance(node, Load)]
            if any(view.buffer in moves and view.shape == view.buffer.shape for view in sources):
                turn(step.buffer)
    return _moved(program, moves)


def _copy_to_channels_last(
    program: Program, convolutions: Collection[str], placements: Mapping[str, Placement]
) -> Program:
    """Copy whatever operand or result could not be laid out channels-last itself."""
    steps: list[Step] = []
    copies: dict[View, View] = {}

    def turned(view: View, name: str) -> Buffer:
        return Buffer(name, view.dtype, view.shape, dense_strides(view.shape, _CHANNELS_LAST), view.buffer.device)

    for step in program.steps:
        if not isinstance(step, Product) or (name := step.result.buffer.name) not in convolutions:
            steps.append(step)
            copies = {view: copy for view, copy in copies.items() if view.buffer not in step.defines}
            continue
        operands = step.operands[: 1 if placements[name].generated else 2]
        for number, view in enumerate(operands):
            if view not in copies and not _is_channels_last(view):
                copies[view] = turned(view, f"{name}_operand{number}").whole
                steps.append(copy_step(copies[view].buffer, view, step.origins))
        swap = {view: copies[view] for view in operands if view in copies}
        args = tuple(swap.get(x, x) if isinstance(x, View) else x for x in step.library.args)
        swapped = tuple(swap.get(view, view) for view in step.operands)
        step = replace(step, operands=swapped, library=replace(step.library, args=args))
        if _is_channels_last(step.result) or placements[name].generated:
            steps.append(step)  # a kernel's epilogue stores in any layout
        else:
            steps += _through_temporary(step, turned(step.result, f"{name}_turned"))
    return replace(program, steps=tuple(steps))


def _through_temporary(step: Product, temporary: Buffer) -> list[Step]:
    result = step.result.buffer
    library = move_step(step.library, {result: temporary})
    return [replace(step, library=library), copy_step(result, temporary.whole, step.origins)]


def _pad_rows(program: Program, targets: Mapping[str, Target], unseen: Collection[int]) -> Program:
    usage = Usage(program)
    seen = set(variables([output for n, output in enumerate(program.outputs) if n not in unseen]))
    saved = [view for n in unseen for view in leaves(program.outputs[n]) if isinstance(view, View)]
    moves: dict[Buffer, Buffer] = {}
    for step in program.steps:
        if not isinstance(step, Product) or not isinstance(step.form, Matmul):
            continue
        for buffer in (view.buffer for view in (*step.operands, step.result)):
            target = targets.get(buffer.device_type)
            new = _padded(buffer, target.traits.row_alignment) if target else None
            if new is None or buffer in moves or buffer in usage.given or buffer in seen:
                continue
            allocated = all(not isinstance(w, Product) or buffer in w.library.writes for w in usage.writers[buffer])
            reachable = all(moved_view(view, new) is not None for view in saved if view.buffer is buffer)
            if allocated and reachable and _is_movable(buffer, new, usage):
                moves[buffer] = new
    return _moved(program, moves)


def _padded(buffer: Buffer, alignment: int) -> Buffer | None:
    shape = [n for n in buffer.shape if isinstance(n, int)]
    if not alignment or len(shape) < len(buffer.shape) or not all(isinstance(s, int) for s in buffer.strides):
        return None
    order = stride_order(buffer.strides)
    long = [d for d in order if shape[d] > 1]
    if len(long) < 2 or shape[long[-1]] < _SHORTEST_PADDED_ROW or shape[long[-1]] * buffer.dtype.itemsize % 16 == 0:
        return None
    unit = alignment // buffer.dtype.itemsize
    room = [ceil_div(n, unit) * unit if d == long[-1] else n for d, n in enumerate(shape)]
    return replace(buffer, strides=dense_strides(room, order))
