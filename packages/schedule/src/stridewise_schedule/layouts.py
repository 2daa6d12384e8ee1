"""Strides for private buffers: channels-last around convolutions, and those that inputs arrive with."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from stridewise_ir import (
    Buffer,
    Compute,
    Load,
    Placement,
    Product,
    Program,
    Step,
    View,
    dense_strides,
    hint,
)

from .moving import copy_step, is_movable, move_step, moved_program
from .usage import Usage

_CHANNELS_LAST = (0, 2, 3, 1)


def choose_layouts(
    program: Program,
    placements: Mapping[str, Placement],
    unseen: Collection[int],
    input_strides: Mapping[int, Sequence[int]],
) -> Program:
    program = _accept_input_strides(program, input_strides)
    # A library's backward gets eager's strides, so in training channels-last would only add copies.
    wanted = {name for name, p in placements.items() if p.channels_last and (p.generated or not unseen)}
    if wanted:
        program = _carry_channels_last(program, wanted)
        program = _copy_to_channels_last(program, wanted, placements)
    return program


def _accept_input_strides(program: Program, strides: Mapping[int, Sequence[int]]) -> Program:
    usage = Usage(program)
    inputs = list(program.inputs)
    moves, copies = {}, []
    for position, given in strides.items():
        old = inputs[position]
        if isinstance(old, Buffer) and old.strides != tuple(given):
            new = inputs[position] = replace(old, name=f"{old.name}_padded", strides=tuple(given))
            if old not in usage.returned and is_movable(old, new, usage):
                moves[old] = new
            else:
                copies.append(copy_step(old, new.whole))
    return moved_program(replace(program, inputs=tuple(inputs), steps=(*copies, *program.steps)), moves)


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
            if all(p.result.buffer.name in convolutions for p in products) and is_movable(buffer, new, usage):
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
    return moved_program(program, moves)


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
        # Patches of an image with a few colours are read faster line by line, unless the weight is packed.
        _, channels, _, across = map(hint, step.operands[1].shape)
        is_patchwise = 3 * channels < across and not placements[name].panel
        operands = step.operands[: 2 if not placements[name].generated else 0 if is_patchwise else 1]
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
