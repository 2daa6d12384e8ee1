"""Finds the user's objects that a call might change."""

import gc
import multiprocessing.queues
import os
import queue
import site
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

_LIBRARIES = *site.getsitepackages(), site.getusersitepackages(), os.path.dirname(os.__file__)


def tensors_in(*roots: Any) -> list[Tensor]:
    return [x for x in reachable(roots, {}) if isinstance(x, Tensor)]


def reachable(roots: tuple[Any, ...], seen: dict[int, Any]) -> Iterator[Any]:
    pending = list(roots)
    while pending:
        if id(value := pending.pop()) not in seen:
            seen[id(value)] = value
            yield value
            pending += _parts(value)


def trainers() -> list[tuple[Any, list[Tensor]]]:
    """Every optimizer and schedule in the process, with its parameters. A hook or a library may step one unseen."""
    found = []
    for value in gc.get_objects():
        if issubclass(type(value), Optimizer | LRScheduler):  # `isinstance` would wake a lazy proxy
            groups = getattr(getattr(value, "optimizer", value), "param_groups", ())
            found.append((value, [parameter for group in groups for parameter in group["params"]]))
    return found


def _parts(value: Any) -> list[Any]:
    if isinstance(value, Tensor):
        return [value._base, value.grad if value.is_leaf or value.retains_grad else None]
    if isinstance(value, MethodType):
        return [value.__self__, *_unless_library([value.__func__])]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, FunctionType) and not str(value.__module__).startswith("torch."):
        return _used_by(value)
    if isinstance(value, dict | list | tuple | set | deque):
        return list(value.values() if isinstance(value, dict) else value)
    if isinstance(value, type | ModuleType) or _is_stream(value):
        return []
    return [getattr(value, "__dict__", None), *slots(value).values()]


def _is_stream(value: Any) -> bool:
    """An iterator or a queue cannot be wound back, since its workers or its producer have moved on."""
    return issubclass(type(value), Iterator | queue.Queue | multiprocessing.queues.Queue | threading.Thread)


def _used_by(function: FunctionType) -> list[Any]:
    if hasattr(function, "__wrapped__") and str(function.__globals__.get("__name__")).startswith("torch."):
        return [function.__wrapped__]
    held = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it is not bound yet
            held.append(cell.cell_contents)
    shared = [function.__globals__.get(name) for name in _names_in(function.__code__)]
    return [*held, *_unless_library(shared), function.__defaults__, function.__kwdefaults__]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)


def _unless_library(values: list[Any]) -> list[Any]:
    """From a library's functions, the way would lead on through all of its globals."""

    def is_installed(function: FunctionType) -> bool:
        module = sys.modules.get(function.__module__)  # which a decorator copies, unlike the file of its code
        return str(getattr(module, "__file__", "")).startswith(_LIBRARIES)

    return [x for x in values if not (isinstance(x, FunctionType) and is_installed(x))]


def slots(value: Any) -> dict[str, Any]:
    """The attributes that are declared in `__slots__`, and are set."""
    found = {}
    for owner in type(value).__mro__:
        for name, member in vars(owner).items() if "__slots__" in vars(owner) else ():
            if isinstance(member, MemberDescriptorType):
                with suppress(AttributeError):
                    found[name] = member.__get__(value)
    return found
