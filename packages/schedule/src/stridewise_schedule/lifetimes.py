"""When each buffer dies, and where the private ones live in their device's arena."""

import bisect
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from stridewise_ir import (
    Arena,
    Buffer,
    Call,
    Free,
    Handle,
    Index,
    Program,
    Step,
    Target,
    Traits,
    Variable,
    ceil_div,
    hint,
    is_nonnegative,
    larger,
    leaves,
    variables,
)

from .usage import Usage

ALIGNMENT = 64
_Event = tuple[Buffer, bool]
"""A buffer, and whether it is born or dies."""


def plan_memory(program: Program, targets: Mapping[str, Target]) -> Program:
    usage = Usage(program)
    from_setup = {variable for step in program.setup for variable in step.defines}
    steps = _with_frees(program.steps, {*usage.returned, *program.constants, *from_setup})
    setup = _with_frees(program.setup, {*usage.readers, *usage.given})
    results = {leaf for step in steps if isinstance(step, Call) for leaf in leaves(step.results)}

    def is_planned(buffer: Variable) -> bool:
        if not isinstance(buffer, Buffer) or not usage.is_private(buffer) or buffer in results:
            return False
        target = targets.get(buffer.device_type)
        known = all(symbol in usage.given for symbol in variables(buffer.nbytes))
        return target is not None and known and hint(buffer.nbytes) <= target.traits.largest_planned

    events: defaultdict[str, list[_Event]] = defaultdict(list)
    planned: set[Variable] = set()
    for step in steps:
        for buffer in step.values if isinstance(step, Free) else step.defines:
            if isinstance(buffer, Buffer) and (buffer in planned) == isinstance(step, Free) and is_planned(buffer):
                planned.add(buffer)
                events[buffer.device].append((buffer, not isinstance(step, Free)))
    arenas = {device: _arena(found, targets[found[0][0].device_type].traits) for device, found in events.items()}
    return replace(program, setup=setup, steps=steps, arenas=arenas)


def _with_frees(steps: Iterable[Step], lasting: set[Variable | None]) -> tuple[Step, ...]:
    seen = set(lasting)
    line: list[Step] = []
    for step in reversed(list(steps)):
        touched = dict.fromkeys(step.uses + step.defines)
        dying = tuple(v for v in touched if isinstance(v, Buffer | Handle) and v not in seen)
        seen.update(dying)
        line += [Free(dying), step] if dying else [step]
    return tuple(reversed(line))


def _room(buffer: Buffer) -> Index:
    return ceil_div(larger(buffer.nbytes, 1), ALIGNMENT) * ALIGNMENT


def _arena(events: list[_Event], traits: Traits) -> Arena:
    """Buffers of static size come first."""
    fixed = [event for event in events if isinstance(_room(event[0]), int)]
    static = _with_slots(Arena(0, {}), fixed, lambda spare: spare == 0)
    if hint(static.size) > traits.cached_arena:
        static = _packed(fixed)
    return _with_slots(static, [event for event in events if event[0] not in static.offsets], is_nonnegative)


def _packed(events: list[_Event]) -> Arena:
    """Each buffer takes the smallest gap that holds it."""
    offsets: dict[Buffer, int] = {}
    live: list[tuple[int, int]] = []
    end = 0
    for buffer, born in events:
        room = hint(_room(buffer))
        if born:
            gaps = zip([0, *(stop for _, stop in live)], [start for start, _ in live])
            fits = [(stop - start, start) for start, stop in gaps if stop - start >= room]
            offsets[buffer] = start = min(fits)[1] if fits else live[-1][1] if live else 0
            bisect.insort(live, (start, start + room))
            end = max(end, start + room)
        else:
            live.remove((offsets[buffer], offsets[buffer] + room))
    return Arena(end, offsets)


def _with_slots(static: Arena, events: list[_Event], fits: Callable[[Index], bool]) -> Arena:
    """Each buffer takes a slot after `static`. `fits` judges the room that it would leave there."""
    end = static.size
    vacant: list[tuple[Index, Index]] = []
    slots: dict[Buffer, tuple[Index, Index]] = {}
    for buffer, born in events:
        room = _room(buffer)
        if not born:
            vacant.append(slots[buffer])
        elif large := [slot for slot in vacant if fits(slot[1] - room)]:
            slots[buffer] = min(reversed(large), key=lambda slot: hint(slot[1]))
            vacant.remove(slots[buffer])
        else:
            slots[buffer] = end, room
            end = end + room
    return Arena(end, {**static.offsets, **{buffer: start for buffer, (start, _) in slots.items()}})
