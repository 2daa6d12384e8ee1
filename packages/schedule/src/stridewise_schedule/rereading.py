"""An operand that is read across its grain again and again is transposed once, where that costs less."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from stridewise_ir import (
    Buffer,
    Compute,
    Load,
    Program,
    Step,
    Target,
    Traits,
    dense_strides,
    hint,
    is_dense,
    stride_along,
    stride_order,
)

from .cost import GATHER_WORK, size
from .moving import can_move, copy_step, move_step
from .nests import buffer_of
from .products import Tiled

_LONGEST_INNER = 32  # a longer row fills the lanes itself


def transpose_reread(program: Program, targets: Mapping[str, Target]) -> Program:
    steps: list[Step] = []
    for step in program.steps:
        if isinstance(step, Compute) and not isinstance(step, Tiled):
            moves = dict(_wanted(step, len(steps), targets[step.buffer.device_type].traits))
            steps += [copy_step(new, old.whole, step.origins) for old, new in moves.items()]
            step = move_step(step, moves)
        steps.append(step)
    return replace(program, steps=tuple(steps))


def _wanted(step: Compute, position: int, traits: Traits) -> Iterator[tuple[Buffer, Buffer]]:
    if not traits.shortest_run or size(step.inner) > _LONGEST_INNER:
        return
    lanes = next((axis for axis in step.axes if axis.extent != 1 and stride_along(step.store.address, axis) == 1), None)
    if lanes is None or size([lanes]) < traits.shortest_run or step.store.scatters:
        return
    for load in (node for node in step.nodes if isinstance(node, Load)):
        old, stride = buffer_of(load), stride_along(load.address, lanes)
        dims = [d for d, n in enumerate(old.shape) if n != 1 and old.strides[d] == stride and stride != 1]
        gathering = size({*step.axes, *load.axes}) * GATHER_WORK / traits.work_per_byte
        transposing = size(load.axes) * GATHER_WORK / traits.work_per_byte + 2 * hint(old.nbytes) + traits.launch_bytes
        if dims and transposing < gathering and old is not step.buffer and is_dense(old.whole):
            order = sorted(stride_order(old.strides), key=lambda d: d in dims)
            new = Buffer(
                f"{old.name}_transposed{position}", old.dtype, old.shape, dense_strides(old.shape, order), old.device
            )
            if can_move(step, old, new):
                yield old, new
