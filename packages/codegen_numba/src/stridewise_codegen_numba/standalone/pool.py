"""The threads of an exported model, its chains of kernels, and the memory that they allocate.

Each worker has a mailbox on a cache line of its own, where it waits. A caller posts a part of its job to each worker
that is idle, and does the rest itself. It also takes back what a worker has not begun, so nobody waits for a thread
that the system has put aside, and callers need not take turns.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from llvmlite import ir

from stridewise_codegen_numba.launching import LAUNCH_HEADER
from stridewise_codegen_numba.products.native.intrinsics import (
    LINE_WORDS,
    ceil_div,
    fetch_add,
    read_word,
    record_at,
    stack_words,
    static_words,
    words_of,
    write_words,
)
from stridewise_codegen_numba.products.native.threads import MOST_WORKERS
from stridewise_codegen_numba.vectors.annotations import Int, Record, Words
from stridewise_codegen_numba.vectors.calls import call
from stridewise_codegen_numba.vectors.extension import primitive
from stridewise_codegen_numba.vectors.memory import address_of
from stridewise_codegen_numba.vectors.types import WORD
from stridewise_codegen_numba.vectors.values import ADDRESS, Value, boolean, int64

SPACING = 2 * LINE_WORDS  # processors fetch lines in pairs
THREADS, CALLS, MAILBOXES = 0, SPACING, 2 * SPACING
ALLOCATIONS = MAILBOXES + SPACING * MOST_WORKERS
MOST_ALLOCATIONS = 1 << 14
STATE_WORDS = ALLOCATIONS + MOST_ALLOCATIONS

ASLEEP, IDLE = 0, 1
PART = 255
"""Other mail is 4 times a job's address, which starts a line, plus a part. That is 0 once the worker has begun."""
SPINS = 2048
LINGER = 1_000_000
"""For how many nanoseconds after a call a worker stays awake."""
PAUSE = 1 << 26
"""After how many nanoseconds a chain lets Python handle signals."""


@dataclass(kw_only=True)
class Job(Record):
    unclaimed: int
    """The first of the parts that no worker was free for."""
    parts: int
    begin: int
    count: int
    task: Callable[[int, int, int], None]
    data: int


def _word_at(at: Words) -> ir.Value:
    return at.code.builder.bitcast(at.llvm, WORD.as_pointer())


@primitive
def acquire(at: Words) -> Int:
    return Value(at.code, at.code.builder.load_atomic(_word_at(at), "acquire", 8, typ=WORD), int64, plain=True)


@primitive
def release(at: Words, word: Int) -> None:
    at.code.builder.store_atomic(word.llvm, _word_at(at), "release", 8)


@primitive
def replace_word(at: Words, expected: Int, word: Int) -> Int:
    """Whether the word was as expected, and so has been replaced."""
    outcome = at.code.builder.cmpxchg(_word_at(at), expected.llvm, word.llvm, "acq_rel", "acquire")
    return Value(at.code, at.code.builder.extract_value(outcome, 1), boolean, plain=True)


@primitive
def words_at(address: Int) -> Words:
    return Words(address.code, address.builder.inttoptr(address.llvm, ADDRESS), int64)


@primitive
def address(at: Words) -> Int:
    return address_of(at)


@primitive
def malloc(size: Int) -> Int:
    return size.like(size.code.call("malloc", WORD, size.llvm))


@primitive
def free(allocation: Int) -> None:
    allocation.code.call("free", ir.VoidType(), allocation.llvm)


@primitive
def read_clock(time: Words) -> None:
    time.code.call("timespec_get", ir.IntType(32), time.llvm, ir.IntType(32)(1))


@primitive
def back_off(spins: Int) -> None:
    """Wait a moment. Now and then, let another thread have the core."""
    code = spins.code
    with code.builder.if_then((spins % SPINS == 0).llvm):
        code.call("sched_yield", ir.IntType(32))
    if code.machine.is_arm:
        code.call("llvm.aarch64.isb", ir.VoidType(), ir.IntType(32)(15))
    else:
        code.call("llvm.x86.sse2.pause", ir.VoidType())


@primitive
def call_kernel(launch: Int, pool: Int, threads: Int, arguments: Words) -> None:
    call(launch, pool, threads, arguments)


def nanoseconds() -> int:
    time = stack_words(2)
    read_clock(time)
    seconds: int = read_word(time) & 0xFFFFFFFF
    fraction: int = read_word(time + 1) & 0xFFFFFFFF  # it has 32 bits on Windows
    return seconds * 1_000_000_000 + fraction


def has_passed(since: int, duration: int) -> bool:
    elapsed = nanoseconds() - since
    return elapsed > duration or elapsed < 0  # the clock may be set back


def do_parts(job: Job, first: int) -> None:
    part = first
    while part < job.parts:
        start, stop = job.count * part // job.parts, job.count * (part + 1) // job.parts
        job.task(job.begin + start, job.begin + stop, job.data)
        part = acquire(words_of(job))
        if part < job.parts:
            part = fetch_add(words_of(job), 1)


def parallel_for(begin: int, end: int, grain: int, task: Callable[[int, int, int], None], data: int) -> None:
    state = static_words(STATE_WORDS)
    threads = read_word(state + THREADS)
    parts = min(threads, ceil_div(end - begin, max(grain, 1)))
    job = Job(unclaimed=parts, parts=parts, begin=begin, count=end - begin, task=task, data=data)
    mail, posted, asked = address(words_of(job)) << 2, 1, 0
    while posted < parts and asked < threads - 1:
        if replace_word(state + MAILBOXES + SPACING * asked, IDLE, mail + posted):
            posted += 1
        asked += 1
    if posted < parts:
        release(words_of(job), posted)
    do_parts(job, 0)
    for worker in range(asked):
        mailbox, spins = state + MAILBOXES + SPACING * worker, 0
        found = acquire(mailbox)
        while found - (found & PART) == mail:
            if found & PART and replace_word(mailbox, found, IDLE):
                do_parts(job, found & PART)
            spins += 1
            back_off(spins)
            found = acquire(mailbox)


def serve(worker: int) -> None:
    """Do what comes, until nothing has for a while, or callers are so many that they need the core."""
    state = static_words(STATE_WORDS)
    mailbox, spins, busy_at = state + MAILBOXES + SPACING * worker, 0, nanoseconds()
    release(mailbox, IDLE)
    while acquire(mailbox) != ASLEEP:
        mail = acquire(mailbox)
        if mail != IDLE:
            if replace_word(mailbox, mail, mail - (mail & PART)):
                do_parts(record_at(Job, words_at((mail - (mail & PART)) >> 2)), mail & PART)
                release(mailbox, IDLE)
                spins = busy_at = 0
        elif spins < SPINS:
            spins += 1
            back_off(spins)
        else:
            spins, calls = 0, acquire(state + CALLS)
            if calls or not busy_at:
                busy_at = nanoseconds()
            if calls + worker >= read_word(state + THREADS) or has_passed(busy_at, LINGER):
                replace_word(mailbox, IDLE, ASLEEP)


def start(threads: int) -> None:
    """Before the workers start, and again in a forked child, which has lost them."""
    state = static_words(STATE_WORDS)
    for position in range(ALLOCATIONS):
        write_words(state + position, 0)
    write_words(state + THREADS, threads)


def run(script: Words, place: int, frame: Words) -> int:
    """Run a chain from a place in its script, or from the start. The result is its faults, or minus where it paused.

    The script starts with the most arguments that a kernel takes. Then come, for each kernel, its distance from the
    script, its counts of runs and of arguments, and for each argument a slot of the frame, or -1, and a number to add.
    A 0 ends it.
    """
    state = static_words(STATE_WORDS)
    threads, began, status = read_word(state + THREADS), nanoseconds(), 0
    arguments = stack_words(LAUNCH_HEADER + read_word(script)) + LAUNCH_HEADER
    fetch_add(state + CALLS, 1)
    at = max(place, 1)
    while status == 0 and read_word(script + at) != 0:
        step = script + at
        write_words(arguments - LAUNCH_HEADER, read_word(step + 1), threads, 0)
        for position in range(read_word(step + 2)):
            slot, word = read_word(step + 3 + 2 * position), read_word(step + 4 + 2 * position)
            write_words(arguments + position, word + read_word(frame + slot) if slot >= 0 else word)
        if threads > 1:
            call_kernel(address(script) + read_word(step), parallel_for, threads, arguments)
        else:
            call_kernel(address(script) + read_word(step), 0, threads, arguments)
        at += 3 + 2 * read_word(step + 2)
        status = read_word(arguments - 1)
        if status == 0 and has_passed(began, PAUSE):
            status = -at
    fetch_add(state + CALLS, -1)
    return status


def note_allocation(old: int, new: int) -> None:
    table, position = static_words(STATE_WORDS) + ALLOCATIONS, 0
    while position < MOST_ALLOCATIONS:
        if acquire(table + position) == old and replace_word(table + position, old, new):
            return
        position += 1


def allocate(size: int) -> int:
    """The kernels' `malloc`. They keep scratch memory from call to call, which `finish` must find."""
    allocation: int = malloc(size)
    note_allocation(0, allocation)
    return allocation


def deallocate(allocation: int) -> None:
    note_allocation(allocation, 0)
    free(allocation)


def finish() -> None:
    for position in range(MOST_ALLOCATIONS):
        free(read_word(static_words(STATE_WORDS) + ALLOCATIONS + position))
