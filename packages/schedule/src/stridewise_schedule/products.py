"""Each product becomes the library's call, a contraction, the anchor of a kernel, or a plain sum."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from stridewise_ir import (
    AnchorValue,
    Attend,
    Attending,
    Blocked,
    Buffer,
    Call,
    Compute,
    Contraction,
    Convolution,
    Expr,
    Handle,
    Load,
    Matmul,
    Placement,
    Product,
    Program,
    Reduce,
    Sort,
    Sorting,
    Step,
    Store,
    Target,
    Variable,
    View,
    as_sums,
    axes_for,
    dense_strides,
    load,
    nonnegative,
    positions,
    rewrite_stores,
    variables,
    walk,
    where,
)

from .convolutions import convolution_as_sum, with_padded_image
from .cost import size
from .usage import Usage, is_barrier


@dataclass(frozen=True, eq=False)
class LibraryCall(Call):
    """A product's call. Unlike other calls it has no effects, and so no place in their order."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Tiled(Compute):
    """A contraction whose loops the target arranges, so that only its operands and an epilogue fuse with it."""

    placement: Placement

    def evaluations(self, buffer: Variable) -> int:
        """How many elements of the buffer the kernel would compute if it were inlined. 0 if it cannot be."""
        [contraction] = [node for node in self.nodes if isinstance(node, Contraction)]
        batch, row, column = self.axes

        def loads(root: Expr) -> int:
            nodes = walk([root], lambda node: node is contraction)
            return sum(isinstance(n, Load) and isinstance(n.source, View) and n.source.buffer is buffer for n in nodes)

        count = 0
        for operand, axis, times in zip(
            (contraction.left, contraction.right), (row, column), self.placement.evaluations
        ):
            if loads(operand) and not times:
                return 0
            count += loads(operand) * times * size((batch, axis, *self.inner))
        return 0 if loads(self.store.value) else count


@dataclass(frozen=True, eq=False)
class Anchored(Step):
    """A convolution that a kernel computes.

    `store` writes its result, and `weight` is the second operand in blocks of size `block`.
    """

    product: Product
    store: Store
    weight: Buffer | None
    block: int

    @property
    def operands(self) -> tuple[View, ...]:
        first, second, *rest = self.product.operands
        return first, second if self.weight is None else self.weight.whole, *rest

    @cached_property
    def uses(self) -> tuple[Variable, ...]:
        return variables([self.operands, self.product.bias, self.product.result.shape, self.product.result.strides])

    @property
    def defines(self) -> tuple[Variable, ...]:
        return (self.product.result.buffer,)


def decompose_calls(program: Program, targets: Mapping[str, Target]) -> Program:
    """A call stays whole if the library would get all its products, or any that has no call of its own."""

    def is_generated(product: Product | Attend | Sort) -> bool:
        if isinstance(product, Sort):
            target = targets.get(product.keys.device_type)
            return isinstance(target, Sorting) and target.sorts(product)
        if isinstance(product, Attend):
            target = targets.get(product.defines[0].device_type)
            return isinstance(target, Attending) and target.attends(product)
        target = targets.get(product.result.buffer.device_type)
        placement = target.place(product, False) if target else Placement()
        return placement.generated or placement.as_sum

    def gives_way(call: Call) -> bool:
        products = [part for part in call.decomposition if isinstance(part, Product | Attend | Sort)]
        can_part = bool(products) and all(isinstance(part, Product) for part in products)
        return (any if can_part else all)(map(is_generated, products))

    steps: list[Step] = []
    for step in program.steps:
        if not isinstance(step, Call) or not step.decomposition:
            steps.append(step)
        elif gives_way(step):
            steps += step.decomposition
        else:
            steps.append(replace(step, decomposition=()))
    used = {*variables(program.outputs), *(variable for step in steps for variable in step.uses)}
    constants = {x: value for x, value in program.constants.items() if x in used or not isinstance(x, Handle)}
    return replace(program, steps=tuple(steps), constants=constants)


def place_products(
    program: Program, targets: Mapping[str, Target], frozen: Collection[Variable]
) -> dict[str, Placement]:
    """What the targets want, by the name of each product's result: that survives a change of layout."""
    usage = Usage(program)
    placements = {}
    for step in program.steps:
        if isinstance(step, Product):
            target = targets.get(step.result.buffer.device_type)
            empty = any(0 in view.shape for view in (*step.operands, step.result))
            steady = all(variable in frozen for variable in variables(step.operands[1]))
            definitions = [usage.definition(view.buffer) for view in step.operands]
            known = replace(step, computed=tuple(found is not None and not found.inner for found in definitions))
            wanted = Placement() if target is None or empty else target.place(known, steady)
            placements[step.result.buffer.name] = wanted
    return placements


def expand_products(program: Program, placements: Mapping[str, Placement]) -> Program:
    def expanded(step: Product, placement: Placement) -> Sequence[Step]:
        if not isinstance(step.form, Convolution):
            return [_as_sum(step) if placement.as_sum else step]
        if placement.as_sum:
            return convolution_as_sum(step, step.form, step.operands[0].buffer in program.inputs)
        return with_padded_image(step, step.form) if placement.pads_image else [step]

    steps: list[Step] = []
    for step in program.steps:
        steps += expanded(step, placements[step.result.buffer.name]) if isinstance(step, Product) else [step]
    return replace(program, steps=tuple(steps))


def resolve_products(program: Program, placements: Mapping[str, Placement]) -> Program:
    steps: list[Step] = []
    blocked: dict[tuple[View, Blocked | None], Buffer] = {}
    for step in program.steps:
        if not isinstance(step, Product):
            steps.append(step)
            if is_barrier(step):
                blocked.clear()
            continue
        placement = placements[step.result.buffer.name]
        if not placement.generated:
            fields: dict[str, Any] = {name: getattr(step.library, name) for name in Call.__dataclass_fields__}
            steps.append(replace(LibraryCall(**fields), origins=step.origins))
            continue
        key = step.operands[1], placement.layout
        if placement.layout and key not in blocked:
            steps.append(copy := _in_blocks(step, placement.layout))
            blocked[key] = copy.buffer
        steps.append((_tiled if isinstance(step.form, Matmul) else _anchored)(step, placement, blocked.get(key)))
    return replace(program, steps=tuple(steps))


def _tiled(product: Product, placement: Placement, weight: Buffer | None) -> Step:
    step = product.as_contraction()

    def in_blocks(node: Any) -> Any:
        if not isinstance(node, Contraction) or weight is None or placement.layout is None:
            return node
        batch, _, column, depth = positions(step.axes + step.inner)
        right = load(weight.whole, placement.layout.stored_indices((batch, depth, column)))
        return Contraction(node.over, node.left, right, node.dtype)

    [store] = rewrite_stores([step.store], rule=in_blocks)
    return Tiled(step.axes, store, step.inner, placement=placement, origins=step.origins)


def _anchored(product: Product, placement: Placement, weight: Buffer | None) -> Step:
    axes = axes_for(product.result.shape)
    value = product.finished(AnchorValue(axes, product.accumulator), positions(axes))
    store = Store(product.result, positions(axes), value)
    return Anchored(product, store, weight, placement.layout.size if placement.layout else 0, origins=product.origins)


def _as_sum(product: Product) -> Compute:
    """On the axes of the result's own buffer, which may have no batch."""
    step, whole = product.as_contraction(), product.result.buffer.whole
    axes = axes_for(whole.shape)
    inner = axes_for([axis.extent for axis in step.inner], len(axes))
    renamed = dict(zip(reversed(step.axes + step.inner), reversed(axes + inner)))

    def rebind(node: Any) -> Any:
        return Reduce(node.op, inner, node.body) if isinstance(node, Reduce) else node

    [store] = rewrite_stores(as_sums([step.store]), renamed, rebind)
    return Compute(axes, Store(whole, positions(axes), store.value), inner, origins=product.origins)


def _in_blocks(product: Product, layout: Blocked) -> Compute:
    weight = product.operands[1]
    shape = layout.stored_shape(weight.shape)
    buffer = Buffer(
        f"{product.result.buffer.name}_blocks", weight.dtype, shape, dense_strides(shape), weight.buffer.device
    )
    axes = axes_for(shape)
    indices = layout.original_indices(positions(axes))
    inside = nonnegative(weight.shape[layout.dimension] - 1 - indices[layout.dimension])
    value = where(inside, load(weight, indices, inside), 0)
    return Compute(axes, Store(buffer.whole, positions(axes), value), origins=product.origins)
