"""Shares units of work among threads, each with scratch memory of its own.

Each worker starts on a range of its own, from the front. When that is done it helps its neighbours from the back of
theirs, since cores seldom run equally fast. One word counts what is taken of a range: the front in its low half.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from stridewise_codegen_numba.launching import LAUNCH_HEADER
from stridewise_codegen_numba.products.native.intrinsics import (
    LINE_WORDS,
    ceil_div,
    fetch_add,
    fetch_or,
    in_parallel,
    read_word,
    record_at,
    stack_words,
    static_words,
    write_words,
)
from stridewise_codegen_numba.products.native.records import Generated, Launch, Scratch, Window, Work, Worker
from stridewise_codegen_numba.products.native.scratch import release
from stridewise_codegen_numba.vectors.annotations import Record, Words

SLOTS = 1024
SLOT_WORDS = 2 * LINE_WORDS  # whether it is taken, and two `Scratch` records
SCRATCH_WORDS = len(Scratch.__annotations__)
TABLE_WORDS = SLOTS * SLOT_WORDS
MOST_WORKERS = 256
COUNTER_WORDS = LINE_WORDS * MOST_WORKERS
NEIGHBOURS = 3
FRONT = 0xFFFFFFFF


@dataclass(kw_only=True)
class Sharing(Record):
    launch: Launch
    work: Work
    described: Any
    units: int
    workers: int
    counters: Words


def take_units(sharing: Sharing, worker: Worker, index: int) -> None:
    for turn in range(min(sharing.workers, NEIGHBOURS + 1)):
        owner = (index + turn) % sharing.workers
        start = sharing.units * owner // sharing.workers
        count = sharing.units * (owner + 1) // sharing.workers - start
        counter = sharing.counters + LINE_WORDS * owner
        taken = read_word(counter)
        left = count - (taken & FRONT) - (taken >> 32)
        while left > 0:
            wish = left - left // 3 if turn == 0 else ceil_div(left, 2)
            taken = fetch_add(counter, wish if turn == 0 else wish << 32)
            left = count - (taken & FRONT) - (taken >> 32)
            first = start + (taken & FRONT) + (0 if turn == 0 else max(0, left - wish))
            if left > 0:
                sharing.work(sharing.described, worker, first, first + min(wish, left))
            left -= wish


def run_worker(begin: int, end: int, sharing: Sharing) -> None:
    """Claim a slot of scratch memory, as a rule the one that this thread had last time, and work in it."""
    launch = sharing.launch
    number = begin
    while fetch_or(static_words(TABLE_WORDS) + number * SLOT_WORDS, 1):
        number = (number + 1) % SLOTS
    slot = static_words(TABLE_WORDS) + number * SLOT_WORDS

    arguments = stack_words(LAUNCH_HEADER + launch.argument_count) + LAUNCH_HEADER
    write_words(arguments - LAUNCH_HEADER, 1, 1, 0)
    for position in range(launch.argument_count):
        write_words(arguments + position, read_word(launch.arguments + position))
    worker = Worker(
        arguments=arguments,
        window=record_at(Window, arguments + launch.window_offset),
        epilogue=launch.epilogue,
        faults=arguments - 1,
        scratch=record_at(Scratch, slot + 1),
        spare_scratch=record_at(Scratch, slot + 1 + SCRATCH_WORDS),
    )
    if sharing.workers == 1:
        sharing.work(sharing.described, worker, 0, sharing.units)
    else:
        for index in range(begin, end):
            take_units(sharing, worker, index)
    release(worker.scratch, worker.faults)
    release(worker.spare_scratch, worker.faults)
    if read_word(worker.faults):
        fetch_or(launch.faults, read_word(worker.faults))
    fetch_add(slot, -1)


def share(launch: Launch, threads: int, units: int, work: Work, described: Any) -> None:
    """Call `work(described, worker, first, last)` on ranges that cover the units, on up to that many threads."""
    workers = min(min(threads, units), MOST_WORKERS)
    counters = stack_words(COUNTER_WORDS)
    for index in range(workers):
        write_words(counters + LINE_WORDS * index, 0)
    sharing = Sharing(launch=launch, work=work, described=described, units=units, workers=workers, counters=counters)
    in_parallel(launch.pool, run_worker, workers, sharing)


def run_tasks(launch: Launch, worker: Worker, first: int, last: int) -> None:
    launch.epilogue(first, last, launch.arguments)


def share_tasks(pool: int, threads: int, count: int, tasks: Generated, arguments: Words) -> None:
    """As `share`, for a generated `tasks(first, last, arguments)`."""
    launch = Launch(
        pool=pool,
        threads=threads,
        faults=arguments - 1,
        share=share,
        epilogue=tasks,
        arguments=arguments,
        argument_count=0,
        window_offset=0,
    )
    share(launch, threads, count, run_tasks, launch)
