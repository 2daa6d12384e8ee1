"""The names that every host program may use."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from stridewise_ir import DType, Fault

from . import _torch, memory
from .tensors import cloned, conform, require_memory, retype, stacked, with_last_gap
from .threads import cpu_context


class IndexFault(IndexError, RuntimeError):
    """An index out of range. Eager raises IndexError for some operators and RuntimeError for others."""


def torch_dtype(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.value)  # type: ignore[no-any-return]


def device_number(device: str) -> int:
    return int(device.partition(":")[2] or 0)


def on_device(device: int | str, function: Callable[..., Any], *arguments: Any) -> Any:
    with torch.cuda.device(device):
        return function(*arguments)


def empty_on(device: str, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def fault_error(faults: int, places: Sequence[str]) -> Exception:
    where = "".join(f"\n  near {place}" for place in places)
    if faults & Fault.MEMORY:
        return torch.OutOfMemoryError(f"a kernel ran out of scratch memory{where}")
    if faults & Fault.INDEX:
        return IndexFault(f"index out of range{where}")
    if faults & Fault.ZERO_DIVISION:
        return RuntimeError(f"ZeroDivisionError{where}")
    return RuntimeError(f"an operator was given a value that it does not accept{where}")


def assertion_error(message: str, condition: str, values: Mapping[str, Any]) -> Exception:
    stated = "" if condition in message else f": expected {condition}"
    found = ", ".join(f"{name} = {value}" for name, value in values.items())
    return RuntimeError(f"{message}{stated}" + (f", but {found}" if found else ""))


SUPPORT: Mapping[str, Any] = {
    "math": math,
    "torch": torch,
    "call": operator.call,
    "profiler": _torch.profiler,
    "profiled": None,
    "empty_cpu": _torch.empty_cpu,
    "empty_cuda": _torch.empty_cuda,
    "empty_pooled": memory.empty_pooled,
    "empty_on": empty_on,
    "reinterpret": _torch.reinterpret,
    "retype": retype,
    "conform": conform,
    "cloned": cloned,
    "stacked": stacked,
    "require_memory": require_memory,
    "with_last_gap": with_last_gap,
    "Arena": memory.Arena,
    "take_arena": memory.take_arena,
    "give_back": memory.give_back,
    "cpu_context": cpu_context,
    "current_device": _torch.current_device,
    "current_stream": _torch.current_stream,
    "on_device": on_device,
    "fault_error": fault_error,
    "assertion_error": assertion_error,
}
