"""A program while it is being written."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch

from stridewise_ir import (
    Assert,
    Bind,
    Buffer,
    Call,
    Compute,
    DType,
    Expr,
    Formula,
    Handle,
    HostOp,
    Index,
    Load,
    Origin,
    Scalar,
    Step,
    Symbol,
    View,
    dense_strides,
    load,
    rewrite,
    rewrite_stores,
    walk,
)

from ._torch import ShapeFacts
from .sizes import Sizes
from .tensors import DTYPES, is_addressable

_LARGEST_FORWARDED = 16
"""A 0-d CPU value of at most this many nodes is recomputed by the kernels of other devices that use it."""


class Draft:
    def __init__(self, facts: ShapeFacts, devices: Collection[str], standalone: bool = False) -> None:
        self.devices = devices
        self.standalone = standalone
        """The program will run without ATen."""
        self.steps: list[Step] = []
        self.constants: dict[Buffer | Handle, Any] = {}
        self.origins: tuple[Origin, ...] = ()
        """Of the node that is being lowered."""
        self.inputs: set[Buffer | Handle] = set()
        self.updated: set[Buffer] = set()
        """The inputs that the graph writes to, and their changed copies on the way there."""
        self.uniform: set[Buffer] = set()
        """Buffers whose elements all have one value."""
        self.storage_offsets: dict[Buffer, Index] = {}
        """Where in its storage eager has a buffer, if that is not 0."""
        self.formulas: dict[Scalar, Formula] = {}
        self.sizes = Sizes(self, facts)
        self._stems: Counter[str] = Counter()
        self._names: set[str] = set()
        self._small_values: dict[Buffer, Expr] = {}
        self._items: dict[View, Expr] = {}

    def name(self, stem: str) -> str:
        name = stem
        while name in self._names:
            self._stems[stem] += 1
            name = f"{stem}_v{self._stems[stem]}"
        self._names.add(name)
        return name

    def can_address(self, traced: Any) -> bool:
        """Whether a traced value is a tensor that a `View` can describe."""
        if not isinstance(traced, torch.Tensor) or not is_addressable(traced):
            return False
        return traced.device.type == "cpu" or traced.device.type in self.devices

    def buffer_like(self, stem: str, traced: torch.Tensor, aliases: Sequence[Buffer | Handle] = ()) -> Buffer:
        shape, strides = self.sizes.indices(traced.shape), self.sizes.indices(traced.stride())
        device = "cpu" if traced.device.type == "cpu" else str(traced.device)
        return Buffer(self.name(stem), DTYPES[traced.dtype], shape, strides, device, tuple(aliases))

    def constant(self, stem: str, value: Any) -> Handle:
        handle = Handle(self.name(stem))
        self.constants[handle] = value
        return handle

    def bind(self, variable: Symbol | Scalar, value: Formula) -> None:
        self.steps.append(Bind(variable, value, origins=self.origins))

    def scalar(self, stem: str, dtype: DType, value: Formula) -> Scalar:
        scalar = Scalar(self.name(stem), dtype)
        self.formulas[scalar] = value
        self.bind(scalar, value)
        return scalar

    def check(self, condition: Formula, message: str) -> None:
        self.steps.append(Assert(condition, message, origins=self.origins))

    def call(
        self, function: str | Handle, args: Sequence[Any], results: Any = None, kind: type[Call] = Call, **facts: Any
    ) -> None:
        self.steps.append(kind(function, tuple(args), results=results, origins=self.origins, **facts))
        if facts.get("barrier"):
            self._small_values, self._items = {}, {}

    def adopt(self, value: Handle, results: Any) -> None:
        """Give a host object the declared layouts: the runtime copies a tensor that has other strides."""
        self.call("operator.getitem", ([value], 0), results, reason="it checks strides")

    def storage_offset(self, view: View) -> Index:
        """What `storage_offset()` gives in eager. That of an input is not guarded, so the host reads it."""
        buffer = view.buffer
        if buffer not in self.storage_offsets and (buffer in self.inputs or buffer in self.constants):
            symbol = Symbol(self.name(f"{buffer.name}_offset"), 0, None, 0)
            self.bind(symbol, HostOp.STORAGE_OFFSET(buffer))
            self.storage_offsets[buffer] = symbol
        start = self.storage_offsets.get(buffer, 0)
        return start * buffer.dtype.itemsize // view.dtype.itemsize + view.offset

    def compute(self, step: Compute) -> None:
        buffer, store = step.buffer, step.store
        loads = [node for node in step.nodes if isinstance(node, Load)]
        foreign = [x for x in loads if _view(x).buffer.device != buffer.device]
        if foreign:
            fetched = {x: self._fetch(x, buffer.device) for x in foreign}
            step = replace(step, store=rewrite_stores([store], rule=lambda x: fetched.get(x, x))[0])
        self.uniform.discard(buffer)
        self._small_values.pop(buffer, None)
        if store.target is buffer.whole and store.mask is None and not store.scatters and not step.inner:
            if not loads and not store.value.axes:
                self.uniform.add(buffer)
            if buffer.device == "cpu" and not buffer.shape:
                self._remember_small_value(buffer, store.value, loads)
        self.steps.append(step)

    def _remember_small_value(self, buffer: Buffer, value: Expr, loads: list[Load]) -> None:
        if all(not _view(x).shape and x.mask is None for x in loads):
            whole = [x for x in loads if x.source is _view(x).buffer.whole]
            inlined = {x: self._small_values.get(_view(x).buffer, x) for x in whole}
            if len(walk(expanded := rewrite([value], inlined))) <= _LARGEST_FORWARDED:
                self._small_values[buffer] = expanded[0]

    def _fetch(self, element: Load, device: str) -> Expr:
        """An element of a tensor that is on another device."""
        source = _view(element)
        if source.shape or source.buffer.device != "cpu":
            name = self.name(source.buffer.name)
            moved = Buffer(name, source.dtype, source.shape, dense_strides(source.shape), device)
            self.call("torch.Tensor.to", (source, device), moved, reason="it copies between devices")
            return load(moved.whole, element.indices, element.mask)
        value = self._small_values.get(source.buffer, element) if source is source.buffer.whole else element
        items = {x: self._item(_view(x)) for x in walk([value]) if isinstance(x, Load)}
        return rewrite([value], items)[0]  # type: ignore[no-any-return]

    def _item(self, source: View) -> Expr:
        if source not in self._items:
            floating = source.dtype.is_float
            value = HostOp.ITEM(source) if floating else HostOp.INT(HostOp.ITEM(source))
            scalar = self.scalar(f"{source.buffer.name}_item", DType.FLOAT64 if floating else DType.INT64, value)
            self._items[source] = scalar.to(source.dtype)
        return self._items[source]


def _view(element: Load) -> View:
    assert isinstance(element.source, View)
    return element.source
