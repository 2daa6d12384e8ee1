"""Decides which buffers are never stored, and puts their definitions where they are read."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from stridewise_ir import (
    FALSE,
    Attend,
    Buffer,
    Compute,
    Contraction,
    Expr,
    FloorDiv,
    Indirect,
    Load,
    Mod,
    Node,
    Origin,
    Program,
    Reduce,
    Require,
    Step,
    Target,
    Traits,
    Variable,
    View,
    blaming,
    hint,
    is_dense,
    is_nonnegative,
    masked,
    product,
    rewrite_stores,
    substitute,
    walk,
)

from .cost import bytes_read, size, work
from .footprint import NEVER, Footprint
from .moving import Relayout
from .nests import buffer_of
from .products import Anchored, Tiled
from .usage import Usage, axes_of_result, is_barrier, storages

_LARGEST_BODY = 160  # nodes: compile time grows faster than a kernel
_DEEPEST_DIVISION = 8  # along a chain of reshapes, each one makes the proofs about the next dearer
_NEGLIGIBLE_WORK = 3
_MOST_FIELDS = 16  # in one packed word


@dataclass(frozen=True)
class _Definition:
    step: Compute
    versions: Mapping[Variable, int]
    """How often each storage that it reads had been written, where it stood."""
    faults: bool

    def at(self, access: Load) -> Expr:
        assert isinstance(access.source, View)
        coordinates = access.source.coordinates(access.indices)
        dimensions = axes_of_result(self.step) or {}
        value = substitute(self.step.store.value, {axis: coordinates[d] for axis, d in dimensions.items()})
        return masked(value, access.mask)


def inline(
    program: Program, targets: Mapping[str, Target], frozen: Collection[Variable], memory_limit: float
) -> Program:
    """Inlined steps stay in the program, for `prune` to drop if no reader is left."""
    usage = Usage(program)
    footprint = Footprint(program.steps, usage.given, usage.returned, memory_limit)
    unpacking = _on_the_way_to_operands(program, usage)
    definitions: dict[Variable, _Definition] = {}
    versions: Counter[Variable] = Counter()
    steps: list[Step] = []
    for step in program.steps:
        if isinstance(step, Compute):
            versions.update(storages(step.buffer))
            usable = {
                buffer: definition
                for buffer in step.uses
                if (definition := definitions.get(buffer)) is not None
                and all(versions[storage] == seen for storage, seen in definition.versions.items())
                and not (definition.faults and step.buffer in usage.given)  # fail before an input is changed
                and (buffer not in frozen or step.buffer in frozen or _stays_narrow(definition.step, step, unpacking))
                and _takes_in(step, buffer)
            }
            defines, is_blank = usage.definition(step.buffer) is step, _is_never_written(step, usage)
            with blaming("inlining", step.origins):
                step = _expand(step, usable)
            traits = targets[step.buffer.device_type].traits
            if is_blank or (
                defines
                and not step.inner
                and _is_cheaper_inline(step, usage, traits, step.buffer in unpacking)
                and _fits_in_memory(step, footprint)
            ):
                seen = {storage: versions[storage] for variable in step.uses for storage in storages(variable)}
                faults = any(isinstance(node, Require) for node in step.nodes)
                definitions[step.buffer] = _Definition(step, seen, faults)
        else:
            versions.update(storage for variable in step.defines for storage in storages(variable))
            if is_barrier(step):
                definitions.clear()
        steps.append(step)
    return replace(program, steps=tuple(steps))


def _fits_in_memory(step: Compute, footprint: Footprint) -> bool:
    """What an inlined step reads lives until its last reader. If that fits, the footprint now counts it so."""
    stop = footprint.lives[step.buffer].stop
    return footprint.change(footprint.lasting_until(step.uses, stop) | {step.buffer: NEVER})


def _is_never_written(step: Compute, usage: Usage) -> bool:
    """As the result of `empty` is. Any value will do for it, so its readers need no memory."""
    buffer = step.buffer
    is_blank = step.store.mask is FALSE and not step.store.value.axes and usage.writers[buffer] == [step]
    return is_blank and usage.is_private(buffer) and is_dense(buffer.whole)


def _on_the_way_to_operands(program: Program, usage: Usage) -> set[Variable]:
    """The buffers from which pointwise work makes operands of contractions, and nothing else."""
    operands: set[Variable] = set()
    found: set[Variable] = set()
    for step in reversed(program.steps):
        if isinstance(step, Compute) and not step.inner and usage.definition(buffer := step.buffer) is step:
            readers = usage.readers[buffer] if usage.is_private(buffer) else []
            if readers and all(isinstance(x, Tiled) and x.evaluations(buffer) for x in readers):
                operands.add(buffer)
            elif readers and all(
                isinstance(x, Compute) and (x.buffer in found or x.buffer in operands) for x in readers
            ):
                found.add(buffer)
    return found


def _takes_in(reader: Step, buffer: Variable) -> bool:
    return reader.evaluations(buffer) > 0 if isinstance(reader, Tiled) else isinstance(reader, Compute)


def _stays_narrow(operand: Compute, reader: Compute, unpacking: Collection[Variable]) -> bool:
    """A frozen operand is computed once, unless what it is made from is less to read on every call."""
    is_for_product = isinstance(reader, Tiled) or operand.buffer in unpacking
    return is_for_product and bytes_read(operand.nodes) < hint(operand.buffer.nbytes)


def _expand(step: Compute, definitions: Mapping[Any, _Definition]) -> Compute:
    if not definitions:
        return step
    origins: dict[Origin, None] = {}

    def expand(node: Any) -> Any:
        if isinstance(node, Load) and isinstance(node.source, View):
            definition = definitions.get(node.source.buffer)
            if definition and node.dtype is node.source.buffer.dtype:
                origins.update(dict.fromkeys(definition.step.origins))
                return definition.at(node)
        return node

    [store] = rewrite_stores([step.store], rule=expand)
    along = store.scatters or not store.axes.isdisjoint(step.inner)
    step = replace(step, store=store, origins=tuple(origins | dict.fromkeys(step.origins)))
    return (
        step if along or any(isinstance(node, Reduce | Contraction) for node in step.nodes) else replace(step, inner=())
    )


def _ends_with_epilogue(source: Variable, elements: int, usage: Usage) -> bool:
    match usage.writers[source], usage.readers[source]:
        case [Anchored() as writer], [_]:
            return hint(product(writer.product.result.shape)) == elements and source not in usage.returned
        case [Attend()], [_]:
            return (
                isinstance(source, Buffer) and hint(product(source.shape)) == elements and source not in usage.returned
            )
        case [Tiled() as tiled], [_]:
            return size(tiled.axes) == elements and source not in usage.returned
    return False


def _follows_reduction(source: Variable, elements: int, usage: Usage) -> bool:
    match usage.writers[source]:
        case [Compute() as writer] if writer.inner and not isinstance(writer, Tiled):
            return elements in (size(writer.axes), size(writer.axes + writer.inner))
    return False


def _reached(access: Load) -> int:
    """About how many elements a load reads. One that is masked counts only if it gets to both ends of each side."""
    assert isinstance(access.source, View)
    if any(isinstance(node, Indirect) for node in walk(access.indices)):
        return 0  # a gather may miss any element
    sides = zip(access.indices, access.source.shape, strict=True)
    if access.mask is not None and any(is_nonnegative(at - 1) or is_nonnegative(n - 2 - at) for at, n in sides):
        return 0
    positions = 1 if isinstance(access.address, int) else size(access.address.axes)
    return min(positions, hint(product(access.source.shape)))


def _division_depth(nodes: Sequence[Node]) -> int:
    depths: dict[Node, int] = {}
    for node in nodes:
        divides = isinstance(node, FloorDiv | Mod) and bool(node.axes)
        depths[node] = max(map(depths.__getitem__, node.children), default=0) + divides
    return max(depths.values(), default=0)


def _is_cheaper_inline(step: Compute, usage: Usage, traits: Traits, makes_operand: bool) -> bool:
    if isinstance(step, Relayout):
        return False
    buffer, nodes = step.buffer, step.nodes
    readers = [reader for reader in usage.readers[buffer] if isinstance(reader, Compute) and _takes_in(reader, buffer)]
    effort, fetched = work(nodes), bytes_read(nodes)
    if effort <= _NEGLIGIBLE_WORK and not fetched:
        return True
    if buffer in usage.returned or len(readers) < len(usage.readers[buffer]):
        return False  # it is stored anyway
    elements = size(step.axes)
    loads = [[node for node in r.nodes if isinstance(node, Load) and buffer_of(node) is buffer] for r in readers]
    sites = max(map(len, loads), default=0)
    if len(nodes) * sites > _LARGEST_BODY * (2 if sites > 1 else 1) or _division_depth(nodes) > _DEEPEST_DIVISION:
        return False
    if any(isinstance(node, Require) for node in nodes) and max(map(_reached, chain(*loads)), default=0) < elements:
        return False  # eager also checks the elements that nobody reads
    feeds_product = any(isinstance(reader, Tiled) for reader in readers)
    if feeds_product and any(
        _ends_with_epilogue(source, elements, usage) or _follows_reduction(source, elements, usage)
        for source in step.uses
    ):
        return False  # the kernel before has the values at hand
    evaluations = [
        reader.evaluations(buffer) if isinstance(reader, Tiled) else len(found) * size(reader.axes + reader.inner)
        for found, reader in zip(loads, readers)
    ]
    if sum(evaluations) <= elements or not buffer.shape:  # targets hoist a single number out of their loops
        return True
    if any(_ends_with_epilogue(source, elements, usage) for source in step.uses):
        return False  # the product's kernel stores this in place of its own result
    is_narrow = not buffer.dtype.is_float and not any(_follows_reduction(x, elements, usage) for x in step.uses)
    if makes_operand and is_narrow and max(evaluations) <= _MOST_FIELDS * elements:
        return True  # its readers meet again in one expression, which takes all the fields from one load
    stored = elements * buffer.dtype.itemsize
    passes = sum(min(count / elements, 1) for count in evaluations)
    hidden = 0 if feeds_product else _NEGLIGIBLE_WORK  # behind the wait for memory
    repeated = sum(evaluations) * max(effort - hidden, 0) / traits.work_per_byte + passes * fetched
    # A reader that visits each element once will be in the kernel that stores it.
    shares_kernel = any(n == elements and not isinstance(r, Tiled) for n, r in zip(evaluations, readers))
    once = elements * effort / traits.work_per_byte + fetched + stored * passes
    launch = 0 if any(_follows_reduction(source, elements, usage) for source in step.uses) else traits.launch_bytes
    return repeated < (once - 1 if shares_kernel else once + stored + launch)
