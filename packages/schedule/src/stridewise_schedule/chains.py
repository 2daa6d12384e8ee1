"""Follows a matmul's result through pointwise work, to the products and reductions that consume it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from stridewise_ir import (
    Axis,
    Buffer,
    Compute,
    Index,
    Load,
    Matmul,
    Op,
    Product,
    Step,
    View,
    hint,
    is_dense,
    product,
    stride_along,
    substitute,
    volume,
)

from .nests import buffer_of
from .usage import Usage

Frame = dict[Axis, Index]
"""The axes of a step, in terms of those of a score."""


class Mismatch(Exception):
    """A chain is not attention, along the axes that were tried."""


def is_matmul(step: Step) -> bool:
    return isinstance(step, Product) and isinstance(step.form, Matmul) and step.accumulator.is_float


def loads_of(step: Compute, buffer: Buffer) -> list[Load]:
    return [node for node in step.nodes if isinstance(node, Load) and buffer_of(node) is buffer]


@dataclass
class Chain:
    """`links` are the pointwise steps on the way from a matmul to its `products`, in order."""

    first: Product
    links: list[Compute] = field(default_factory=list)
    products: list[Product] = field(default_factory=list)

    @property
    def buffers(self) -> list[Buffer]:
        return [self.first.result.buffer, *(step.buffer for step in self.links)]

    @staticmethod
    def after(first: Product, usage: Usage) -> Chain | None:
        """None unless an exponential lies on the way."""
        elements = product(first.result.shape)
        reached: dict[Step, None] = {}
        pending = [first.result.buffer]
        while pending:
            for step in usage.readers[pending.pop()]:
                if step not in reached and (is_matmul(step) or is_pointwise(step, elements, usage)):
                    reached[step] = None
                    pending += [step.buffer] if isinstance(step, Compute) else []
        chain = Chain(first)
        needed: set[Buffer] = set()
        for step in sorted(reached, key=usage.position.__getitem__, reverse=True):
            if isinstance(step, Product):
                chain.products.insert(0, step)
                needed.update(view.buffer for view in step.operands)
            elif isinstance(step, Compute) and step.buffer in needed:
                chain.links.insert(0, step)
                needed.update(x for x in step.uses if isinstance(x, Buffer))
        has_exponential = any(getattr(node, "op", None) is Op.EXP for step in chain.links for node in step.nodes)
        return chain if has_exponential else None


def is_pointwise(step: Step, elements: Index, usage: Usage) -> bool:
    if not isinstance(step, Compute) or step.inner:
        return False
    return volume(step.axes) == elements and usage.definition(step.buffer) is step


def frame_of(step: Compute, elements: Mapping[Buffer, Load]) -> Frame | None:
    """Where the step reads one of these elements, if it visits all of that buffer once."""
    for access in step.nodes:
        if not isinstance(access, Load) or (buffer := buffer_of(access)) not in elements:
            continue
        axes = [axis for axis in step.axes + step.inner if axis in access.axes]
        strides = [stride for axis in axes if (stride := stride_along(access.address, axis)) is not None]
        shape = tuple(axis.extent for axis in axes)
        if len(strides) < len(axes) or substitute(access.address, dict.fromkeys(axes, 0)) != 0:
            continue
        if product(shape) == product(buffer.shape) and is_dense(View(buffer, shape, tuple(strides), 0, buffer.dtype)):
            ones: Frame = {axis: 0 for axis in step.axes + step.inner if axis.extent == 1}
            return _digits(elements[buffer].address, axes, strides) | ones
    return None


def _digits(address: Index, axes: Sequence[Axis], strides: Sequence[Index]) -> Frame:
    largest = max(strides, key=hint, default=0)
    return {
        axis: address // stride if stride == largest else address // stride % axis.extent
        for axis, stride in zip(axes, strides)
    }
