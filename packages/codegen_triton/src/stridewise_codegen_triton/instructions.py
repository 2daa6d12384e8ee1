"""What the PTX instructions in `language.py` do, in NumPy. An array has an element for each thread."""

import ctypes
import re
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from stridewise_ir import DType, convert

_SMALLEST_NORMAL = np.finfo(np.float32).tiny
_program = threading.local()


def execute(assembly: str, operands: Sequence[Any]) -> Sequence[Any] | None:
    """The results, or None for an instruction that has none."""
    name = assembly.split()[0]
    kind, *modifiers = name.split(".")
    half = DType.BFLOAT16 if "bf16" in name else DType.FLOAT16
    match kind:
        case "" if "shared" in modifiers:
            _program.shared = np.full(int(re.findall(r"\[(\d+)]", assembly)[0]) // 4, np.nan, np.float32)
            return [np.zeros(1, np.int32)]
        case "griddepcontrol" | "bar" | "":
            return None
        case "st":
            _program.shared[operands[0] // 4] = operands[1]
            return None
        case "ld" if "shared" in modifiers:
            return [_program.shared[operands[0] // 4]]
        case "ex2" | "rcp":
            return [_flushed((np.exp2 if kind == "ex2" else np.reciprocal)(_flushed(operands[0])))]
        case "cvt" if "satfinite" in modifiers:
            narrow, largest = (DType.FLOAT8_E4M3FN, 448) if "e4m3x2" in modifiers else (DType.FLOAT8_E5M2, 57344)
            return [convert(operands[0].clip(-largest, largest), DType.FLOAT32, narrow).astype(np.uint16) * 0x101]
        case "cvt" if len(operands) == 1:
            return [_packed(np.zeros_like(operands[0]), operands[0], half).view(np.float32)]
        case "cvt":
            return [_packed(operands[0], operands[1], half)]
        case "fma":
            a, b, c = (_unpacked(x, half).astype(np.float64) for x in operands)
            sums = (a * b + c).astype(np.float32)
            return [_packed(sums[..., 0], sums[..., 1], half)]
        case "lop3":
            return [operands[0] & operands[1] ^ operands[2]]
        case "prmt":
            both = operands[0].astype(np.uint64) | operands[1].astype(np.uint64) << np.uint64(32)
            picked = ((both >> 8 * (operands[2] >> 4 * n & 7) & 0xFF) << 8 * n for n in range(4))
            return [np.asarray(sum(picked), np.uint32)]
        case "ld":
            return _load(operands[0], next((int(x[1:]) for x in modifiers if x in ("v2", "v4")), 1))
        case "mma":
            return _multiply_tiles(operands, half)
    raise NotImplementedError(f"{name} is not emulated")


def _flushed(x: Any) -> Any:
    return np.where(abs(x) < _SMALLEST_NORMAL, np.copysign(0, x), x).astype(np.float32)


def _packed(low: Any, high: Any, half: DType) -> Any:
    first, second = (convert(x, DType.FLOAT32, half).view(np.uint16).astype(np.uint32) for x in (low, high))
    return first | second << np.uint32(16)


def _unpacked(words: Any, half: DType) -> Any:
    """With the two halves along a further dimension."""
    bits = np.stack([words & 0xFFFF, words >> 16], -1).astype(np.uint16)
    return convert(bits if half is DType.BFLOAT16 else bits.view(np.float16), half, DType.FLOAT32)


def _load(addresses: Any, count: int) -> list[Any]:
    if (addresses % (4 * count)).any():
        raise RuntimeError("misaligned address")
    data = b"".join(ctypes.string_at(int(address), 4 * count) for address in addresses)
    return list(np.frombuffer(data, np.uint32).reshape(-1, count).T.copy())


def _multiply_tiles(operands: Sequence[Any], half: DType) -> list[Any]:
    a0, a1, a2, a3, b0, b1 = (_unpacked(x, half).reshape(-1, 8, 8) for x in operands[:6])  # by warp, group and depth
    halves = [left @ b0.swapaxes(1, 2) + right @ b1.swapaxes(1, 2) for left, right in ((a0, a2), (a1, a3))]
    products = (x[..., row::2].reshape(-1) for x in halves for row in (0, 1))
    return [before + product for before, product in zip(operands[6:], products)]
