"""The CUDA driver, through ctypes: loading and launching need neither Triton nor a C compiler."""

import ctypes
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_void_p
from dataclasses import dataclass
from functools import cache
from typing import Any

_MULTIPROCESSOR_COUNT, _CAPABILITY_MAJOR, _CAPABILITY_MINOR, _MOST_SHARED_BYTES = 16, 75, 76, 97
_MAX_DYNAMIC_SHARED_BYTES = 8
_CONFIGURATION = "7I4xQQI4x"
"""`CUlaunchConfig`: grid, block, shared bytes, stream, and the address and the number of attributes."""
_OVERLAP = (ctypes.c_uint64 * 9)(6, 1)
"""A `CUlaunchAttribute` that allows programmatic stream serialisation."""
_SCRATCH = "16x"
"""Triton appends two pointers to each kernel's parameters. Ours use neither."""
_MOST_WORDS = 4096


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: int
    multiprocessors: int
    shared_bytes: int = 227 << 10
    """The most that one program can have."""

    @property
    def has_tensor_cores(self) -> bool:
        """Those that Triton uses: they take tiles of 16 × 16, and bfloat16."""
        return self.capability >= 80


@dataclass(frozen=True)
class Binary:
    """Machine code for one variant. `words` has the `struct` code of each argument."""

    name: str
    cubin: bytes
    threads: int
    shared: int
    words: str
    overlaps: bool


@cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("nvcuda.dll" if hasattr(ctypes, "WinDLL") else "libcuda.so.1")
    except OSError as error:
        raise RuntimeError("the Triton target needs an NVIDIA GPU and its driver") from error
    library.cuInit(0)  # if it fails, so does the first call, which says why
    return library


def call(name: str, *arguments: Any) -> None:
    _check(getattr(_library(), name)(*arguments), name)


def _check(status: int, action: str) -> None:
    if status:
        text = c_char_p()
        _library().cuGetErrorString(status, byref(text))
        raise RuntimeError(f"CUDA error: {(text.value or b'unknown').decode()} (in {action})")


def ask(kind: Any, name: str, *arguments: Any) -> Any:
    """Call a function whose first parameter receives the result."""
    result = kind()
    call(name, byref(result), *arguments)
    return result


@cache
def describe(index: int) -> Gpu:
    device = ask(c_int, "cuDeviceGet", index)
    name = ask(ctypes.c_char * 256, "cuDeviceGetName", 256, device).value.decode()
    count, major, minor, shared = (
        ask(c_int, "cuDeviceGetAttribute", attribute, device).value
        for attribute in (_MULTIPROCESSOR_COUNT, _CAPABILITY_MAJOR, _CAPABILITY_MINOR, _MOST_SHARED_BYTES)
    )
    return Gpu(name, 10 * major + minor, count, shared)


@cache
def _context(index: int) -> Any:
    return ask(c_void_p, "cuDevicePrimaryCtxRetain", ask(c_int, "cuDeviceGet", index))


@contextmanager
def current(index: int) -> Iterator[None]:
    call("cuCtxPushCurrent_v2", _context(index))
    try:
        yield
    finally:
        ask(c_void_p, "cuCtxPopCurrent_v2")


class _Staging(threading.local):
    """A thread's memory for one launch: the configuration, then a word for each argument."""

    def __init__(self) -> None:
        first = struct.calcsize(_CONFIGURATION)
        memory = (ctypes.c_uint64 * (first // 8 + _MOST_WORDS))()
        start = ctypes.addressof(memory) + first
        self.parts = memory, (c_void_p * _MOST_WORDS)(*range(start, start + 8 * _MOST_WORDS, 8))


_staging = _Staging()


@cache
def load(binary: Binary, index: int) -> Callable[..., int]:
    """`run((stream,), programs, *arguments)`. Code is never unloaded, since a CUDA graph may still hold it."""
    with current(index):
        module = ask(c_void_p, "cuModuleLoadData", binary.cubin)
        function = ask(c_void_p, "cuModuleGetFunction", module, binary.name.encode())
        call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, binary.shared)
    pack = struct.Struct(_CONFIGURATION + binary.words + _SCRATCH).pack_into
    launch, threads, shared = _library().cuLaunchKernelEx, binary.threads, binary.shared
    attributes, count = ctypes.addressof(_OVERLAP), int(binary.overlaps)

    def run(context: tuple[int], programs: int, *arguments: float) -> int:
        if programs > 0:
            memory, addresses = _staging.parts
            pack(memory, 0, programs, 1, 1, threads, 1, 1, shared, context[0], attributes, count, *arguments)
            if launch(memory, function, addresses, None):
                with current(index):  # a thread that has not used CUDA yet has no context
                    _check(launch(memory, function, addresses, None), binary.name)
        return 0

    return run
