"""Matrix products and attention. Each carries the library's call, for a target that leaves it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from stridewise_ir import Attention, Call, DType, Index, Matmul, Product, View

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


def _matmul(b: Builder, function: str, left: View, right: View, bias: View | None = None) -> View:
    args = (left, right) if bias is None else (bias, left, right)
    _check_plain(args)
    result, origins = b.results[0].whole, b.draft.origins
    library = Call(function, args, {"out": result}, writes=(result.buffer,), reason=_REASON, origins=origins)
    whole = _batched(result)
    spread = None if bias is None else broadcast(bias, whole.shape)
    operands = _batched(left), _batched(right)
    b.draft.steps.append(Product(Matmul(), operands, whole, library, spread, origins=origins))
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
    if alpha != 1 or beta != 1:
        raise Unsupported("the library scales this product")
    return _matmul(b, "torch.addmm" if len(left.shape) == 2 else "torch.baddbmm", left, right, bias)


@lowers(aten._scaled_dot_product_flash_attention_for_cpu.default)
def attention(
    b: Builder, q: View, k: View, v: View, dropout: float, causal: bool, attn_mask: View | None, scale: Any
) -> list[View | None]:
    function = "torch._scaled_dot_product_flash_attention_for_cpu"
    library = Call(function, (q, k, v, dropout, causal), {"attn_mask": attn_mask, "scale": scale}, [None, None])
    return _attention(b, library, attn_mask, dropout, causal, scale)


@lowers(aten._scaled_dot_product_cudnn_attention.default, aten._scaled_dot_product_efficient_attention.default)
def masked_gpu_attention(b: Builder, *args: Any, scale: Any) -> list[View | None]:
    _, _, _, mask, _, dropout, causal, *_ = args
    return _attention(b, _gpu_attention(b, args, scale), mask, dropout, causal, scale)


@lowers(aten._scaled_dot_product_flash_attention.default)
def flash_attention(b: Builder, *args: Any, scale: Any) -> list[View | None]:
    _, _, _, dropout, causal, _ = args
    return _attention(b, _gpu_attention(b, args, scale), None, dropout, causal, scale)


def _gpu_attention(b: Builder, args: tuple[Any, ...], scale: Any) -> Call:
    count = len(b.node.meta["val"])
    if any(map(b.is_used, range(1, count))):
        raise Unsupported("its gradient needs what only the library's kernel gives")
    return Call(f"torch.ops.{b.node.target}", args, {"scale": scale}, [None] * count)


def _attention(
    b: Builder, library: Call, mask: View | None, dropout: float, causal: bool, scale: Any
) -> list[View | None]:
    """The results of `library` are filled in here: the output, and the log-sum-exp if it is used."""
    q, k, v = library.args[:3]
    _check_plain([q, k, v])
    if dropout != 0 or not isinstance(scale, float | None) or not isinstance(causal, bool):
        raise Unsupported("it has dropout, or settings that are not fixed")
    if not q.shape[0] == k.shape[0] == v.shape[0] or k.shape[1] != v.shape[1]:
        raise Unsupported("its operands differ in their batches or heads")
    traced, origins = b.node.meta["val"], b.draft.origins
    result = b.buffer_for(traced[0]).whole
    statistics = b.buffer_for(traced[1]).whole if b.is_used(1) else None
    if statistics is not None and statistics.dtype.itemsize < q.dtype.itemsize:
        raise Unsupported("torch 2.11 traces the statistics of float64 attention as float32")
    views = [result, statistics, *library.results[2:]]
    library = replace(
        library, results=[None if x is None else x.buffer for x in views], reason=_REASON, origins=origins
    )
    scores: tuple[Index, ...] = *q.shape[:3], k.shape[2]
    operands = (q, k, v) if mask is None else (q, k, v, broadcast(mask, scores))
    step = Product(Attention(scale, causal), operands, result, library, None, statistics, origins=origins)
    b.draft.steps.append(step)
    return views
