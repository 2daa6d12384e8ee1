"""Loads and launches cubins through the CUDA driver."""

import ctypes
import functools
import struct
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any

_MAX_DYNAMIC_SHARED_BYTES = 8
_CONFIGURATION = "7I4xQQI4x"
"""`CUlaunchConfig`: grid, block, shared bytes, stream, and the address and the number of attributes."""
_OVERLAP = (ctypes.c_uint64 * 9)(6, 1)
"""A `CUlaunchAttribute` that lets a kernel begin before the one ahead of it has ended."""
_UNUSED_POINTERS = 2  # after a kernel's parameters


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_driver(), name)(*arguments):
        _driver().cuGetErrorString(status, ctypes.byref(text := ctypes.c_char_p()))
        raise RuntimeError(f"CUDA error: {(text.value or b'unknown').decode()} (in {name})")


def make_current(index: int) -> None:
    """Torch's context for a device. A thread that has not used CUDA yet has none."""
    _call("cuCtxSetCurrent", _primary_context(index))


@functools.cache
def _primary_context(index: int) -> ctypes.c_void_p:
    _call("cuDeviceGet", ctypes.byref(device := ctypes.c_int()), index)
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context := ctypes.c_void_p()), device)
    return context


@functools.cache
def _function(cubin: bytes, name: str, shared: int, index: int) -> ctypes.c_void_p:
    """It is never unloaded, since queued work or a CUDA graph may still hold it."""
    _call("cuModuleLoadData", ctypes.byref(module := ctypes.c_void_p()), cubin)
    _call("cuModuleGetFunction", ctypes.byref(function := ctypes.c_void_p()), module, name.encode())
    _call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, shared)
    return function


def load(cubin: bytes, variant: Mapping[str, Any], index: int) -> Callable[..., None]:
    """`run(stream, programs, *arguments)`. The device's context must be current, now and then."""
    threads, shared, overlaps = variant["threads"], variant["shared"], int(variant["overlaps"])
    function = _function(cubin, variant["name"], shared, index)
    layout = struct.Struct(_CONFIGURATION + variant["words"] + "8x" * _UNUSED_POINTERS)
    memory, turn = (ctypes.c_uint64 * (layout.size // 8))(), threading.Lock()
    words = range(struct.calcsize(_CONFIGURATION), layout.size, 8)
    addresses = (ctypes.c_void_p * len(words))(*(ctypes.addressof(memory) + offset for offset in words))

    def run(stream: int, programs: int, *arguments: float) -> None:
        shape = programs, 1, 1, threads, 1, 1
        with turn:
            layout.pack_into(memory, 0, *shape, shared, stream, ctypes.addressof(_OVERLAP), overlaps, *arguments)
            _call("cuLaunchKernelEx", memory, function, addresses, None)

    return run
