"""Strides for private buffers: channels-last around convolutions, and those that inputs arrive with."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from stridewise_ir import (
    Buffer,
    Call,
    Compute,
    Convolution,
    DType,
    Index,
    Load,
    Placement,
    Product,
    Program,
    Step,
    View,
    dense_strides,
    product,
)

from .moving import Relayout, copy_step, is_movable, is_only_saved, move_step, moved_program
from .usage import Usage, is_barrier


def choose_layouts(
    program: Program,
    placements: Mapping[str, Placement],
    saved: Collection[int],
    input_strides: Mapping[int, Sequence[int]],
) -> Program:
    program = _accept_input_strides(program, input_strides)
    wanted = {name for name, placement in placements.items() if placement.channels_last}
    if wanted or any(isinstance(step, Call) and step.follows_layout for step in program.steps):
        program = _carry_channels_last(program, wanted, saved)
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


def _channels_last(shape: Sequence[Index]) -> tuple[Index, ...]:
    return dense_strides(shape, (0, *range(2, len(shape)), 1))


def _is_channels_last(view: View) -> bool:
    wanted = _channels_last(view.shape)
    return all(n == 1 or a == b for n, a, b in zip(view.shape, view.steps, wanted))


def _has_channels_last_image(call: Call, test: Callable[[View], bool]) -> bool:
    """A convolution's gradient takes the gradient of its result, its input and its weight."""
    images = call.args[:3]
    return all(isinstance(x, View) and len(x.shape) == 4 for x in images) and any(map(test, images[:2]))


def _is_only_channels_last(view: View) -> bool:
    return product(view.shape[2:]) != 1 and view.shape[1] != 1 and _is_channels_last(view)


def _is_weight_gradient(convolution: Product) -> bool:
    return isinstance(convolution.form, Convolution) and convolution.form.kind == "weight_gradient"


def _carry_channels_last(program: Program, convolutions: Collection[str], saved: Collection[int]) -> Program:
    """Lay out the convolutions' private operands channels-last, and whatever is computed from those."""
    usage = Usage(program)
    moves: dict[Buffer, Buffer] = {}
    regrouped: dict[Buffer, tuple[Index, ...]] = {}  # computed from an image of this shape, as inside a group norm
    results = (step.result for step in program.steps if isinstance(step, Product))
    ranks = {4, *(len(result.shape) for result in results if result.buffer.name in convolutions)}

    def turn(view: View) -> None:
        buffer = view.buffer
        is_image = len(view.shape) in ranks and view.shape == buffer.shape
        if is_image and buffer not in moves and buffer not in usage.given:
            new = replace(buffer, strides=_channels_last(buffer.shape))
            products = (step for step in usage.writers[buffer] if isinstance(step, Product))
            is_wanted = all(step.result.buffer.name in convolutions for step in products)
            is_free = buffer not in usage.returned or is_only_saved(buffer, new, program, saved)
            if is_wanted and is_free and is_movable(buffer, new, usage):
                moves[buffer] = new

    def will_be_channels_last(view: Any) -> bool:
        came_so = view.buffer in usage.given and len(view.shape) in ranks and _is_only_channels_last(view)
        return came_so or (view.buffer in moves and view.shape == view.buffer.shape)

    for step in program.steps:
        if isinstance(step, Product) and step.result.buffer.name in convolutions:
            turn(step.operands[0])
            turn(step.operands[1] if _is_weight_gradient(step) else step.result)
        elif isinstance(step, Call) and step.follows_layout and _has_channels_last_image(step, will_be_channels_last):
            turn(step.args[0])
            if isinstance(step.results[0], Buffer):
                turn(step.results[0].whole)
        elif isinstance(step, Compute) and not isinstance(step, Relayout):
            sources = [node.source for node in step.nodes if isinstance(node, Load) and isinstance(node.source, View)]
            images = {x.buffer.shape if x.buffer in moves else regrouped.get(x.buffer, ()) for x in sources}
            alike = (x for x in sources if len(x.shape) == len(step.buffer.shape))
            if any(map(will_be_channels_last, alike)) or step.buffer.shape in images:
                turn(step.buffer.whole)
            elif same := [shape for shape in images if shape and product(shape) == product(step.buffer.shape)]:
                regrouped[step.buffer] = min(same, key=str)
    return moved_program(program, moves)


def _channels_last_operands(convolution: Product, placement: Placement) -> tuple[View, ...]:
    image, weight = convolution.operands[:2]
    if not placement.generated:
        return image, weight
    return () if placement.reads_any_layout and not placement.widened else (image,)


def _copy_to_channels_last(
    program: Program, convolutions: Collection[str], placements: Mapping[str, Placement]
) -> Program:
    """Copy whatever operand or result could not be laid out channels-last itself."""
    steps: list[Step] = []
    copies: dict[tuple[View, DType], View] = {}

    def channels_last(view: View, name: str, dtype: DType) -> Buffer:
        return Buffer(name, dtype, view.shape, _channels_last(view.shape), view.buffer.device)

    def copied(operands: Sequence[View], step: Step, widened: bool = False) -> dict[View, View]:
        found = {}
        for number, view in enumerate(operands):
            dtype = DType.FLOAT32 if widened else view.dtype
            if (view, dtype) not in copies and not (_is_channels_last(view) and dtype is view.dtype):
                copies[view, dtype] = channels_last(view, f"{step.defines[0].name}_operand{number}", dtype).whole
                steps.append(copy_step(copies[view, dtype].buffer, view, step.origins))
            found[view] = copies.get((view, dtype), view)
        return found

    def swapped(values: Sequence[Any], views: Mapping[View, View]) -> tuple[Any, ...]:
        return tuple(views.get(x, x) if isinstance(x, View) else x for x in values)

    def through_temporaries(call: Call, step: Step) -> tuple[Call, list[Step]]:
        results = [x for x in call.defines if isinstance(x, Buffer) and len(x.shape) == 4]
        moves = {
            x: channels_last(x.whole, f"{x.name}_channels_last", x.dtype)
            for x in results
            if not _is_channels_last(x.whole)
        }
        return move_step(call, moves), [copy_step(old, new.whole, step.origins) for old, new in moves.items()]

    for step in program.steps:
        after: list[Step] = []
        if isinstance(step, Product) and (name := step.result.buffer.name) in convolutions:
            views = copied(_channels_last_operands(step, placements[name]), step, placements[name].widened)
            library = replace(step.library, args=swapped(step.library.args, views))
            if not placements[name].generated:  # a kernel's epilogue stores in any layout
                library, after = through_temporaries(library, step)
            step = replace(step, operands=swapped(step.operands, views), library=library)
        elif isinstance(step, Call) and step.follows_layout and _has_channels_last_image(step, _is_only_channels_last):
            step, after = through_temporaries(replace(step, args=swapped(step.args, copied(step.args[:3], step))), step)
        elif is_barrier(step):
            copies = {}
        else:
            copies = {key: copy for key, copy in copies.items() if key[0].buffer not in step.defines}
        steps += [step, *after]
    return replace(program, steps=tuple(steps))
