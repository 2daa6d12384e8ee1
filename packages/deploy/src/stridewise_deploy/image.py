"""Machine code in executable memory. It is the same on every operating system, and follows System V's conventions."""

import ctypes
import functools
import mmap
import struct
import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Any

_WORD, _ADDRESS, _SIZE = ctypes.c_int64, ctypes.c_void_p, ctypes.c_size_t

if sys.platform == "win32":
    _kernel, _c = ctypes.WinDLL("kernel32", use_last_error=True), ctypes.CDLL("ucrtbase")
    _kernel.VirtualAlloc.restype = _ADDRESS
    _COMMIT_AND_RESERVE, _RELEASE, _READ_WRITE, _READ_EXECUTE = 0x3000, 0x8000, 0x04, 0x20
    _EQUIVALENTS = {
        "timespec_get": _c._timespec64_get,
        "sched_yield": _kernel.SwitchToThread,
        "madvise": _kernel.GetCurrentThreadId,  # advice may be ignored
    }

    def _allocate(size: int) -> int:
        if not (address := _kernel.VirtualAlloc(None, _SIZE(size), _COMMIT_AND_RESERVE, _READ_WRITE)):
            raise ctypes.WinError(ctypes.get_last_error())
        return int(address)

    def _make_executable(address: int, size: int) -> None:
        if not _kernel.VirtualProtect(_ADDRESS(address), _SIZE(size), _READ_EXECUTE, ctypes.byref(ctypes.c_ulong())):
            raise ctypes.WinError(ctypes.get_last_error())

    def _free(address: int, size: int) -> None:
        _kernel.VirtualFree(_ADDRESS(address), _SIZE(0), _RELEASE)

    @functools.cache
    def _imported(name: str) -> int:
        """A stub that calls by Windows's convention. Imports take up to three integers, or up to two floats."""
        stub = b"".join(
            [
                bytes.fromhex("4883ec28"),  # sub rsp, 40
                bytes.fromhex("4989d0 4889f2 4889f9"),  # mov r8, rdx; mov rdx, rsi; mov rcx, rdi
                bytes.fromhex("48b8") + struct.pack("Q", _address_of(_EQUIVALENTS.get(name) or _c[name])),  # mov rax
                bytes.fromhex("ffd0 4883c428 c3"),  # call rax; add rsp, 40; ret
            ]
        )
        address = _allocate(len(stub))
        ctypes.memmove(address, stub, len(stub))
        _make_executable(address, len(stub))
        return address

else:
    _c = ctypes.CDLL(None, use_errno=True)
    _c.mmap.restype = _WORD

    def _allocate(size: int) -> int:
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANON
        if (address := _c.mmap(None, _SIZE(size), access, flags, -1, _WORD(0))) == -1:
            raise OSError(ctypes.get_errno(), "there is no memory for the model's code")
        return int(address)

    def _make_executable(address: int, size: int) -> None:
        if _c.mprotect(_ADDRESS(address), _SIZE(size), mmap.PROT_READ | mmap.PROT_EXEC):
            raise OSError(ctypes.get_errno(), "this system does not let the process make memory executable")

    def _free(address: int, size: int) -> None:
        _c.munmap(_ADDRESS(address), _SIZE(size))

    def _imported(name: str) -> int:
        return _address_of(_c[name])


def _address_of(function: Any) -> int:
    return ctypes.cast(function, _ADDRESS).value or 0


class Image:
    """It is unloaded when nothing refers to it, so whoever calls one of its functions holds it meanwhile."""

    def __init__(self, code: memoryview, layout: Mapping[str, Any]) -> None:
        self.address = _allocate(layout["size"])
        self._entries = layout["entries"]
        ctypes.memmove(self.address, bytes(code), len(code))
        for place, target in layout["addresses"]:
            address = _imported(target) if isinstance(target, str) else self.address + target
            _WORD.from_address(self.address + place).value = address
        _make_executable(self.address, layout["executable"])
        # Not at exit, when a daemon thread may still be running it.
        weakref.finalize(self, _unload, self.function("finish"), self.address, layout["size"]).atexit = False

    def function(self, name: str, *parameters: Any) -> Callable[..., int]:
        address = self.address + self._entries[name]
        if sys.platform != "win32":
            return ctypes.CFUNCTYPE(_WORD, *parameters)(address)
        enter = ctypes.CFUNCTYPE(_WORD, _WORD, *parameters)(self.address + self._entries["enter_from_windows"])
        return functools.partial(enter, address)


def _unload(finish: Callable[[], int], address: int, size: int) -> None:
    finish()
    _free(address, size)
