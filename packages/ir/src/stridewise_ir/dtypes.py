"""The element types that kernels can address."""

from enum import Enum


class DType(Enum):
    """Values are torch's names. 16-bit floats are only loaded, stored, selected and cast."""

    BOOL = "bool"
    INT8 = "int8"
    INT16 = "int16"
    INT32 = "int32"
    INT64 = "int64"
    UINT8 = "uint8"
    UINT32 = "uint32"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"

    __hash__ = object.__hash__  # Enum's own is written in Python, and dtypes are hashed constantly

    def __init__(self, name: str) -> None:
        self.is_float = "float" in name
        self.is_integer = "int" in name
        self.is_signed = name != "bool" and not name.startswith("u")
        self.bits = int(name.lstrip("abfilnotu") or 8)
        self.itemsize = self.bits // 8
        self.is_half = self.is_float and self.bits == 16

    @property
    def computed_as(self) -> "DType":
        return DType.FLOAT32 if self.is_half else self

    @property
    def lowest(self) -> float:
        if self.is_float:
            return float("-inf")
        return -(1 << (self.bits - 1)) if self.is_signed else 0

    @property
    def highest(self) -> float:
        if self.is_float:
            return float("inf")
        return (1 << (self.bits - self.is_signed)) - 1 if self.is_integer else 1

    def __repr__(self) -> str:
        return self.value

    __str__ = __repr__
