"""Every private name of torch that the runtime uses."""

import ctypes
from collections.abc import Callable
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
import torch._compile
import torch.autograd.profiler

_C: Any = torch._C
_guards = _C._dynamo.guards

empty_cpu: Callable[..., torch.Tensor] = _guards._empty_strided_cpu
"""`(shape, strides, dtype)`."""
empty_cuda: Callable[..., torch.Tensor] = _guards._empty_strided_cuda
"""`(shape, strides, dtype)`, on the current device."""
reinterpret: Callable[..., torch.Tensor] = _guards._reinterpret_tensor
"""`(tensor, shape, strides, offset)`: a view that autograd does not know of. The offset is added to the tensor's."""
data_ptr: Callable[[torch.Tensor], int] = _C.TensorBase.data_ptr
has_storage: Callable[[torch.Tensor], bool] = _C._has_storage
quick_version_of: Callable[[torch.Tensor], int] = attrgetter("_version")
"""As `version_of`, but it raises RuntimeError for an inference tensor."""
copy_each: Callable[..., Any] = torch._foreach_copy_
untraced: Callable[[Any], Any] = torch._compile._disable_dynamo
"""As `torch.compiler.disable`, but Dynamo is imported only at the first call."""

profiler: Any = torch.autograd.profiler
PROFILING = "profiler._is_profiler_enabled"
"""Source text for whether a profiler is recording."""
profiler_range: Callable[[str], Any] = _C._profiler._RecordFunctionFast

# Builds without CUDA lack these, and never call them.
current_device: Any = getattr(_C, "_cuda_getDevice", None)
current_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)
is_capturing: Any = getattr(_C, "_cuda_isCurrentStreamCapturing", None)

BACKWARD_WAIT = "_engine_run_backward"
"""The function in which a thread waits while autograd's own threads work for it."""


def library_switches() -> tuple[object, ...]:
    """What library calls on a GPU read as they run, and Dynamo does not guard."""
    precisions = _C._get_fp32_precision_getter("cuda", "matmul"), _C._get_fp32_precision_getter("cuda", "conv")
    return precisions, _C._get_cudnn_enabled(), _C._get_cudnn_deterministic()


def is_lazy(tensor: torch.Tensor) -> bool:
    """Whether a flag says that the values are zero, negated or conjugated, whatever the memory holds."""
    return tensor._is_zerotensor() or tensor.is_neg() or tensor.is_conj()


def version_of(tensor: torch.Tensor) -> int:
    """How often the tensor was written. Inference tensors keep no count."""
    return 0 if tensor.is_inference() else tensor._version


def storage_users(storage: torch.UntypedStorage) -> int:
    return _C._storage_Use_Count(storage._cdata)  # type: ignore[no-any-return]


def operator_path(value: object) -> str | None:
    """Where an operator is found under `torch.ops`, or None for any other value."""
    if isinstance(value, torch._ops.HigherOrderOperator):
        return f"torch.ops.{value.namespace}.{value.name()}"
    return f"torch.ops.{value}" if isinstance(value, torch._ops.OpOverload) else None


def without_wrapper(function: Any) -> Any:
    """An ordinary operator's C++ entry, which spares a Python frame."""
    return function._op if type(function) is torch._ops.OpOverload else function


@cache
def parallel_for_address() -> int:
    """`torch_parallel_for` of the stable C interface: torch's own thread pool."""
    folder = Path(torch.__file__).parent / "lib"
    library = next(p for p in folder.glob("*torch_cpu.*") if p.suffix in (".so", ".dylib", ".dll"))
    return ctypes.cast(ctypes.CDLL(str(library)).torch_parallel_for, ctypes.c_void_p).value or 0
