"""Random kernels on random layouts, against the interpreter. `python test_numba_random.py 0 500` runs more."""

import math
import random
import sys

import pytest

from numba_harness import Case
from stridewise_ir import (
    Axis,
    DType,
    Op,
    Reduce,
    Scan,
    Symbol,
    apply,
    index_value,
    larger,
    nonnegative,
    product,
    smaller,
    total,
    where,
    within,
)

SIZES = 1, 2, 3, 5, 8, 9, 17, 32, 33, 64, 70, 131, 300, 1025, 9000


class RandomKernel:
    def __init__(self, seed):
        self.random, self.case = random.Random(seed), Case()
        outer, inner = self.random.choice([0, 1, 1, 2, 2, 3]), self.random.choice([0, 0, 1, 1, 2])
        while math.prod(sizes := self.random.choices(SIZES, k=outer + inner)) > 150_000:
            pass
        self.sizes = {Axis(number, self.extent(size)): size for number, size in enumerate(sizes)}
        self.outer, self.inner = list(self.sizes)[:outer], list(self.sizes)[outer:]

    def chance(self, probability):
        return self.random.random() < probability

    def extent(self, size):
        if self.chance(0.7):
            return size
        hint = self.random.choice([size, size, *SIZES])
        symbol = Symbol(f"s{len(self.case.numbers)}", self.random.choice([0, 1]), None, hint)
        self.case.numbers[symbol] = size
        return symbol

    def layout(self, positions):
        """The size of a dense buffer with these axes in some order, and an address in it."""
        axes = list(positions)
        if self.chance(0.4):
            self.random.shuffle(axes)
        strides = [product(axis.extent for axis in axes[d + 1 :]) for d in range(len(axes))]
        size = math.prod(self.sizes[axis] for axis in axes)
        return size, total(positions[axis] * stride for axis, stride in zip(axes, strides))

    def read(self, axes):
        positions = {axis: axis for axis in axes if self.chance(0.8)}
        mask = None
        for axis in [axis for axis in positions if self.chance(0.25)]:
            n, shift = axis.extent, self.random.choice([1, 2, 20, self.sizes[axis] // 2])
            kind = self.random.choice(["pad", "pad", "window", "roll", "clamp", "flip", "repeat"])
            if kind in ("pad", "window"):
                moved = axis + self.random.choice([shift, -shift])
                positions[axis] = moved if kind == "pad" else 2 * moved - self.random.choice(axes)
                inside = within(positions[axis], 0, n)
                mask = inside if mask is None else mask & inside
            else:
                clamped = smaller(larger(axis - shift, 0), n - 1)
                choices = {"roll": (axis + shift) % n, "clamp": clamped, "flip": n - 1 - axis}
                positions[axis] = choices.get(kind, axis // 2)
        dtype = self.random.choice([DType.FLOAT32] * 4 + [DType.BFLOAT16, DType.INT8, DType.FLOAT64])
        value = self.case.read(*self.layout(positions), dtype, mask).to(DType.FLOAT32)
        return value if mask is None else where(mask, value, 0.25)

    def value(self, axes, earlier):
        value = self.random.choice(earlier) if earlier and self.chance(0.7) else self.read(axes)
        for _ in range(self.random.randint(0, 3)):
            other = self.random.choice(earlier) if earlier and self.chance(0.5) else self.read(axes)
            value = apply(Op.TANH, value) + other if self.chance(0.5) else apply(Op.MAXIMUM, value, other)
        if axes and self.chance(0.15):
            first, second = self.random.choices(axes, k=2)
            value = where(nonnegative(3 * first - 2 * second - 4), value, index_value(first % 3).to(value.dtype))
        return value

    def write(self, axes, value):
        mask = nonnegative(self.random.choice(axes) - 2) if axes and self.chance(0.1) else None
        combine = Op.ADD if self.chance(0.1) else None
        return self.case.write(*self.layout({axis: axis for axis in axes}), value, mask=mask, combine=combine)

    def check(self):
        everything, earlier, stores = self.outer + self.inner, [], []
        for _ in range(self.random.randint(1, 3) * bool(self.inner)):
            body = self.value(everything, earlier)
            fold = Scan if len(self.inner) == 1 and self.chance(0.25) else Reduce
            op = self.random.choice([Op.ADD, Op.MAXIMUM])
            result = apply(Op.TANH, fold(op, tuple(self.inner), abs(body) * 1e-3))
            earlier += [body, result]
            if fold is Reduce and self.chance(0.6):
                stores.append(self.write(self.outer, result))
        while not stores or self.chance(0.4):
            stores.append(self.write(everything, self.value(everything, earlier)))
        self.case.check(self.outer, self.inner, *stores, tolerance=1e-4)


@pytest.mark.parametrize("seed", range(25))
def test_random_kernel(seed):
    RandomKernel(seed).check()


if __name__ == "__main__":
    for number in range(*map(int, sys.argv[1:])):
        print(number, end=" ", flush=True)
        RandomKernel(number).check()
