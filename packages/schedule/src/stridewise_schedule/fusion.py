"""Groups steps into kernels: greedily, in program order, the neighbour that saves the most bytes first."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from stridewise_ir import Assert, Attend, Buffer, Call, Compute, Require, Step, Target, Traits, Variable, blaming

from .cost import size
from .footprint import NEVER, Footprint, Life
from .loops import arrange, refine
from .merging import Refusal, is_small, merge, merge_independent, runs_down_columns, shared_input
from .nests import Nest, buffer_of
from .products import Anchored, LibraryCall
from .splitting import blocks_wanted, can_split
from .usage import is_barrier, storages

_FARTHEST_SIBLING = 24  # steps: computing a result much earlier than planned keeps it alive for longer
_LEAST_SHARED = 1024  # bytes


@dataclass(eq=False)
class Vertex:
    """A nest or a host step, in the graph of what must run before what."""

    work: Nest | Step
    position: int
    time: int
    """About where it will run: work that it took in may have to wait for later steps."""
    before: set[Vertex] = field(default_factory=set)
    after: set[Vertex] = field(default_factory=set)
    members: int = 0
    """A bit for each step that it stands for. `ancestors` has one for each that must run earlier."""
    ancestors: int = 0
    merged_into: Vertex | None = None
    refusals: dict[Buffer, str] = field(default_factory=dict)

    @property
    def current(self) -> Vertex:
        task = self
        while task.merged_into:
            task = task.merged_into
        return task


def fuse(
    steps: Sequence[Step],
    targets: Mapping[str, Target],
    inputs: Collection[Variable | None],
    kept: Collection[Variable | None],
    memory_limit: float,
) -> list[Vertex]:
    """`kept` are the buffers that must be stored even if no later step reads them."""
    graph = _Graph(targets, set(inputs), Footprint(steps, set(inputs), kept, memory_limit))
    for step in steps:
        with blaming("fusion", step.origins):
            graph.fuse_with_neighbours(graph.add(step), crosswise=False)
    for task in graph.tasks:
        if task.merged_into is None and isinstance(task.work, Nest) and task.work.inner and not task.work.is_anchored:
            with blaming("fusion", task.work.origins):
                graph.fuse_with_neighbours(task, crosswise=True)
    graph.share_inputs()
    graph.join_small_scatters()
    tasks = [task for task in graph.tasks if task.merged_into is None]
    _drop_unread_stores(tasks, kept)
    return tasks


class _Graph:
    def __init__(self, targets: Mapping[str, Target], inputs: set[Variable | None], footprint: Footprint) -> None:
        self.footprint = footprint
        self.targets = targets
        self.inputs = inputs
        self.tasks: list[Vertex] = []
        self.writer: dict[Variable, Vertex] = {}
        self.readers: defaultdict[Variable, list[Vertex]] = defaultdict(list)
        self.last_call: Vertex | None = None
        self.last_assertion: Vertex | None = None
        self.section: list[Vertex] = []
        """The last barrier, if there was one, and all that came after it."""
        self.last_barrier: Vertex | None = None

    def add(self, step: Step) -> Vertex:
        position = len(self.tasks)
        task = Vertex(
            refine(Nest.of(step)) if isinstance(step, Compute | Anchored | Attend) else step, position, position
        )
        reads = [storage for variable in step.uses for storage in storages(variable)]
        changed = step.writes if isinstance(step, Call) else step.defines
        writes = [*step.defines, *(storage for variable in changed for storage in storages(variable))]
        earlier = [self.last_assertion, self.last_barrier, *map(self.writer.get, reads + writes)]
        earlier += [reader for storage in writes for reader in self.readers.pop(storage, ())]
        if isinstance(step, Call | Assert) and not isinstance(step, LibraryCall):
            earlier.append(self.last_call)
            self.last_call = task
        if isinstance(step, Assert):
            self.last_assertion = task
        if is_barrier(step):
            earlier += self.section
            self.section, self.last_barrier = [], task
        self.section.append(task)
        task.members = 1 << position
        task.before = {other.current for other in earlier if other}
        for other in task.before:
            other.after.add(task)
            task.ancestors |= other.ancestors | other.members
        for storage in reads:
            self.readers[storage].append(task)
        self.writer.update(dict.fromkeys(writes, task))
        self.tasks.append(task)
        return task

    def fuse_with_neighbours(self, task: Vertex, crosswise: bool) -> None:
        refused: set[Vertex] = set()
        while isinstance(task.work, Nest):
            savings = self._savings(task, task.work)
            other = max((t for t in savings if t not in refused), key=lambda t: (savings[t], t.position), default=None)
            if other is None:
                return
            first, second = (task, other) if other.ancestors & task.members else (other, task)
            merged = self._merge(first, second, crosswise)
            if isinstance(merged, Nest):
                task = self._unite(first, second, merged)
                refused.clear()  # a path through the absorbed task no longer stands in the way
            else:
                refused.add(other)
                assert isinstance(first.work, Nest)
                for buffer in first.work.writes:
                    second.refusals.setdefault(buffer, merged)

    def share_inputs(self) -> None:
        """Join contractions of one input. It comes last, since it may cut the columns that an epilogue would follow."""
        latest: dict[object, Vertex] = {}
        for task in self.tasks:
            if task.merged_into is None and isinstance(task.work, Nest) and (key := shared_input(task.work)):
                if other := latest.get(key):
                    first, second = (task, other) if other.ancestors & task.members else (other, task)
                    with blaming("fusion", task.work.origins):
                        merged = self._merge(first, second, crosswise=False)
                    if isinstance(merged, Nest):
                        task = self._unite(first, second, merged)
                latest[key] = task

    def join_small_scatters(self) -> None:
        """A decoder writes a few keys and values, and rotates its queries, all at the same positions."""
        for task in self.tasks:
            if task.merged_into or not isinstance(nest := task.work, Nest) or not nest.scatters:
                continue
            most = self.targets[nest.writes[0].device_type].traits.joined_points
            if not is_small(nest, most):
                continue
            readers = (x for buffer in nest.reads for x in self._readers_near(buffer, task, _FARTHEST_SIBLING))
            for other in dict.fromkeys(readers):
                is_apart = other is not task and not (other.ancestors & task.members or task.ancestors & other.members)
                if not (is_apart and isinstance(other.work, Nest) and is_small(other.work, most)):
                    continue
                if merged := merge_independent(nest, other.work):
                    self._unite(task, other, merged)
                    nest = merged

    def _savings(self, task: Vertex, nest: Nest) -> dict[Vertex, int]:
        """The nests that share memory with this one, and the bytes that joining each would save."""
        savings: Counter[Vertex] = Counter()
        fetched = {buffer_of(load): size(load.axes) * load.dtype.itemsize for load in nest.fused_loads}
        # Updating an input early keeps nothing alive, and an optimizer needs one kernel for parameters of all sizes.
        updates = bool(nest.axes) and not self.inputs.isdisjoint(nest.writes)
        least, farthest = (0, len(self.tasks)) if updates else (_LEAST_SHARED, _FARTHEST_SIBLING)
        for buffer, nbytes in fetched.items():
            for other in task.before:
                if isinstance(other.work, Nest) and buffer in other.work.writes:
                    savings[other] += 2 * nbytes
            if nbytes >= max(least, size(nest.outer if nest.is_anchored else nest.axes) // 2):
                near = (r for r in self._readers_near(buffer, task, farthest) if isinstance(r.work, Nest))
                savings.update(dict.fromkeys(near, nbytes))
        savings.pop(task, None)
        return savings

    def _readers_near(self, buffer: Buffer, task: Vertex, farthest: int) -> Iterator[Vertex]:
        for reader in self.readers.get(buffer, [])[-_FARTHEST_SIBLING:]:
            if abs(reader.position - task.members.bit_length()) <= farthest:
                yield reader.current

    def _merge(self, first: Vertex, second: Vertex, crosswise: bool) -> Nest | Refusal:
        a, b = first.work, second.work
        assert isinstance(a, Nest) and isinstance(b, Nest)
        if any(other is not first and other.ancestors & first.members for other in second.before):
            return Refusal("another step must run between them")
        traits = self.targets[a.writes[0].device_type].traits
        if crosswise and not _are_rows_and_columns(a, b, traits):
            return Refusal("their loops do not line up")
        merged = merge(a, b, crosswise)
        if isinstance(merged, Refusal):
            return merged
        if not self.inputs.isdisjoint(merged.writes) and any(isinstance(n, Require) for n in merged.nodes):
            return Refusal("a bad index must be found before an input is changed")
        reduces = merged.inner and not merged.is_anchored
        if reduces and not crosswise and not can_split(merged) and blocks_wanted(arrange(merged), traits) > 1:
            return Refusal("the reduction has too few rows to fill the machine, so it is cut into blocks")
        if not self.footprint.change(self._lives_if_merged(first, second, merged)):
            return Refusal("too much memory would be in use at once")
        return merged

    def _lives_if_merged(self, first: Vertex, second: Vertex, merged: Nest) -> dict[Buffer, Life]:
        """Operands wait for the kernel, its results come with it, and those that only it reads are never stored."""
        time = _time_if_merged(first, second)
        lives = self.footprint.lasting_until(merged.reads, time + 1)
        for buffer in merged.writes:
            if (life := self.footprint.lives.get(buffer, NEVER)) != NEVER and life.start in (first.time, second.time):
                readers = (reader.current for reader in self.readers.get(buffer, ()))
                is_internal = life.stop <= len(self.tasks) and all(x in (first, second) for x in readers)
                lives[buffer] = NEVER if is_internal else Life(time, max(life.stop, time + 1))
        return lives

    @staticmethod
    def _unite(first: Vertex, second: Vertex, nest: Nest) -> Vertex:
        first.time = _time_if_merged(first, second)
        second.merged_into = first
        first.work = nest
        first.position = min(first.position, second.position)
        first.members |= second.members
        first.refusals = second.refusals | first.refusals
        for other in second.before:
            other.after = other.after - {second} | {first}
        for other in second.after:
            other.before = other.before - {second} | {first}
        first.before = (first.before | second.before) - {first, second}
        first.after = (first.after | second.after) - {first, second}
        first.ancestors = (first.ancestors | second.ancestors) & ~first.members
        inherited = first.ancestors | first.members
        pending = list(first.after)
        while pending:
            task = pending.pop()
            if inherited & ~task.ancestors:
                task.ancestors |= inherited
                pending += task.after
        return first


def _time_if_merged(first: Vertex, second: Vertex) -> int:
    """A task runs as soon after its earliest member as all that it needs has run."""
    needed = (other.time + 1 for other in first.before | second.before if other not in (first, second))
    return min(max([min(first.time, second.time), *needed]), max(first.time, second.time))


def _are_rows_and_columns(a: Nest, b: Nest, traits: Traits) -> bool:
    """Whether one reduces rows that stay in the cache, and the other could add up columns along the way."""
    if not (a.inner and b.inner and a.outer and b.outer) or a.is_anchored or b.is_anchored:
        return False
    rows, columns = (b, a) if runs_down_columns(a) else (a, b)
    if rows.scans or columns.scans or columns.has_columns or columns.has_statistics:
        return False
    is_bounded = not traits.carried_in_registers or all(isinstance(axis.extent, int) for axis in rows.inner)
    return (
        is_bounded and size(rows.inner) <= traits.longest_cached_row and size(rows.outer) >= 4 * traits.carried_blocks
    )


def _drop_unread_stores(tasks: list[Vertex], kept: Collection[Variable | None]) -> None:
    needed = {v for task in tasks for v in (task.work.reads if isinstance(task.work, Nest) else task.work.uses)}
    for task in tasks:
        if isinstance(nest := task.work, Nest):
            stores = [s for s in nest.stores if buffer_of(s) in needed or buffer_of(s) in kept]
            if nest.attends:
                stores = list(nest.attention.keeping(stores.__contains__).stores)
            nest = replace(nest, stores=tuple(stores or nest.stores))
            sums = nest.folds or nest.contractions
            if not sums and not nest.scatters and all(s.axes.isdisjoint(nest.inner) for s in nest.stores):
                nest = replace(nest, inner=(), placement=None)
            task.work = nest
