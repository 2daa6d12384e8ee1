"""Which products are generated, which are left to the library, and which way round a matmul runs."""

from __future__ import annotations

import math
from dataclasses import dataclass

from stridewise_codegen_numba import tuning
from stridewise_codegen_numba.machine import Machine
from stridewise_codegen_numba.products.algorithms import place_convolution
from stridewise_codegen_numba.products.cells import BYTES
from stridewise_codegen_numba.products.geometry import FEW_QUERIES, LARGEST_HEAD, Geometry
from stridewise_codegen_numba.products.operands import panels
from stridewise_ir import (
    Attend,
    Attention,
    Convolution,
    DType,
    Expr,
    Placement,
    Product,
    block_lists,
    hint,
    stride_order,
)

_LIBRARY = Placement()
_NATIVE_FEATURES = {DType.BFLOAT16: ("avx512bf16", "amx-bf16"), DType.FLOAT16: ("avx512fp16", "amx-fp16")}


def place(product: Product, frozen: bool, machine: Machine) -> Placement:
    """`frozen` says that the second operand is the same on every call."""
    dtype = product.operands[0].dtype
    is_bytes = product.accumulator is DType.INT32 and all(x.dtype in BYTES for x in product.operands)
    is_floats = _is_multiplied_well(dtype, machine) and all(x.dtype is dtype for x in product.operands)
    if not (is_floats or is_bytes):
        return _LIBRARY
    geometry = Geometry.of(machine)
    packs = frozen and dtype is DType.FLOAT32
    if isinstance(product.form, Convolution):
        return place_convolution(product, product.form, packs, geometry, machine.standalone)
    (batches, m, depth), n = map(hint, product.operands[0].shape), hint(product.result.shape[2])
    is_tiny = batches >= tuning.FEWEST_SUMMED_BATCHES and m * n * depth <= tuning.LARGEST_SUMMED
    if isinstance(product.operands[0].shape[2], int) and (depth <= tuning.LONGEST_SUMMED_DEPTH or is_tiny):
        return Placement(as_sum=True)
    if not machine.standalone and _library_wins(product, machine):
        return _LIBRARY
    # A few rows use each weight so briefly that its layout makes no difference.
    streams = m <= geometry.few and stride_order(product.operands[1].strides[1:]) == [1, 0]
    layout = panels(geometry) if packs and not streams and n > geometry.few else None
    # The panels are packed once for many rows, and so is the left operand if it is the one that streams.
    return Placement(generated=True, layout=layout, evaluations=(int(m > n and not layout), 1))


def fuses_scores(dtype: DType, count: int, machine: Machine) -> bool:
    return _is_multiplied_well(dtype, machine, count >= tuning.SCORES_BEYOND_CACHES)


def attends(step: Attend, machine: Machine) -> bool:
    attention = step.attention
    at_query = [*(dot.left for dot in attention.dots), *(mix.right for mix in attention.mixes if len(mix.over) > 1)]
    if step.library_fuses and max(map(hint, attention.widths)) > LARGEST_HEAD:
        return False
    if not attention.is_forward and (block_lists(attention.nodes) or any(store.scatters for store in attention.stores)):
        return False  # torch has no gradient of `flex_attention` on a CPU
    is_alone = not step.library_fuses or hint(attention.query.extent) <= FEW_QUERIES
    operands = [*at_query, *(node.right for node in attention.dots + attention.mixes)]
    return all(_is_multiplied_well(x.dtype, machine, is_alone) for x in operands) and all(
        has_even_heads(attention, x) for x in at_query
    )


def has_even_heads(attention: Attention, access: Expr) -> bool:
    """Whether one stride leads from each head to the next."""
    _, group, member, *_ = attention.axes
    strides = attention.strides(access, *access.axes - set(attention.axes))
    return strides is not None and (1 in (group.extent, member.extent) or strides[1] == strides[2] * member.extent)


def _library_wins(matmul: Product, machine: Machine) -> bool:
    left, right = matmul.operands
    is_large = min(map(hint, (*left.shape[1:], right.shape[2]))) >= tuning.LIBRARY_AT_PEAK
    if left.dtype in BYTES:  # only the library reaches AMX
        return machine.has("amx-int8") and left.dtype is DType.INT8 and is_large
    if machine.cpu.startswith(("apple", "znver")):
        return machine.cpu.startswith("apple")
    return is_large and (machine.is_arm or left.strides[2] != 1)


def _is_multiplied_well(dtype: DType, machine: Machine, is_bound_by_memory: bool = False) -> bool:
    """16-bit floats are widened here, which loses to instructions that multiply them as they are."""
    if not (machine.is_arm or machine.has("fma")):
        return False
    if dtype.is_half:
        has_instructions = machine.is_arm or any(map(machine.has, _NATIVE_FEATURES[dtype]))
        return is_bound_by_memory or machine.standalone or not has_instructions
    return dtype is DType.FLOAT32


@dataclass(frozen=True)
class Reading:
    """What it takes to get at an operand."""

    along_depth: bool
    cycles: float = 0
    """To compute an element, if a packer does."""
    left_in_place: bool = False
    """It needs that packer only as the right operand."""


def swapping_pays(geometry: Geometry, m: int, n: int, depth: int, a: Reading, b: Reading, result_along_m: bool) -> bool:
    """Whether `(b.T @ a.T).T` is faster than `a @ b`."""

    def cycles(rows: int, columns: int, left: Reading, right: Reading, transposed: bool) -> float:
        lanes = geometry.lanes
        if left.along_depth and columns <= geometry.few and not (left.cycles or right.cycles):
            multiplying = rows * columns * (depth / lanes / 2 + 4)
        else:
            multiplying = max(rows, 4) * max(math.ceil(columns / lanes), 1.3) * depth / 2
        # Blocks are some 128 columns wide, and each copies the left operand again if it must.
        copy, transpose = tuning.COPY_CYCLES, tuning.TRANSPOSE_CYCLES
        each = 0 if left.left_in_place else left.cycles if left.along_depth else transpose + 4 * left.cycles
        copying = each * rows * depth * math.ceil(columns / 128)
        copying += (right.cycles + transpose if right.along_depth else max(right.cycles, copy)) * columns * depth
        return multiplying + copying + transpose * rows * columns * transposed

    return cycles(n, m, b, a, not result_along_m) < cycles(m, n, a, b, result_along_m)
