"""What a kernel becomes: one launch, or two that meet in the workspace, and the choices for each."""

from dataclasses import replace

from stridewise_ir import DType, Index, Kernel, Pointer, without_float8

from .attention import splits
from .attention.passes import Pass, passes_of
from .attention.writer import write_pass
from .dispatch import Choice
from .driver import Gpu
from .nest import GridNest, nest_of
from .products.contraction import operand_pointers, write_contractions
from .products.contraction_plan import partial_sums_bytes, plan_contractions, split_depth, splits_wanted
from .source import write_source
from .tiling import programs
from .values import Setting
from .variants import Variant, variants_of

_FIRST_TO_ROUND_TO_FLOAT8 = 89


def workspace_bytes(kernel: Kernel, gpu: Gpu) -> Index:
    kernel = without_float8(kernel)
    if kernel.attends:
        return splits.workspace_bytes(passes_of(kernel, gpu)[0])
    count = splits_wanted(kernel, gpu.multiprocessors)
    return partial_sums_bytes(kernel, count) if count > 1 else 0


def launches_of(kernel: Kernel, gpu: Gpu, setting: Setting) -> list[list[Choice]]:
    """A launch runs the first of its choices whose assumptions hold."""
    if kernel.head is not None:
        raise ValueError("the Triton target compiles no kernel with an anchor")
    kernel = without_float8(kernel, keep_rounding=gpu.capability >= _FIRST_TO_ROUND_TO_FLOAT8)
    if kernel.workspace is None:
        return (
            [_attending(x, setting) for x in passes_of(kernel, gpu)]
            if kernel.attends
            else [_choices(kernel, gpu, setting)]
        )
    workspace = Pointer(kernel.workspace.number, DType.FLOAT32)
    kernel = replace(kernel, pointers=(*kernel.pointers[:-1], workspace), workspace=workspace)
    if kernel.attends:
        in_turns, merging = splits.in_two(passes_of(kernel, gpu)[0], workspace)
        return [_attending(in_turns, setting), _choices(merging, gpu, setting)]
    parts = split_depth(kernel, splits_wanted(kernel, gpu.multiprocessors), workspace)
    return [_choices(part, gpu, setting) for part in parts]


def _attending(own: Pass, setting: Setting) -> list[Choice]:
    nest = own.nest(own.attention.stores)
    return [Choice(nest, x, write_pass(own, x, setting), own.programs(x.tiling)) for x in own.variants()]


def choice_of(nest: GridNest, variant: Variant, setting: Setting) -> Choice:
    return Choice(nest, variant, write_source(nest, variant, setting), programs(nest, variant.tiling))


def _choices(kernel: Kernel, gpu: Gpu, setting: Setting) -> list[Choice]:
    nest = nest_of(kernel)
    variants = variants_of(nest, gpu.multiprocessors)
    plan = plan_contractions(kernel, gpu.multiprocessors) if gpu.has_tensor_cores else None
    if plan is None:
        return [choice_of(nest, variant, setting) for variant in variants]
    aligned = Variant(variants[-1].tiling, narrow=False, aligned=operand_pointers(kernel))
    streaming = Choice(nest, aligned, write_contractions(kernel, plan, setting), plan.programs)
    return [streaming, choice_of(nest, variants[-1], setting)]
