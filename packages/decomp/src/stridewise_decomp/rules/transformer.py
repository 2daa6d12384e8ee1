"""The one operator that `nn.TransformerEncoderLayer` is in inference, as the layers that it stands for."""

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from stridewise_decomp._torch import aten
from stridewise_decomp.layouts import contiguous
from stridewise_decomp.registry import decomposes
from stridewise_decomp.rules.common import is_empty

_MASKS_KEYS = 1


def _self_attention(qkv: Tensor, heads: int, mask: Tensor | None, mask_type: int | None) -> Tensor:
    batch, length, _ = qkv.shape
    query, key, value = qkv.view(batch, length, 3, heads, -1).permute(2, 0, 3, 1, 4).unbind()
    if mask is None:
        mixed = F.scaled_dot_product_attention(query, key, value)
    else:
        # Eager takes any mask for a boolean one, and gives NaN where it hides every key.
        visible = (mask.view(batch, 1, 1, length) if mask_type == _MASKS_KEYS else mask) == 0
        mixed = F.scaled_dot_product_attention(query, key, value, visible)
        mixed = mixed.masked_fill(~visible.any(-1, keepdim=True), math.nan)
    return mixed.transpose(1, 2).flatten(2)


@decomposes(aten._transformer_encoder_layer_fwd.default, cpu_layout=contiguous)
def encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    first_gain: Tensor,
    first_shift: Tensor,
    second_gain: Tensor,
    second_shift: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Any:
    if is_empty(x):
        return NotImplemented

    def attend(x: Tensor) -> Tensor:
        mixed = _self_attention(F.linear(x, qkv_weight, qkv_bias), heads, mask, mask_type)
        return F.linear(mixed, out_weight, out_bias)

    def feed_forward(x: Tensor) -> Tensor:
        hidden = F.linear(x, up_weight, up_bias)
        return F.linear(F.gelu(hidden) if use_gelu else hidden.relu(), down_weight, down_bias)

    for block, gain, shift in ((attend, first_gain, first_shift), (feed_forward, second_gain, second_shift)):
        if norm_first:
            x = x + block(F.layer_norm(x, [width], gain, shift, eps))
        else:
            x = F.layer_norm(x + block(x), [width], gain, shift, eps)
    return x
