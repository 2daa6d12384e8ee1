"""Lets a kernel write a result over an operand that it is the last to read, element for element."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from stridewise_ir import (
    Buffer,
    Call,
    Kernel,
    Launch,
    Load,
    Pointer,
    Program,
    Step,
    Target,
    View,
    hint,
    load,
    map_leaves,
    rewrite,
    rewrite_stores,
)

from .usage import Usage


def overwrite_dead_buffers(program: Program, targets: Mapping[str, Target], donated: Collection[Buffer]) -> Program:
    usage = Usage(program)
    ours = {variable for variable in usage.writers if variable not in usage.given} | set(donated)
    spare = ours - usage.returned - usage.shared
    homes: dict[Buffer, Buffer] = {}

    def can_house(old: Buffer, new: Buffer) -> bool:
        home = homes.get(old, old)
        if new in usage.returned:  # the caller gets the tensor itself
            alike = (home.shape, home.strides) == (new.shape, new.strides)
            return alike and home.dtype is new.dtype and home not in usage.given
        return home.dtype is new.dtype and (new.nbytes == home.nbytes or (home in donated and _fills_rows(new, home)))

    def pays(old: Buffer, new: Buffer) -> bool:
        """A large result spares memory. One in the arena finds its lines in the cache."""
        traits, nbytes = targets[new.device_type].traits, hint(new.nbytes)
        is_cached = traits.launch_bytes <= nbytes <= traits.cached_arena
        return nbytes > traits.largest_planned or (
            is_cached and usage.is_private(new) and old not in donated and homes.get(old) not in donated
        )

    def overwriting(launch: Launch) -> Launch:
        dead = {b for b in launch.reads if b in spare and usage.readers[b][-1] is launch and b not in launch.writes}
        for new in [b for b in launch.writes if _is_movable(b, launch, usage)]:
            candidates = [old for old in launch.reads if old in dead and can_house(old, new) and pays(old, new)]
            if candidates and (found := _share_pointer(launch, new, candidates)):
                launch, old = found
                dead.remove(old)
                homes[new] = homes.get(old, old)
        return launch

    steps = [
        _rehouse_step(overwriting(step) if isinstance(step, Launch) and not step.kernel.batched else step, homes)
        for step in program.steps
    ]
    return replace(program, steps=tuple(steps), outputs=_rehouse(program.outputs, homes))


def _fills_rows(new: Buffer, home: Buffer) -> bool:
    """Whether `new` is as large as `home` with all its padding. A donated buffer owns that of its last row too."""
    spans = [size * stride for size, stride in zip(home.shape, home.strides) if size != 1]
    return any(new.nbytes == span * home.dtype.itemsize for span in spans) and hint(new.nbytes) > hint(home.nbytes)


def _is_movable(buffer: Buffer, launch: Launch, usage: Usage) -> bool:
    first, *later = usage.writers[buffer]
    readers = all(isinstance(step, Launch | Call) for step in usage.readers[buffer])
    writers = first is launch and all(isinstance(step, Launch) for step in later)
    return buffer not in usage.given and buffer not in usage.shared and writers and readers


def _share_pointer(launch: Launch, new: Buffer, dead: Collection[Buffer]) -> tuple[Launch, Buffer] | None:
    """The launch with one pointer for `new` and for a dead buffer that it reads at the same addresses."""
    kernel, [row] = launch.kernel, launch.rows
    views: dict[Any, View] = dict(zip(kernel.pointers, row))
    stores = [store for store in kernel.stores if views[store.target].buffer is new]
    if len(stores) != 1 or stores[0].scatters or stores[0].combine:
        return None
    if kernel.serial is not None or kernel.attends:  # its loads could no longer run ahead of its stores
        return None
    [store] = stores
    sharing = Counter(view.buffer for view in views.values())
    for pointer, view in views.items():
        alike = view.dtype is store.target.dtype and view.offset == views[store.target].offset
        if view.buffer not in dead or sharing[view.buffer] > 1 or not alike:
            continue
        if {n.address for n in kernel.nodes if isinstance(n, Load) and n.source is pointer} == {store.address}:
            at = kernel.pointers.index(store.target)
            rows = ((*row[:at], *row[at + 1 :]),)
            return replace(launch, kernel=_merged(kernel, at, pointer), rows=rows), view.buffer
    return None


def _merged(kernel: Kernel, dropped: int, kept: Pointer) -> Kernel:
    """With `kept` in place of one pointer. Those after that one move up, but an anchor's come before it."""
    others = [p for p in kernel.pointers if p.number != dropped]
    moved: dict[Any, Any] = {p: Pointer(number, p.dtype) for number, p in enumerate(others)}
    pointers = tuple(moved.values())
    moved[kernel.pointers[dropped]] = moved[kept]

    def move(node: Any) -> Any:
        return load(moved[node.source], node.indices, node.mask) if isinstance(node, Load) else node

    stores = tuple(replace(s, target=moved[s.target]) for s in rewrite_stores(kernel.stores, rule=move))
    [limit] = rewrite([kernel.limit], rule=move)
    return replace(kernel, stores=stores, pointers=pointers, limit=limit, workspace=moved.get(kernel.workspace))


def _rehouse(tree: Any, homes: Mapping[Buffer, Buffer]) -> Any:
    def rehouse(leaf: Any) -> Any:
        if isinstance(leaf, View) and leaf.buffer in homes:
            return View(homes[leaf.buffer], leaf.shape, leaf.strides, leaf.offset, leaf.dtype)
        return homes.get(leaf, leaf) if isinstance(leaf, Buffer) else leaf

    return map_leaves(rehouse, tree)


def _rehouse_step(step: Step, homes: Mapping[Buffer, Buffer]) -> Step:
    if not any(variable in homes for variable in step.uses + step.defines):
        return step
    fields = ("rows", "reads", "writes") if isinstance(step, Launch) else ("args", "kwargs")
    return replace(step, **{name: _rehouse(getattr(step, name), homes) for name in fields})
