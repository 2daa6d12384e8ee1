"""Compiled kernels as bytes, and the Python functions that run them, alone or in a chain."""

from __future__ import annotations

import ctypes
import functools
import marshal
import struct
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from stridewise_codegen_numba.loader import Library
from stridewise_ir import Launcher, Wiring

LAUNCH_HEADER = 3  # words before the arguments: runs, threads and faults
_MOST_SHARED = 1024  # routines that stay loaded for later kernels, when no kernel needs them
_WORD = ctypes.c_int64
_Launch = ctypes.CFUNCTYPE(None, _WORD, _WORD, _WORD)
_Chain = ctypes.CFUNCTYPE(_WORD, _WORD, _WORD, ctypes.c_char_p, ctypes.c_char_p)

# A warm process has no Numba, so this one function is written for LLVM. The script starts with the most words that
# a launch needs. Then come, for each kernel, its address, its counts of runs and of arguments, and for each argument
# a slot of the frame and an offset. A null address ends it.
# Python handles no signal meanwhile. So between kernels, 15 times a second, the chain returns minus its place.
_CHAIN = """
declare i32 @now(ptr, i32)

define internal i64 @tick() nounwind {
  %time = alloca [2 x i64]
  call i32 @now(ptr %time, i32 1)
  %seconds = load i64, ptr %time
  %nanoseconds.at = getelementptr i64, ptr %time, i64 1
  %nanoseconds = load i32, ptr %nanoseconds.at
  %fraction = lshr i32 %nanoseconds, 26
  %low = zext i32 %fraction to i64
  %high = shl i64 %seconds, 4
  %tick = or i64 %high, %low
  ret i64 %tick
}

define i64 @chain(i64 %pool, i64 %threads, ptr %script, ptr %frame) nounwind {
entry:
  %room = load i64, ptr %script
  %header = alloca i64, i64 %room
  %threads.at = getelementptr i64, ptr %header, i64 1
  %faults.at = getelementptr i64, ptr %header, i64 2
  %args = getelementptr i64, ptr %header, i64 3
  store i64 %threads, ptr %threads.at
  store i64 0, ptr %faults.at
  %first = getelementptr i64, ptr %script, i64 1
  %began = call i64 @tick()
  br label %next
next:
  %step = phi ptr [%first, %entry], [%wire, %run]
  %is.late = phi i1 [false, %entry], [%has.ticked, %run]
  %launch = load ptr, ptr %step
  %faults = load i64, ptr %faults.at
  %ended = icmp eq ptr %launch, null
  %failed = icmp ne i64 %faults, 0
  %stop = or i1 %ended, %failed
  br i1 %stop, label %done, label %timely
timely:
  br i1 %is.late, label %pause, label %kernel
pause:
  %script.address = ptrtoint ptr %script to i64
  %step.address = ptrtoint ptr %step to i64
  %place = sub i64 %script.address, %step.address
  ret i64 %place
kernel:
  %runs.at = getelementptr i64, ptr %step, i64 1
  %count.at = getelementptr i64, ptr %step, i64 2
  %wires = getelementptr i64, ptr %step, i64 3
  %runs = load i64, ptr %runs.at
  %count = load i64, ptr %count.at
  store i64 %runs, ptr %header
  br label %check
check:
  %position = phi i64 [0, %kernel], [%following, %argument]
  %wire = phi ptr [%wires, %kernel], [%wire.following, %argument]
  %filled = icmp eq i64 %position, %count
  br i1 %filled, label %run, label %argument
argument:
  %slot = load i64, ptr %wire
  %offset.at = getelementptr i64, ptr %wire, i64 1
  %offset = load i64, ptr %offset.at
  %base.at = getelementptr i64, ptr %frame, i64 %slot
  %base = load i64, ptr %base.at
  %word = add i64 %base, %offset
  %word.at = getelementptr i64, ptr %args, i64 %position
  store i64 %word, ptr %word.at
  %following = add i64 %position, 1
  %wire.following = getelementptr i64, ptr %wire, i64 2
  br label %check
run:
  call void %launch(i64 %pool, i64 %threads, ptr %args)
  %tick = call i64 @tick()
  %has.ticked = icmp ne i64 %tick, %began
  br label %next
done:
  ret i64 %faults
}
"""


class Compiled(NamedTuple):
    """Object code that defines `launch`, and how to pack its arguments, as `struct` spells it.

    `linked` holds, for each name that the code leaves free, other object code and the function in it.
    `kernels` holds whole compiled kernels, whose `launch` it calls by that name.
    """

    code: bytes
    formats: str
    batched: bool
    linked: dict[str, tuple[bytes, str]]
    kernels: dict[str, bytes]

    def to_bytes(self) -> bytes:
        return marshal.dumps(tuple(self), 2)  # later versions record sharing, so equal values may differ


@functools.lru_cache(_MOST_SHARED)
def _shared_library(code: bytes, name: str) -> Library:
    return Library(code, [name])


@functools.lru_cache(_MOST_SHARED)
def _shared_kernel(code: bytes) -> Library:
    return _link(code)[1]


def _link(code: bytes) -> tuple[Compiled, Library]:
    compiled = Compiled(*marshal.loads(code))
    found = {free: (_shared_library(*other), other[1]) for free, other in compiled.linked.items()}
    found |= {free: (_shared_kernel(other), "launch") for free, other in compiled.kernels.items()}
    imports = {free: library.address(name) for free, (library, name) in found.items()}
    return compiled, Library(compiled.code, ["launch"], imports, [library for library, _ in found.values()])


def load(code: bytes) -> Launcher:
    compiled, library = _link(code)
    launch = _Launch(library.address("launch"))
    launch.library = library  # type: ignore[attr-defined]
    each = len(compiled.formats)

    def for_runs(runs: int) -> Launcher:
        make_frame = _WORD * (LAUNCH_HEADER + runs * each)
        pack = struct.Struct("qqq" + compiled.formats * runs).pack_into

        def launcher(context: tuple[int, int], *args: Any) -> int:
            pool, threads = context
            frame = make_frame()
            pack(frame, 0, runs, threads, 0, *args)
            launch(pool, threads, ctypes.addressof(frame) + 8 * LAUNCH_HEADER)
            return frame[2]

        return launcher

    if not compiled.batched:
        return for_runs(1)
    cached = functools.lru_cache(for_runs)
    return lambda context, *args: cached(len(args) // each)(context, *args)


@functools.cache
def _chain_library() -> Library:
    now = ctypes.CDLL("ucrtbase")._timespec64_get if sys.platform == "win32" else ctypes.CDLL(None).timespec_get
    return Library(_CHAIN, ["chain"], {"now": ctypes.cast(now, ctypes.c_void_p).value or 0})


def chain(codes: Sequence[bytes], wiring: Wiring) -> Launcher:
    linked = {code: _link(code) for code in dict.fromkeys(codes)}
    script = [LAUNCH_HEADER + max(map(len, wiring), default=0)]
    formats: dict[int, str] = {}
    for code, wires in zip(codes, wiring, strict=True):
        compiled, library = linked[code]
        each = len(compiled.formats)
        script += [library.address("launch"), len(wires) // each, len(wires)]
        for position, (slot, offset) in enumerate(wires):
            # The frame starts with a zero, for the arguments that are only an offset.
            script += [0 if slot is None else slot + 1, offset]
            if slot is not None:
                formats[slot] = compiled.formats[position % each]
    packed = struct.pack(f"{len(script) + 1}q", *script, 0)
    used = max(formats, default=-1) + 1
    pack = struct.Struct("8x" + "".join(formats.get(slot, "q") for slot in range(used))).pack
    run = _Chain(_chain_library().address("chain"))
    run.libraries = linked  # type: ignore[attr-defined]

    def launcher(context: tuple[int, int], *frame: Any) -> int:
        rest, words = packed, pack(*frame[:used])
        while (status := run(context[0], context[1], rest, words)) < 0:
            rest = rest[:8] + rest[-status:]
        return status  # type: ignore[no-any-return]

    return launcher
