"""Every private name of torch that the runtime uses."""

import ctypes
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from operator import attrgetter, call
from pathlib import Path
from types import FrameType
from typing import Any, TypeAlias

import torch
import torch.autograd.profiler
from torch.nn.attention import current_flash_attention_impl

_C: Any = torch._C
_guards = _C._dynamo.guards

empty_cpu: Callable[..., torch.Tensor] = _guards._empty_strided_cpu
"""`(shape, strides, dtype)`."""
empty_cuda: Callable[..., torch.Tensor] = _guards._empty_strided_cuda
"""`(shape, strides, dtype)`, on the current device."""
reinterpret: Callable[..., torch.Tensor] = _guards._reinterpret_tensor
"""`(tensor, shape, strides, offset)`: a view that autograd does not know of. The offset is added to the tensor's."""
data_ptr: Callable[[torch.Tensor], int] = _C.TensorBase.data_ptr
_const_data_ptr = getattr(_C.TensorBase, "const_data_ptr", None)
has_storage: Callable[[torch.Tensor], bool] = _C._has_storage
is_marked: Callable[[torch.Tensor], bool] = _C._is_cow_tensor
"""Whether its storage is copy-on-write. `data_ptr` and every write end that."""
quick_version_of: Callable[[torch.Tensor], int] = attrgetter("_version")
"""As `version_of`, but it raises RuntimeError for an inference tensor."""
copy_each: Callable[..., Any] = torch._foreach_copy_

profiler: Any = torch.autograd.profiler
PROFILING = "profiler._is_profiler_enabled"
"""Source text for whether a profiler is recording."""
profiler_range: Callable[[str], Any] = _C._profiler._RecordFunctionFast

# Builds without CUDA lack these, and never call them.
current_device: Any = getattr(_C, "_cuda_getDevice", None)
current_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)
is_capturing: Any = getattr(_C, "_cuda_isCurrentStreamCapturing", None)

_SWITCH_NAMES = (
    *(f"_get_cublas_allow_{kind}_reduced_precision_reduction" for kind in ("fp16", "bf16")),
    *("_get_cublas_allow_fp16_accumulation", "_get_blas_preferred_backend", "_get_sm_carveout_experimental"),
    *(f"_get_cudnn_{name}" for name in ("enabled", "benchmark", "deterministic", "depthwise_kernel")),
    *(f"_get_deterministic_{name}" for name in ("algorithms", "algorithms_warn_only", "fill_uninitialized_memory")),
    "_cuda_get_cudnn_benchmark_limit",
)
"""Those of `sdpa_kernel` are not among them: they chose an operator during tracing, and it reads none."""
_SWITCHES = [getattr(_C, name) for name in _SWITCH_NAMES if hasattr(_C, name)]
_DEVICE_WAITS = "_cuda_synchronize", "_cuda_emptyCache", "_accelerator_synchronizeDevice", "_accelerator_emptyCache"
_OMP_PAUSE_SOFT = 1

PoolId: TypeAlias = tuple[int, int]


def library_switches() -> tuple[object, ...]:
    """What library calls on a GPU read as they run. Dynamo guards few of them, and none for a backward pass."""
    precisions = _C._get_fp32_precision_getter("cuda", "matmul"), _C._get_fp32_precision_getter("cuda", "conv")
    return precisions, current_flash_attention_impl(), *map(call, _SWITCHES)


@contextmanager
def wrapping_device_waits(wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Stand in for the functions through which torch's Python waits for a whole device."""
    originals = {name: getattr(_C, name) for name in _DEVICE_WAITS if hasattr(_C, name)}
    vars(_C).update({name: wrap(function) for name, function in originals.items()})
    try:
        yield
    finally:
        vars(_C).update(originals)


def may_be_in_device_wait(frame: FrameType) -> bool:
    """Whether a thread's innermost frame is one that calls those functions."""
    return any(name in frame.f_code.co_names for name in _DEVICE_WAITS)


def new_memory_pool(device: int) -> PoolId:
    """A private pool of the caching allocator. A `MemPool` would abort the process if it died during a capture."""
    pool: PoolId = torch.cuda.graph_pool_handle()
    _C._cuda_beginAllocateCurrentThreadToPool(device, pool)  # this takes a reference
    _C._cuda_endAllocateToPool(device, pool)
    return pool


def release_memory_pool(device: int, pool: PoolId) -> None:
    _C._cuda_releasePool(device, pool)


@contextmanager
def allocating_in(device: int, pool: PoolId) -> Iterator[None]:
    """Ask that what is allocated on the current stream come from `pool`."""
    _C._cuda_beginAllocateCurrentStreamToPool(device, pool)
    try:
        yield
    finally:
        _C._cuda_endAllocateToPool(device, pool)
        _C._cuda_releasePool(device, pool)


def segments(pool: PoolId = (0, 0)) -> list[dict[str, Any]]:
    """What the caching allocator has taken from CUDA for one pool, or by default for all."""
    return _C._cuda_memorySnapshot((*pool, False))["segments"]  # type: ignore[no-any-return]


def borrowed(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor at the same address, which does not keep the memory allocated."""
    owner = tensor.untyped_storage()
    storage = _C._construct_storage_from_data_pointer(owner.data_ptr(), tensor.device, owner.nbytes())
    with torch.inference_mode(False):
        view = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def is_lazy(tensor: torch.Tensor) -> bool:
    """Whether a flag says that the values are zero, negated or conjugated, whatever the memory holds."""
    return tensor._is_zerotensor() or tensor.is_neg() or tensor.is_conj()


def version_of(tensor: torch.Tensor) -> int:
    """How often the tensor was written. Inference tensors keep no count."""
    return 0 if tensor.is_inference() else tensor._version


def mark(tensor: torch.Tensor) -> bool:
    """Make a storage copy-on-write. Torch refuses if the memory is not its allocator's: mapped, shared or borrowed."""
    alias = tensor.detach()
    try:
        clone = torch._lazy_clone(alias)
    except RuntimeError:
        return False
    if _C._data_address(clone) != _C._data_address(tensor):
        # Another thread asked for the address just then, and got a copy. A third may still be reading the original.
        vars(tensor.untyped_storage())["former_memory"] = clone
    return True


def locations(tensors: Sequence[torch.Tensor]) -> Iterable[int]:
    """Numbers that say where the tensors start. Asking leaves their marks on."""
    if _const_data_ptr:
        return map(_const_data_ptr, tensors)
    return *map(_C._data_address, tensors), *map(_C.TensorBase.storage_offset, tensors)


def alias_in_new_storage(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, which it keeps alive."""
    owner = tensor.untyped_storage()
    storage = _C._construct_storage_from_data_pointer(_C._data_address(tensor), tensor.device, owner.nbytes())
    storage.owner = owner
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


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
def _cpu_library() -> ctypes.CDLL:
    folder = Path(torch.__file__).parent / "lib"
    return ctypes.CDLL(str(next(p for p in folder.glob("*torch_cpu.*") if p.suffix in (".so", ".dylib", ".dll"))))


@cache
def parallel_for_address() -> int:
    """`torch_parallel_for` of the stable C interface: torch's own thread pool."""
    return ctypes.cast(_cpu_library().torch_parallel_for, ctypes.c_void_p).value or 0


def end_idle_threads() -> bool:
    """Ask torch's OpenMP library to let go of the calling thread's helpers until they are needed. True if it did."""
    pause = getattr(_cpu_library(), "omp_pause_resource_all", None)
    return pause is not None and torch.backends.openmp.is_available() and pause(_OMP_PAUSE_SOFT) == 0
