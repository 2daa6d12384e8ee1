"""Stores a 16-bit float as it is, where inlining has left a buffer that holds it widened."""

from dataclasses import replace
from typing import Any

from stridewise_ir import Apply, Buffer, Compute, DType, Load, Op, Program, Step, View, load, rewrite_stores

from .moving import views_of
from .usage import Usage


def narrow_buffers(program: Program) -> Program:
    usage = Usage(program)
    narrow = {
        step.buffer: replace(step.buffer, dtype=dtype)
        for step in program.steps
        if isinstance(step, Compute) and (dtype := _narrow_dtype(step, usage))
    }

    def retyped(view: View) -> View:
        new = narrow[view.buffer]
        return View(new, view.shape, view.strides, view.offset, new.dtype)

    def widened(node: Any) -> Any:
        if isinstance(node, Load) and isinstance(node.source, View) and node.source.buffer in narrow:
            return load(retyped(node.source), node.indices, node.mask).to(node.dtype)
        return node

    def rewritten(step: Step) -> Step:
        if not isinstance(step, Compute) or narrow.keys().isdisjoint({*step.uses, step.buffer}):
            return step
        store = step.store
        if step.buffer in narrow:
            assert isinstance(store.target, View) and isinstance(store.value, Apply)
            store = replace(store, target=retyped(store.target), value=store.value.args[0])
        return replace(step, store=rewrite_stores([store], rule=widened)[0])

    return replace(program, steps=tuple(map(rewritten, program.steps)))


def _narrow_dtype(step: Compute, usage: Usage) -> DType | None:
    buffer: Buffer = step.buffer
    match step.store.value:
        case Apply(Op.CAST, (source,)) if source.dtype.is_half and buffer.dtype is DType.FLOAT32:
            users = step, *usage.readers[buffer]
            # Contractions were placed for their operands' dtypes.
            is_plain = all(
                type(x) is Compute and all(v.dtype is buffer.dtype for v in views_of(x, buffer)) for x in users
            )
            if is_plain and usage.definition(buffer) is step:
                return source.dtype if usage.is_private(buffer) else None
    return None
