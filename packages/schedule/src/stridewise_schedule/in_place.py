"""Updates that need no copy of what they update."""

from bisect import bisect
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from stridewise_ir import Buffer, Call, Compute, Load, Program, Step, View, axes_for, is_dense, positions, product

from .moving import can_move, moved_program, moved_view
from .usage import Usage, covers


def update_in_place(program: Program) -> Program:
    """A write to a view is a copy, an update of it, and a copy back. Update the original, where that cannot be seen.

    Each round takes one level of views of views.
    """
    while (updated := _skip_round_trips(_take_over_dead_buffers(program))) is not program:
        program = updated
    return program


class _Copy(NamedTuple):
    step: Compute
    target: View
    source: View


def _as_copy(step: Step) -> _Copy | None:
    if not isinstance(step, Compute) or not isinstance(value := step.store.value, Load):
        return None
    store, source = step.store, value.source
    assert isinstance(source, View) and isinstance(store.target, View)
    plain = value.mask is None and store.mask is None and store.combine is None and not step.inner
    same = source.shape == store.target.shape == tuple(axis.extent for axis in step.axes)
    is_copy = plain and same and value.indices == store.indices == positions(step.axes)
    return _Copy(step, store.target, source) if is_copy else None


def _usage(program: Program) -> Usage:
    """In eager, a call that retains the new value of an input retains that input. So it needs no memory of its own.

    A tensor that the user copied into an input is not such a value: it comes by way of a copy that has no updates.
    """
    usage = Usage(program)
    values = {program.inputs[at] for at in program.written_inputs}
    for copy in filter(None, map(_as_copy, reversed(program.steps))):
        if copy.target.buffer in values and len(usage.writers[copy.source.buffer]) > 1:
            values.add(copy.source.buffer)
    usage.shared -= values - usage.aliased
    return usage


def _first_copies(program: Program, usage: Usage) -> list[_Copy]:
    """The copies with which buffers begin. Each source has its copy's strides, if they address the same elements."""
    found = []
    for copy in filter(None, map(_as_copy, program.steps)):
        buffer, source = copy.step.buffer, copy.source
        is_first = usage.writers[buffer][0] is copy.step and covers(copy.step)
        if is_first and buffer not in usage.given and usage.shared.isdisjoint([buffer, source.buffer]):
            alike = View(source.buffer, source.shape, buffer.strides, source.offset, source.dtype)
            found.append(copy._replace(source=alike) if _is_same(alike, source) else copy)
    return found


def _is_same(a: View, b: View) -> bool:
    at = positions(axes_for(a.shape))
    return a.buffer is b.buffer and a.dtype is b.dtype and a.address(at) == b.address(at)


def _has_each_element(view: View) -> bool:
    sizes = (product(x.shape) * x.dtype.itemsize for x in (view, view.buffer))
    return is_dense(view) and view.offset == 0 and next(sizes) == next(sizes)


def _can_live_in(buffer: Buffer, place: View, usage: Usage) -> bool:
    if place is place.buffer.whole and place.strides == buffer.strides:
        return True
    is_only_updated = all(isinstance(step, Compute | Call) for step in usage.writers[buffer])
    steps = usage.writers[buffer] + usage.readers[buffer]
    return is_only_updated and usage.is_private(buffer) and all(can_move(x, buffer, place) for x in steps)


def _take_over_dead_buffers(program: Program) -> Program:
    usage = _usage(program)
    places: dict[Buffer, View] = {}
    dropped: set[Step] = set()
    for step, target, source in _first_copies(program, usage):
        original = source.buffer
        last_use = max(usage.position[x] for x in usage.readers[original] + usage.writers[original])
        is_dead = usage.is_private(original) and last_use == usage.position[step] and _has_each_element(source)
        # A source with a definition is better computed straight into the copy.
        is_stored = usage.definition(original) is None and source.strides == target.strides
        if len(usage.writers[target.buffer]) > 1 and is_dead and is_stored:
            place = moved_view(source, places[original]) if original in places else source
            if place is not None and _can_live_in(target.buffer, place, usage):
                places[target.buffer] = place
                dropped.add(step)
    return _apply(program, places, dropped)


def _skip_round_trips(program: Program) -> Program:
    usage = _usage(program)
    places: dict[Buffer, View] = {}
    hosts: set[Buffer] = set()
    dropped: set[Step] = set()

    @cache
    def uses(buffer: Buffer) -> list[int]:
        return sorted({usage.position[step] for step in usage.readers[buffer] + usage.writers[buffer]})

    for first, target, source in _first_copies(program, usage):
        copy, original = target.buffer, source.buffer
        if not usage.is_private(copy) or original in places or copy in hosts:
            continue
        # The next step to touch the original must put the copy back, and the copy must be done with by the one after.
        at = bisect(uses(original), usage.position[first])
        following = uses(original)[at : at + 2]
        back = _as_copy(program.steps[following[0]]) if following else None
        if back is None or back.source.buffer is not copy or not _has_each_element(back.source):
            continue
        is_final = usage.position[usage.writers[copy][-1]] < following[0]
        is_done = all(uses(copy)[-1] < later for later in following[1:])
        returned = moved_view(back.source, source)
        is_round_trip = returned is not None and _is_same(returned, back.target)
        has_no_barrier = usage.section[first] == usage.section[program.steps[uses(copy)[-1]]]
        if is_round_trip and is_final and is_done and has_no_barrier and _can_live_in(copy, source, usage):
            places[copy] = source
            hosts.add(original)
            dropped |= {first, back.step}
    return _apply(program, places, dropped)


def _apply(program: Program, places: dict[Buffer, View], dropped: set[Step]) -> Program:
    if not places:
        return program
    return moved_program(replace(program, steps=tuple(s for s in program.steps if s not in dropped)), places)
