"""Runs a kernel through the Triton target and through the IR's interpreter, between guard bytes."""

import ctypes
from contextlib import ExitStack

import numpy as np
import pytest

from stridewise_codegen_triton import TritonTarget, driver
from stridewise_ir import DType, InterpreterTarget, Kernel, Load, Pointer, Store, load, roots_of, verify, walk
from stridewise_ir.ops import convert, storage_type

GUARD = 64
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def read(number, address, dtype=DType.FLOAT32, mask=None):
    return load(Pointer(number, dtype), [address], mask)


def write(number, address, value, **settings):
    return Store(Pointer(number, value.dtype), (address,), value, **settings)


def kernel_of(outer, inner, stores, numbers=(), inputs=(), **settings):
    used = {node.source for node in walk(roots_of(stores)) if isinstance(node, Load)} | {s.target for s in stores}
    pointers = tuple(sorted(used | {x.source for x in inputs}, key=lambda pointer: pointer.number))
    kernel = Kernel(tuple(outer), tuple(inner), tuple(stores), pointers, tuple(numbers), **settings)
    verify(kernel)
    return kernel


def noise(count, dtype=DType.FLOAT32, seed=0):
    values = np.random.default_rng([seed, count]).standard_normal(count)
    if dtype.is_float:
        return convert(values, DType.FLOAT64, dtype)
    return values > 0 if dtype is DType.BOOL else (values * 20).astype(np.int64).astype(storage_type(dtype))


def _placed(array, offset):
    """A block aligned to 64 bytes that holds `array` between guards, `offset` elements off that alignment."""
    start = GUARD + offset * array.itemsize
    raw = np.full(start + array.nbytes + 2 * GUARD, 0xA5, np.uint8)
    block = raw[-raw.ctypes.data % GUARD :][: start + array.nbytes + GUARD]
    block[start : start + array.nbytes] = array.view(np.uint8)
    return block, start


def run(launch, device, arguments, offset=0):
    """The arrays among `arguments` afterwards, and the faults."""
    placed = {n: _placed(x, offset) for n, x in enumerate(arguments) if isinstance(x, np.ndarray)}
    addresses = {n: block.ctypes.data for n, (block, _) in placed.items()}
    with ExitStack() as stack:
        if device == "cuda":
            stack.enter_context(driver.current(0))
            for n, (block, _) in placed.items():
                host, size = ctypes.c_void_p(block.ctypes.data), ctypes.c_size_t(block.nbytes)
                memory = driver.ask(ctypes.c_uint64, "cuMemAlloc_v2", size)
                driver.call("cuMemcpyHtoD_v2", memory, host, size)
                stack.callback(driver.call, "cuMemFree_v2", memory)
                stack.callback(driver.call, "cuMemcpyDtoH_v2", host, memory, size)
                addresses[n] = memory.value
        values = [addresses[n] + placed[n][1] if n in placed else x for n, x in enumerate(arguments)]
        faults = launch((0,) if device == "cuda" else (0, 1), *values)
    for block, start in placed.values():
        assert (block[:start] == 0xA5).all() and (block[-GUARD:] == 0xA5).all(), "a write outside a buffer"
    return [block[start:-GUARD].view(arguments[n].dtype) for n, (block, start) in placed.items()], faults


def launcher_for(kernel, target):
    return target.load(target.compile([kernel])[0])


def check(kernel, device, *calls, offsets=(0,), tolerance=2e-5, floor=None, options=None):
    """Each call is a list of arguments. With a tolerance of 0, the signs of zeros must agree too."""
    launch, reference = launcher_for(kernel, TritonTarget(device, options)), launcher_for(kernel, InterpreterTarget())
    for arguments in calls:
        expected, expected_faults = run(reference, "cpu", arguments)
        for offset in offsets:
            results, faults = run(launch, device, arguments, offset)
            assert faults == expected_faults
            for n, (result, wanted) in enumerate(zip(results, expected)):
                dtype = kernel.pointers[n % len(kernel.pointers)].dtype
                if not dtype.is_float:
                    np.testing.assert_array_equal(result, wanted, str(kernel))
                    continue
                result, wanted = (convert(x, dtype, DType.FLOAT64) for x in (result, wanted))
                rtol = max(tolerance, 2**-7) if dtype.is_half and tolerance else tolerance
                atol = 4 * rtol if floor is None else floor
                np.testing.assert_allclose(result, wanted, rtol, atol, err_msg=f"pointer {n} of {kernel}")
                if not tolerance:
                    assert (np.signbit(result) == np.signbit(wanted))[wanted == 0].all(), f"pointer {n} of {kernel}"
