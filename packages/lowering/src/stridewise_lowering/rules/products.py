"""Matrix products. Each carries the library's call, for a target that leaves it."""

from collections.abc import Sequence

from stridewise_ir import Call, DType, Matmul, Product, View

from .._torch import aten
from ..builder import Builder, Number
from ..registry import Unsupported, lowers
from ..views import broadcast

_REASON = "the library computes this product"


def _check_plain(operands: Sequence[View]) -> None:
    if not operands[0].dtype.is_float or any(x.dtype is not operands[0].dtype for x in operands):
        raise Unsupported("it is not a product of floats of one dtype")
    if any(0 in x.shape for x in operands):
        raise Unsupported("it has an empty operand")


def _batched(x: View) -> View:
    return x if len(x.shape) == 3 else View(x.buffer, (1, *x.shape), (0, *x.strides), x.offset, x.dtype)


def _matmul(
    b: Builder, function: str, left: View, right: View, bias: View | None = None, alpha: float = 1, beta: float = 1
) -> View:
    args = (left, right) if bias is None else (bias, left, right)
    _check_plain(args)
    result, origins = b.results[0].whole, b.draft.origins
    factors = {} if alpha == beta == 1 else {"alpha": alpha, "beta": beta}
    library = Call(function, args, {"out": result, **factors}, writes=(result.buffer,), reason=_REASON, origins=origins)
    whole = _batched(result)
    spread = None if bias is None or beta == 0 else broadcast(bias, whole.shape)
    operands = _batched(left), _batched(right)
    b.draft.steps.append(Product(Matmul(), operands, whole, library, spread, (alpha, beta), origins=origins))
    return result


@lowers(aten.mm.default)
def mm(b: Builder, left: View, right: View) -> View:
    return _matmul(b, "torch.mm", left, right)


@lowers(aten.bmm.default)
def bmm(b: Builder, left: View, right: View) -> View:
    return _matmul(b, "torch.bmm", left, right)


@lowers(aten._int_mm.default)
def int_mm(b: Builder, left: View, right: View) -> View:
    if left.dtype not in (DType.INT8, DType.UINT8) or right.dtype is not DType.INT8 or 0 in left.shape + right.shape:
        raise Unsupported("it is not a product of bytes, or has an empty operand")
    result, origins = b.results[0].whole, b.draft.origins
    library = Call("torch._int_mm", (left, right), results=result.buffer, reason=_REASON, origins=origins)
    operands = _batched(left), _batched(right)
    b.draft.steps.append(Product(Matmul(), operands, _batched(result), library, origins=origins))
    return result


@lowers(aten.addmm.default, aten.baddbmm.default)
def addmm(b: Builder, bias: View, left: View, right: View, beta: Number, alpha: Number) -> View:
    if not (isinstance(alpha, int | float) and isinstance(beta, int | float)) or alpha == 0:
        raise Unsupported("its factors are not fixed, or leave no product")
    return _matmul(b, "torch.addmm" if len(left.shape) == 2 else "torch.baddbmm", left, right, bias, alpha, beta)
