"""`scaled_dot_product_attention`, and its gradient on the CPU. Each carries the library's call."""

import math
from dataclasses import replace
from typing import Any

from stridewise_ir import Attend, Call, Expr, Op, View, apply, nonnegative, where

from .._torch import aten
from ..builder import Builder, read
from ..registry import Unsupported, lowers
from ..scores import Scores, finite_or_zero, row_centres
from .products import _REASON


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


@lowers(aten._scaled_dot_product_flash_attention_for_cpu_backward.default)
def attention_backward(b: Builder, *args: Any, attn_mask: View | None, scale: Any) -> list[View | None]:
    grad, q, k, v, result, shifts, dropout, causal = args
    scores = Scores(q, k, v)
    score, factor = _score(scores, attn_mask, dropout, causal, scale)
    if shifts.dtype is not scores.dtype or 1 in (q.shape[3], v.shape[3]):
        raise Unsupported("its statistics are too narrow, or its heads have one element")
    weight = scores.weights(score, shifts)
    slope = weight * (scores.dots(grad, v) - read(row_centres(b, grad, result), scores.at[:3]))
    grads = [buffer.whole for buffer in b.results]
    scores.mix_keys(slope * factor, k, grads[0])
    scores.mix_queries(slope * factor, q, grads[1])
    scores.mix_queries(weight, grad, grads[2])
    library = Call(f"torch.ops.{b.node.target}", args, {"attn_mask": attn_mask, "scale": scale})
    return _emit(b, scores, library, [*grads])


def _gpu_attention(b: Builder, args: tuple[Any, ...], scale: Any) -> Call:
    count = len(b.node.meta["val"])
    if any(map(b.is_used, range(1, count))):
        raise Unsupported("its gradient needs what only the library's kernel gives")
    return Call(f"torch.ops.{b.node.target}", args, {"scale": scale}, [None] * count)


def _score(scores: Scores, mask: View | None, dropout: float, causal: bool, scale: Any) -> tuple[Expr, float]:
    """And the scale."""
    size = scores.q.shape[3]
    if scale is None and isinstance(size, int):
        scale = size**-0.5
    if dropout != 0 or not isinstance(scale, float) or not isinstance(causal, bool):
        raise Unsupported("it has dropout, or settings that are not fixed")
    if scores.k.shape[0] != scores.q.shape[0]:
        raise Unsupported("its operands differ in their batches")
    score = scores.dot * scale
    if mask is not None:
        score += read(mask, scores.at).to(score.dtype)
    return where(nonnegative(scores.at[2] - scores.at[3]), score, -math.inf) if causal else score, scale


def _attention(
    b: Builder, library: Call, mask: View | None, dropout: float, causal: bool, scale: Any
) -> list[View | None]:
    """The results are the output, and the log-sum-exp if it is used."""
    scores, traced = Scores(*library.args[:3]), b.node.meta["val"]
    result = b.buffer_for(traced[0]).whole
    top, total = scores.attend(_score(scores, mask, dropout, causal, scale)[0], result)
    statistics = b.buffer_for(traced[1]).whole if b.is_used(1) else None
    if statistics is not None:
        if statistics.dtype is not scores.dtype:
            raise Unsupported("torch 2.11 traces the statistics of float64 attention as float32")
        scores.store_rows(statistics, finite_or_zero(top) + apply(Op.LOG, where(total.eq(0), 1, total)))
    return _emit(b, scores, library, [result, statistics, *library.results[2:]])


def _emit(b: Builder, scores: Scores, library: Call, results: list[View | None]) -> list[View | None]:
    origins = b.draft.origins
    buffers = [None if x is None else x.buffer for x in results]
    kernel = Attend(scores.attention, library_fuses=True, origins=origins)
    b.draft.steps.append(replace(library, results=buffers, decomposition=(kernel,), reason=_REASON, origins=origins))
    return results
