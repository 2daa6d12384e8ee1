"""Expresses the values of a chain at one score: a batch, a group of heads, a member, a query and a key."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from stridewise_ir import (
    Attention,
    Axis,
    Buffer,
    Compute,
    Contraction,
    Expr,
    Index,
    Load,
    Node,
    Op,
    Product,
    Reduce,
    Require,
    Step,
    Store,
    View,
    axes_for,
    has_dot,
    hint,
    load,
    masked,
    positions,
    product,
    rewrite,
    roots_of,
    substitute,
    walk,
)

from .chains import Chain, Frame, Mismatch, frame_of, is_matmul
from .cost import work
from .nests import buffer_of
from .usage import Usage, axes_of_result

_FIRST_AXIS = 50
"""Apart from the axes of the steps that are inlined."""
_CHEAP_WORK = 8
_HUGE_BYTES = 1 << 30
"""A mask or a bias that several heads share is computed again for each, if it is that cheap or that large."""


class Scores:
    """`transposed` says that the queries are the first matmul's columns. Its batches are cut into heads and members."""

    def __init__(self, chain: Chain, usage: Usage, transposed: bool, heads: Index, members: int) -> None:
        self.chain, self.usage = chain, usage
        batches, *sides = chain.first.result.shape
        queries, keys = sides[::-1] if transposed else sides
        self.axes = axes_for((batches // heads, heads // members, members, queries, keys), _FIRST_AXIS)
        self.query, self.key = self.axes[3:]
        self.columns: list[Axis] = []
        self.depths: list[Axis] = []
        self.absorbed: dict[Step, None] = {}
        self.statistics: dict[Load, Expr] = {}
        """The loads of reduced rows that have been replaced, and by what."""
        self._dots: dict[Load, Expr] = {}
        batch, group, member, *sides = positions(self.axes)
        at = batch * heads + group * members + member, *(sides[::-1] if transposed else sides)
        element: Any = load(chain.first.result, at)
        self.elements: dict[Buffer, Load] = {chain.first.result.buffer: element}
        """Where each buffer of the chain holds the score."""
        self.dot = self.value(element)
        if not has_dot(self.dot):
            raise Mismatch
        for step in chain.links:
            self.follow(step)

    def frame(self, step: Compute) -> Frame:
        if (frame := frame_of(step, self.elements)) is None:
            raise Mismatch
        return frame

    def follow(self, step: Compute) -> None:
        """Take a pointwise step into the chain."""
        element: Any = load(step.buffer.whole, rewrite(step.store.indices, self.frame(step)))
        self.elements[step.buffer] = element

    def new_axis(self, extent: Index, kind: list[Axis]) -> Axis:
        kind.append(Axis(_FIRST_AXIS + len(self.axes) + len(self.columns) + len(self.depths), extent))
        return kind[-1]

    def attention(self, stores: Sequence[Store] = ()) -> Attention:
        used = {axis for node in walk(roots_of(stores)) for axis in (*node.axes, *getattr(node, "over", ()))}
        columns, depths = ([axis for axis in axes if axis in used] for axes in (self.columns, self.depths))
        return Attention((*self.axes[:4], *columns), (self.key, *depths), tuple(stores))

    def value(self, root: Expr, reduces: bool = False) -> Expr:
        """`root` with what it loads computed in place, as far as that is the chain's. Rows too, if it `reduces`."""
        done: dict[Node, Any] = {}

        def expand(node: Any) -> Any:
            if isinstance(node, Load) and node not in done:
                done[node] = node
                if (replacement := self._replacement(node, reduces)) is not None:
                    is_final = any(isinstance(x, Contraction) for x in walk([replacement]))
                    done[node] = replacement if is_final else rewrite([replacement], rule=expand)[0]
                    if (step := self.usage.definition(buffer_of(node))) and step.inner:
                        self.statistics[node] = done[node]
            return done.get(node, node)

        return rewrite([root], rule=expand)[0]  # type: ignore[no-any-return]

    def _replacement(self, access: Load, reduces: bool) -> Expr | None:
        view, usage = access.source, self.usage
        assert isinstance(view, View)
        writers, is_score = usage.writers[view.buffer], {self.query, self.key} <= access.axes
        if len(writers) != 1 or view.dtype is not view.buffer.dtype or view.buffer in usage.given:
            return None
        if usage.section[writers[0]] != usage.section[self.chain.first]:
            return None
        is_whole = product(view.buffer.shape) == product(self.chain.first.result.shape)
        if isinstance(writers[0], Product):
            is_dot = is_score and is_whole and is_matmul(writers[0]) and access.mask is None
            return self._dot(writers[0], access) if is_dot and self._is_shallow(writers[0]) else None
        if (step := usage.definition(view.buffer)) is None:
            return None
        coordinates = view.coordinates(access.indices)
        at: Frame = {axis: coordinates[d] for axis, d in (axes_of_result(step) or {}).items()}  # type: ignore[misc]
        if step.inner:
            found = self._reduced(step, at) if reduces and access.mask is None else None
        else:
            is_checked = any(isinstance(node, Require) for node in step.nodes)
            is_worth = is_whole or work(step.nodes) <= _CHEAP_WORK or hint(view.buffer.nbytes) >= _HUGE_BYTES
            is_pattern = not any(isinstance(node, Load) for node in step.nodes) and work(step.nodes) <= _CHEAP_WORK
            wanted = view.buffer in self.elements or is_pattern or (reduces and self._follows_row(step))
            wanted = wanted or (is_score and is_worth and not is_checked and view.buffer not in usage.returned)
            found = masked(substitute(step.store.value, at), access.mask) if wanted else None
        if found is not None:
            self.absorbed[step] = None
        return found

    def _is_shallow(self, matmul: Product) -> bool:
        return is_worth_fusing(matmul) and self.usage.is_private(matmul.result.buffer)

    def _follows_row(self, step: Compute) -> bool:
        """Whether it is made from a reduction of the chain."""
        sources = (self.usage.definition(x) for x in step.uses if isinstance(x, Buffer) and x not in self.elements)
        return any(x.inner and not self.elements.keys().isdisjoint(x.uses) for x in sources if x)

    def _reduced(self, step: Compute, at: Frame) -> Expr | None:
        folds = [node for node in step.nodes if isinstance(node, Reduce)]
        if self.elements.keys().isdisjoint(step.uses):
            return None
        if (
            len(folds) != 1
            or folds[0].op not in (Op.ADD, Op.MAXIMUM)
            or [x.extent for x in step.inner] != [self.key.extent]
        ):
            raise Mismatch
        body = substitute(folds[0].body, at | {step.inner[0]: self.key})
        return substitute(step.store.value, {**at, folds[0]: Reduce(folds[0].op, (self.key,), body)})  # type: ignore[no-any-return]

    def _dot(self, matmul: Product, access: Load) -> Expr:
        assert isinstance(access.source, View)
        at = (0, *access.source.coordinates(access.indices))[-3:]
        key: Any = load(matmul.result, at)
        if key not in self._dots:
            depth = self.new_axis(matmul.operands[0].shape[2], self.depths)
            left = self.operand(load(matmul.operands[0], [at[0], at[1], depth]), depth)
            right = self.operand(load(matmul.operands[1], [at[0], depth, at[2]]), depth)
            operands = (right, left) if self.key in left.axes else (left, right)
            self._dots[key] = matmul.finished(Contraction((depth,), *operands, matmul.accumulator), at)
        self.absorbed[matmul] = None
        return self._dots[key]

    def copied_from(self, access: Expr) -> Expr | None:
        """What the load's buffer is a copy of."""
        if not isinstance(access, Load) or not isinstance(view := access.source, View):
            return None
        step = self.usage.definition(view.buffer)
        if step is None or not isinstance(step.store.value, Load) or view.dtype is not view.buffer.dtype:
            return None
        if self.usage.section[step] != self.usage.section[self.chain.first]:
            return None
        coordinates = view.coordinates(access.indices)
        return substitute(step.store.value, {axis: coordinates[d] for axis, d in (axes_of_result(step) or {}).items()})  # type: ignore[no-any-return]

    def operand(self, access: Expr, last: Axis) -> Expr:
        """A matmul copies an operand whose batches have no one stride. Attention reads the original."""
        while (source := self.copied_from(access)) is not None:
            strides = self.attention().strides(source, last)
            if strides is None or 1 not in strides[3:]:
                break
            access = source
        return access


def is_worth_fusing(matmul: Product) -> bool:
    """Whether its result is about as large as its operands, or larger. A dynamic length may turn out long."""
    (_, rows, depth), columns = matmul.operands[0].shape, matmul.result.shape[2]
    m, n = (hint(x) if isinstance(x, int) else max(hint(x), 1 << 10) for x in (rows, columns))
    return min(m, n, hint(depth)) > 1 and 2 * m * n >= (m + n) * hint(depth)
