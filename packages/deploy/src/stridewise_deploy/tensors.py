"""Strided memory, and its way from and to NumPy."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, Any]

_ALIGNMENT = 64
_NOT_IN_NUMPY = {"bfloat16": 2, "float8_e4m3fn": 1, "float8_e5m2": 1}
_DLPACK_TYPES = {(4, 16): "bfloat16", (10, 8): "float8_e4m3fn", (12, 8): "float8_e5m2"}
_DLPACK_CPU = 1


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if name not in _NOT_IN_NUMPY:
        return np.dtype(name)
    import ml_dtypes

    kind: type = getattr(ml_dtypes, name)
    return np.dtype(kind)


@functools.cache
def dtype_name(dtype: np.dtype[Any]) -> str:
    """Torch's name for it, unless its bytes are in another order."""
    return dtype.name if dtype.isnative else str(dtype)


@functools.cache
def itemsize(dtype: str) -> int:
    return _NOT_IN_NUMPY.get(dtype) or np.dtype(dtype).itemsize


class Tensor(NamedTuple):
    """Strides count elements. `owner` keeps the memory alive."""

    owner: Any
    address: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def empty(dtype: str, shape: tuple[int, ...], strides: tuple[int, ...]) -> "Tensor":
        memory = np.empty(span(shape, strides) * itemsize(dtype) + _ALIGNMENT, np.uint8)
        address = address_of(memory)
        return Tensor(memory, address + -address % _ALIGNMENT, dtype, shape, strides)

    def array(self) -> Array:
        """The same memory."""
        return np.asarray(_Exposed(self)).view(numpy_dtype(self.dtype))

    def copy(self, strides: tuple[int, ...]) -> "Tensor":
        made = Tensor.empty(self.dtype, self.shape, strides)
        np.copyto(np.asarray(_Exposed(made)), np.asarray(_Exposed(self)))
        return made


class _Exposed:
    """NumPy keeps this as the base of an array of the tensor's bits."""

    def __init__(self, tensor: Tensor) -> None:
        self.owner, size = tensor.owner, itemsize(tensor.dtype)
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.address, False),
            "typestr": f"<u{size}",
            "shape": tensor.shape,
            "strides": tuple([stride * size for stride in tensor.strides]),
        }


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie from the first to the last, gaps included."""
    return 0 if 0 in shape else 1 + sum([(n - 1) * stride for n, stride in zip(shape, strides)])


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """`order` lists the dimensions from the largest stride to the smallest."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim] = step
        step *= shape[dim] or 1
    return tuple(strides)


def address_of(array: Array) -> int:
    return array.__array_interface__["data"][0]  # type: ignore[no-any-return]


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_open_capsule = ctypes.PYFUNCTYPE(ctypes.POINTER(_DLTensor), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def from_dlpack(value: Any) -> Array:
    """As NumPy's, which lacks the narrow floats and, before 2.1, makes every array read-only."""
    if hasattr(value, "is_neg") and value.is_neg():  # torch would hand over its memory, which has the other sign
        raise BufferError("it is negated lazily. Pass its `resolve_neg()`")
    capsule = value.__dlpack__()
    described = _open_capsule(capsule, b"dltensor").contents
    if described.device[0] != _DLPACK_CPU:
        raise BufferError("it is not in the CPU's memory")
    dtype = _DLPACK_TYPES.get((described.code, described.bits)) or np.from_dlpack(value).dtype.name
    if described.bits > 64:
        return np.from_dlpack(value)
    shape = tuple(described.shape[: described.ndim])
    strides = tuple(described.strides[: len(shape)]) if described.strides else dense_strides(shape, range(len(shape)))
    if 0 in shape:
        return np.empty(shape, numpy_dtype(dtype))
    return Tensor(capsule, described.data + described.byte_offset, dtype, shape, strides).array()
