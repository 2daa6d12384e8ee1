"""Kernels with an anchor over NumPy arrays. Every size and stride is an argument unless the test fixes it."""

import ctypes
import threading

import numpy as np

from stridewise_ir import (
    Anchor,
    AnchorValue,
    Axis,
    Blocked,
    Contraction,
    DType,
    Fault,
    Kernel,
    Matmul,
    Pointer,
    Store,
    Tile,
    axes_for,
    load,
    positions,
    total,
)

DTYPES = {"float32": DType.FLOAT32, "float16": DType.FLOAT16, "uint16": DType.BFLOAT16, "int64": DType.INT64}
_Task = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)


@ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)
def _parallel_for(begin, end, grain, task, data):
    threads = [threading.Thread(target=_Task(task), args=(n, n + 1, data)) for n in range(begin, end)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def blank(*shape):
    return np.full(shape, np.nan, np.float32)


def reference(left, right):
    return left.astype(np.float64) @ right


def assert_close(actual, expected, tolerance=3e-6):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max(initial=1))


def context(threads):
    return ctypes.cast(_parallel_for, ctypes.c_void_p).value, threads


def strides(array):
    return tuple(stride // array.itemsize for stride in array.strides)


def tile(number, array, shape=None, panel=0):
    shape = shape or array.shape
    return Tile(Pointer(number, DTYPES[array.dtype.name]), shape, strides(array)[: len(shape)], panel)


def address(array, axes):
    return total(i * stride for i, stride in zip(positions(axes), strides(array)))


def contraction(tiles, axes):
    """The matmul of two tiles, at a batch, a row and a column."""
    depth = Axis(3, tiles[0].shape[2])
    batch, row, column, k = positions((*axes, depth))

    def element(tile, at):
        if tile.block:
            return load(tile.pointer, [Blocked((0, 2, 1), 2, tile.block).address(tile.shape, at)])
        return load(tile.pointer, [total(i * stride for i, stride in zip(at, tile.strides))])

    return Contraction(
        (depth,), element(tiles[0], (batch, row, k)), element(tiles[1], (batch, k, column)), DType.FLOAT32
    )


def kernel_of(form, tiles, out, epilogue=lambda value, axes: value, extra=()):
    """Its pointers are those of the tiles, `extra`, and then the result."""
    axes = axes_for(out.shape)
    pointers = [*(t.pointer for t in tiles), *extra]
    target = Pointer(len(pointers), DTYPES[out.dtype.name])
    value = contraction(tiles, axes) if form == Matmul() else AnchorValue(axes, DType.FLOAT32)
    store = Store(target, (address(out, axes),), epilogue(value, axes).to(target.dtype))
    if form == Matmul():
        return Kernel(axes, value.over, (store,), (*pointers, target))
    return Kernel(axes, (), (store,), (*pointers, target), head=Anchor(form, tuple(tiles)))


def run(target, kernel, *arrays, numbers=(), threads=1):
    launcher = target.load(target.compile([kernel])[0])
    faults = launcher(context(threads), *(array.ctypes.data for array in arrays), *numbers)
    assert not faults & Fault.MEMORY
    return faults


def laid_out(array, order):
    """The same values, with the dimensions in memory from outermost to innermost as in `order`."""
    return np.ascontiguousarray(array.transpose(order)).transpose(np.argsort(order))


def in_panels(matrices, panel):
    batches, depth, columns = matrices.shape
    padded = np.pad(matrices, [(0, 0), (0, 0), (0, -columns % panel)])
    return np.ascontiguousarray(padded.reshape(batches, depth, -1, panel).swapaxes(1, 2))
