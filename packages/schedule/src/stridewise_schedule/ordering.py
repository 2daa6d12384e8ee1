"""Puts fused tasks back in a line, near the traced order, and runs like kernels that are ready together as one."""

import heapq
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from stridewise_ir import Call, Kernel, Launch, Sort, Step, Target, Variable, blaming, hint, total

from .fusion import Vertex
from .launches import launches, of_any_length, sorting_launch
from .nests import Nest
from .products import LibraryCall

_SMALLEST_BATCH = 4
_SMALL_BUFFER = 1 << 14  # bytes: writing one early costs no memory to speak of


def order(
    tasks: Sequence[Vertex], targets: Mapping[str, Target], kept: Collection[Variable | None]
) -> tuple[Step, ...]:
    steps = {task: _steps(task, targets) for task in tasks}
    runs = {task: run for task in tasks if (run := _as_run(steps[task], kept))}
    waiting = {task: len(task.before) for task in tasks}
    ready: list[tuple[int, Vertex]] = []
    alike: defaultdict[tuple[Kernel, str], dict[Vertex, Launch]] = defaultdict(dict)

    def release(task: Vertex) -> None:
        heapq.heappush(ready, (task.position, task))
        if run := runs.get(task):
            alike[run.kernel, run.device][task] = run

    for task in tasks:
        if not task.before:
            release(task)
    line: list[Step] = []
    while ready:
        task = heapq.heappop(ready)[1]
        if task not in waiting:
            continue
        peers = alike[runs[task].kernel, runs[task].device] if task in runs else {}
        batch = sorted(peers, key=lambda peer: peer.position) if len(peers) >= _SMALLEST_BATCH else [task]
        line += [_batch([runs[peer] for peer in batch])] if len(batch) > 1 else steps[task]
        for done in batch:
            del waiting[done]
            peers.pop(done, None)
        for follower in (follower for done in batch for follower in done.after):
            waiting[follower] -= 1
            if not waiting[follower]:
                release(follower)
    assert not waiting, "fusion made a cycle"
    return tuple(line)


def _steps(task: Vertex, targets: Mapping[str, Target]) -> list[Step]:
    work = task.work
    if isinstance(work, LibraryCall):
        return [Call(**{name: getattr(work, name) for name in Call.__dataclass_fields__})]
    if isinstance(work, Sort):
        return [sorting_launch(work, targets[work.keys.device_type])]
    if not isinstance(work, Nest):
        return [work]
    with blaming("scheduling", work.origins):
        return list(launches(work, targets[work.writes[0].device_type], task.refusals))


def _as_run(steps: list[Step], kept: Collection[Variable | None]) -> Launch | None:
    match steps:
        case [Launch() as launch] if all(b in kept or hint(b.nbytes) <= _SMALL_BUFFER for b in launch.writes):
            return of_any_length(launch)
    return None


def _batch(runs: Sequence[Launch]) -> Launch:
    return replace(
        runs[0],
        rows=tuple(row for run in runs for row in run.rows),
        reads=tuple(dict.fromkeys(buffer for run in runs for buffer in run.reads)),
        writes=tuple(buffer for run in runs for buffer in run.writes),
        nbytes=total(run.nbytes for run in runs),
        origins=tuple(origin for run in runs for origin in run.origins),
    )
