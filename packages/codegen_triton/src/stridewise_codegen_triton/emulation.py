"""Runs generated Triton on CPU memory, in Triton's interpreter.

That interpreter has no libdevice, assembly or assertions, rounds to bfloat16 wrongly, broadcasts a comparison of
floats as floats, and folds with a custom function one element at a time. NumPy stands in for those while a kernel runs.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.extra.cuda import libdevice

from stridewise_ir import DType, Op, convert

from ._triton import LANGUAGE_LOCK, function_of, interpreter, patch_language
from .instructions import execute
from .source import Source
from .values import MESSAGES

_REFERENCES: dict[str, Any] = {op.label: op.reference for op in Op} | {"rint": np.rint, "atan": np.arctan}


def emulated(source: Source) -> Callable[..., int]:
    """`run(context, programs, *arguments)`, which returns the faults."""
    function = function_of(source)

    def run(context: object, programs: int, *arguments: Any) -> int:
        values = list(map(_argument, source.types * max(source.runs, 1), arguments))
        if source.runs:
            width = len(source.types)
            values = [[values[start : start + width] for start in range(0, len(values), width)]]
        failed: set[str] = set()
        builder = interpreter().interpreter_builder
        with LANGUAGE_LOCK, np.errstate(all="ignore"):
            patches = patch_language(function)
            try:
                _fill_gaps(patches, builder, failed)
                builder.set_grid_dim(programs, 1, 1)
                for program in range(programs):
                    builder.set_grid_idx(program, 0, 0)
                    function.fn(*values)
            finally:
                patches.restore()
        return sum(fault for fault, message in MESSAGES.items() if message in failed)

    return run


def _argument(kind: str, value: float) -> Any:
    dtype = tl.str_to_ty(kind, None)
    storage = np.uint64 if dtype.is_ptr() else np.float64 if dtype.is_floating() else np.int64
    return tl.tensor(interpreter().TensorHandle(np.array([value], storage), dtype), dtype)


def _like(x: Any, data: Any, shape: Any = None) -> Any:
    """A Triton value with the element type of `x`."""
    shape = list(x.shape if shape is None else shape)
    data = np.atleast_1d(np.asarray(data).astype(x.handle.data.dtype))
    return tl.tensor(interpreter().TensorHandle(data, x.dtype), tl.block_type(x.dtype, shape) if shape else x.dtype)


def _fill_gaps(patches: Any, builder: Any, failed: set[str]) -> None:
    def check(condition: Any, message: str) -> None:
        if not condition.handle.data.all():
            failed.add(message)

    patches.set_attr(tl, "device_assert", check)
    patches.set_attr(tl, "inline_asm_elementwise", _instruction)
    patches.set_attr(tl, "dot", _dot)
    patches.set_attr(tl, "reduce", _reduce)
    patches.set_attr(tl, "associative_scan", _scan)
    patches.set_attr(tl.tensor, "__index__", lambda x: x.handle.data.item())
    patches.set_attr(builder, "create_fp_ext", partial(_convert, builder.create_fp_ext))
    patches.set_attr(builder, "create_fp_trunc", partial(_convert, builder.create_fp_trunc))
    patches.set_attr(builder, "create_fma", _fma)
    patches.set_attr(builder, "create_splat", _splat)
    for name, reference in _REFERENCES.items():
        if hasattr(libdevice, name):
            patches.set_attr(libdevice, name, partial(_elementwise, reference))


def _elementwise(reference: Callable[..., Any], *operands: Any) -> Any:
    result = reference(*(x.handle.data for x in operands))
    return _like(operands[0], result, result.shape if any(x.shape for x in operands) else ())


def _instruction(assembly: Any, constraints: str, operands: list[Any], dtype: Any, *_: Any) -> Any:
    arrays = np.broadcast_arrays(*(x.handle.data for x in operands)) if operands else []
    results = execute(getattr(assembly, "value", assembly), arrays)
    if results is None:
        return None
    shape = list(arrays[0].shape) if any(x.shape for x in operands) else []

    def tensor(data: Any, kind: Any) -> Any:
        return tl.tensor(interpreter().TensorHandle(data, kind), tl.block_type(kind, shape) if shape else kind)

    return tuple(map(tensor, results, dtype)) if isinstance(dtype, tuple) else tensor(results[0], dtype)


def _dot(a: Any, b: Any, sums: Any = None, **_: Any) -> Any:
    wide = [x.to(tl.float32) for x in (a, b)]
    result = wide[0].handle.data @ wide[1].handle.data + (0 if sums is None else sums.handle.data)
    return _like(wide[0], result, result.shape)


def _fma(a: Any, b: Any, c: Any) -> Any:
    exact = a.data.astype(np.longdouble) * b.data + c.data
    return interpreter().TensorHandle(exact.astype(c.data.dtype), c.dtype.scalar)


def _splat(kind: Any, x: Any) -> Any:
    return interpreter().TensorHandle(np.full(kind.shape, x.data.flat[0], x.data.dtype), x.dtype.scalar)


def _convert(otherwise: Callable[..., Any], x: Any, kind: Any) -> Any:
    if tl.bfloat16 not in (x.dtype.scalar, kind.scalar):
        return otherwise(x, kind)
    pair = (DType.FLOAT32, DType.BFLOAT16) if kind.scalar == tl.bfloat16 else (DType.BFLOAT16, DType.FLOAT32)
    return interpreter().TensorHandle(convert(x.data, *pair), kind.scalar)


def _reduce(x: Any, axis: int, combine: Any, keep_dims: bool = False) -> Any:
    result = _REFERENCES[combine.__name__].reduce(x.handle.data, axis, keepdims=keep_dims)
    return _like(x, result, result.shape)


def _scan(x: Any, axis: int, combine: Any) -> Any:
    function = np.logaddexp if combine.__name__ == "logaddexp" else _REFERENCES[combine.__name__]
    # A GPU scans as a tree. One element after another, the rounding error would grow with the length.
    data, step = x.handle.data.swapaxes(0, axis).copy(), 1
    while step < len(data):
        data[step:] = function(data[:-step], data[step:])
        step *= 2
    return _like(x, data.swapaxes(0, axis))
