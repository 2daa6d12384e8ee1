"""Lets a kernel write a large result over an operand that it is the last to read, element for element."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from stridewise_ir import Buffer, Call, Launch, Load, Program, Step, Target, View, hint, map_leaves

from .usage import Usage


def overwrite_dead_buffers(program: Program, targets: Mapping[str, Target], donated: Collection[Buffer]) -> Program:
    usage = Usage(program)
    ours = {v for v in usage.writers if v not in usage.given} | set(donated)
    spare = ours - usage.returned - usage.shared
    homes: dict[Buffer, Buffer] = {}
    steps = []
    for step in program.steps:
        if isinstance(step, Launch) and step.kernel.head is None and not step.kernel.batched:
            dead = {b for b in step.reads if b in spare and usage.readers[b][-1] is step and b not in step.writes}
            launch = step
            large = targets[step.device.partition(":")[0]].traits.largest_planned
            for new in step.writes:
                if hint(new.nbytes) > large and _can_live_anywhere(new, usage):
                    launch, old = _overwrite(launch, new, dead)
                    if old is not None:
                        dead.remove(old)
                        homes[new] = homes.get(old, old)
            step = launch
        steps.append(_rehouse(step, homes))
    return replace(program, steps=tuple(steps))


def _can_live_anywhere(buffer: Buffer, usage: Usage) -> bool:
    readers = all(isinstance(step, Launch | Call) for step in usage.readers[buffer])
    return usage.is_private(buffer) and len(usage.writers[buffer]) == 1 and readers


def _overwrite(step: Launch, new: Buffer, dead: set[Buffer]) -> tuple[Launch, Buffer | None]:
    """The launch with one pointer for `new` and for a dead buffer that it reads at the same addresses."""
    kernel, [row] = step.kernel, step.rows
    views: dict[Any, View] = dict(zip(kernel.pointers, row))
    stores = [store for store in kernel.stores if views[store.target].buffer is new]
    if len(stores) != 1 or stores[0].scatters or stores[0].combine or kernel.serial not in (None, *stores[0].axes):
        return step, None
    [store] = stores
    sharing = Counter(view.buffer for view in views.values())
    for pointer, view in views.items():
        old = view.buffer
        same = (old.dtype, view.dtype, old.nbytes) == (new.dtype, new.dtype, new.nbytes)
        if old not in dead or sharing[old] > 1 or not same or view.offset != views[store.target].offset:
            continue
        if {n.address for n in kernel.nodes if isinstance(n, Load) and n.source is pointer} == {store.address}:
            kept = tuple(p for p in kernel.pointers if p is not store.target)
            redirected = tuple(replace(s, target=pointer) if s is store else s for s in kernel.stores)
            arguments = (*(views[p] for p in kept), *row[len(views) :])
            return replace(step, kernel=replace(kernel, stores=redirected, pointers=kept), rows=(arguments,)), old
    return step, None


def _rehouse(step: Step, homes: Mapping[Buffer, Buffer]) -> Step:
    def rehouse(leaf: Any) -> Any:
        if isinstance(leaf, View) and leaf.buffer in homes:
            return View(homes[leaf.buffer], leaf.shape, leaf.strides, leaf.offset, leaf.dtype)
        return homes.get(leaf, leaf) if isinstance(leaf, Buffer) else leaf

    if not any(variable in homes for variable in step.uses + step.defines):
        return step
    fields = ("rows", "reads", "writes") if isinstance(step, Launch) else ("args", "kwargs")
    return replace(step, **{name: map_leaves(rehouse, getattr(step, name)) for name in fields})
