"""`flex_attention` for a compiler, and for eager what it means. Torch's own reference would need Dynamo."""

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention


def flex(q, k, v, score_mod, mask_mod=None, block_size=None):
    sizes = *q.shape[:3], k.shape[2]
    if torch.compiler.is_compiling():
        mask = create_block_mask(mask_mod, *sizes, q.device, block_size) if mask_mod else None
        return flex_attention(q, k, v, score_mod, mask, enable_gqa=True).contiguous()
    at = torch.meshgrid([torch.arange(n, device=q.device) for n in sizes], indexing="ij")
    wide = torch.promote_types(q.dtype, torch.float32)
    keys, values = (x.to(wide).repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = score_mod(q.to(wide) @ keys.mT * q.shape[3] ** -0.5, *at)
    scores = scores.masked_fill(~mask_mod(*at), -torch.inf) if mask_mod else scores
    sees_nothing = (scores == -torch.inf).all(-1, keepdim=True)
    return (scores.masked_fill(sees_nothing, 0).softmax(-1).masked_fill(sees_nothing, 0) @ values).to(q.dtype)
