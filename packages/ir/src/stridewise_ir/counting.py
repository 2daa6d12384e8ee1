"""How much arithmetic the products of a scheduled step take."""

from .attention import Attention
from .dtypes import DType
from .index import Index, product, total
from .kernel import Kernel
from .memory import Buffer, View
from .node import substitute
from .program import Call, Launch, Routine, leaves
from .shapes import volume


def multiply_adds(step: Launch | Call) -> tuple[Index, DType] | None:
    """Their number and the dtype of their operands, if it holds a product. What masks and padding spare counts too."""
    if isinstance(step, Call):
        return _of_call(step)
    kernel = step.kernel
    if (found := _of_kernel(kernel)) is None:
        return None
    return substitute(found[0], dict(zip(kernel.numbers, step.rows[0][len(kernel.pointers) :]))), found[1]


def _of_kernel(kernel: Kernel) -> tuple[Index, DType] | None:
    if anchor := kernel.head:
        first, second = (tile.shape for tile in anchor.operands[:2])
        result = tuple(axis.extent for axis in kernel.outer)
        parts = {"forward": (result, second), "transposed": (first, second), "weight_gradient": (second, result)}
        places, weight = parts[anchor.form.kind]
        return product(places + weight[1:]), anchor.operands[0].pointer.dtype
    if kernel.attends:
        attention = Attention(kernel.outer, kernel.inner, kernel.stores)
        return volume(attention.axes) * total(attention.widths), attention.dots[0].right.dtype
    if contractions := kernel.contractions:
        return volume(kernel.outer + kernel.inner) * len(contractions), contractions[0].right.dtype
    return None


def _of_call(call: Call) -> tuple[Index, DType] | None:
    views = [x for x in call.args if isinstance(x, View)]
    results = [x for x in leaves(call.defines) if isinstance(x, Buffer)]
    is_transposed = any(x is True for x in call.args)
    match call.routine:
        case Routine.MATMUL:
            left, right = views[-2:] if len(views) <= 3 else views[:2]  # after a bias, or before two scales
            return product(left.shape) * right.shape[-1], right.dtype
        case Routine.CONVOLUTION:
            count = product((views[0] if is_transposed else results[0]).shape + views[1].shape[1:])
        case Routine.CONVOLUTION_GRADIENT:
            count = product(views[is_transposed].shape + views[2].shape[1:]) * sum(len(x.shape) > 1 for x in results)
        case Routine.ATTENTION:
            count = 2 * product(views[0].shape) * views[1].shape[-2]
        case Routine.ATTENTION_GRADIENT:
            count = 4 * product(views[1].shape) * views[2].shape[-2]
        case _:
            return None
    return count, views[0].dtype
