"""Object code to callable addresses, without importing Numba."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import llvmlite.binding as llvm

from stridewise_codegen_numba.machine import Machine, target_machine

_library_numbers = itertools.count()

if hasattr(os, "register_at_fork"):  # a child could neither load nor free a library if a lost thread held LLVM's lock
    _lock = llvm.ffi.lib._lock._lock
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock._at_fork_reinit)


@functools.cache
def _linker() -> Any:
    """JITLink keeps an object in one block, so that short addresses reach all of it. llvmlite lacks it on Windows."""
    machine = Machine(Machine.host().triple, "generic", "")
    return llvm.create_lljit_compiler(target_machine(machine), use_jit_link=not machine.is_windows)


class Library:
    """Object code, or LLVM's text, in executable memory, for as long as this object lives.

    A symbol that the process cannot supply raises `RuntimeError` here, not at the first call.
    The libraries that `imports` point into are `needed`, and live as long as this one.
    """

    def __init__(
        self,
        code: bytes | str,
        names: Sequence[str],
        imports: Mapping[str, int] | None = None,
        needed: Sequence[Library] = (),
    ) -> None:
        self._needed = needed
        builder = llvm.JITLibraryBuilder().add_current_process()
        if isinstance(code, str):
            builder.add_ir(code)
        else:
            builder.add_object_img(code)
        for name, address in (imports or {}).items():
            builder.import_symbol(name, address)
        for name in names:
            builder.export_symbol(name)
        self._tracker = builder.link(_linker(), f"kernel{next(_library_numbers)}")

    def address(self, name: str) -> int:
        return int(self._tracker[name])
