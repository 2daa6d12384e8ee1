"""The passes, in order."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from stridewise_ir import Buffer, Program, Step, Target, Variable, variables

from .attention import fuse_attention
from .bodies import schedule_bodies
from .footprint import memory_limit
from .freezing import frozen_steps, join_frozen
from .fusion import fuse
from .in_place import update_in_place
from .inlining import inline
from .layouts import choose_layouts
from .lifetimes import plan_memory
from .narrowing import narrow_buffers
from .ordering import order
from .overwriting import overwrite_dead_buffers
from .padding import pad_products
from .products import decompose_calls, expand_products, place_products, resolve_products
from .rereading import transpose_reread
from .sharing import share_kernels
from .unrolling import unroll_short_reductions
from .usage import prune


def schedule(
    program: Program,
    targets: Mapping[str, Target],
    *,
    pad_strides: bool = True,
    frozen: Collection[int] = (),
    join_setup: bool = True,
    donated: Collection[int] = (),
    saved: Collection[int] = (),
    input_strides: Mapping[int, Sequence[int]] | None = None,
) -> Program:
    """Turn a program of `Compute` and `Product` steps into one of kernel launches.

    `targets` has a target for each type of device, such as "cpu". The rest are positions: `frozen` inputs seldom
    change, so what depends on them alone goes into the program's `setup`. `donated` inputs may be overwritten,
    with the gap after each of their rows, the last included.
    `saved` outputs may get padded strides, and `input_strides` says which inputs arrive with such.
    With `join_setup`, the results of the setup share one buffer.
    """
    steady = _buffers_at(program, frozen)
    program = schedule_bodies(program, steady, lambda x, at: schedule(x, targets, pad_strides=pad_strides, frozen=at))
    program = update_in_place(fuse_attention(prune(decompose_calls(program, targets)), targets))
    placements = place_products(program, targets, frozen_steps(program, steady)[1])
    program = choose_layouts(expand_products(program, placements), placements, saved, input_strides or {})
    if pad_strides:
        program = pad_products(program, targets, placements, saved)
    program = unroll_short_reductions(resolve_products(program, placements))
    limit = memory_limit(program)
    program = prune(inline(program, targets, frozen_steps(program, steady)[1], limit))
    program = transpose_reread(narrow_buffers(program), targets)

    once = frozen_steps(program, steady)[0]
    setup = [step for step in program.steps if step in once]
    steps = [step for step in program.steps if step not in once]
    lasting: set[Variable | None] = {*program.inputs, *variables(program.outputs)}
    from_setup = {variable for step in steps for variable in step.uses}

    def as_launches(steps: list[Step], kept: set[Variable | None]) -> tuple[Step, ...]:
        return order(fuse(steps, targets, program.inputs, kept, limit), targets, kept)

    program = replace(program, setup=as_launches(setup, lasting | from_setup), steps=as_launches(steps, lasting))
    program = overwrite_dead_buffers(program, targets, _buffers_at(program, donated))
    program = replace(program, setup=share_kernels(program.setup), steps=share_kernels(program.steps))
    return plan_memory(join_frozen(program) if join_setup else program, targets)


def _buffers_at(program: Program, positions: Collection[int]) -> set[Buffer]:
    return {value for position in positions if isinstance(value := program.inputs[position], Buffer)}
