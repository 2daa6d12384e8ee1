"""Attention as programs spell it."""

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention


def flexible(device: str, length: int, mask_mod, score_mod=None):
    blocks = create_block_mask(mask_mod, None, None, length, length, device)
    return lambda q, k, v: flex_attention(q, k, v, score_mod, blocks, enable_gqa=True)


def alibi(device: str, length: int):
    slopes = torch.logspace(-1, -16, 16, base=2, device=device)
    return flexible(device, length, lambda b, h, i, j: j <= i, lambda score, b, h, i, j: score - slopes[h] * (i - j))


def packed_documents(device: str, length: int):
    starts = torch.randint(length, (8,), device=device).sort().values
    document = torch.bucketize(torch.arange(length, device=device), starts)
    return flexible(device, length, lambda b, h, i, j: (j <= i) & (document[j] == document[i]))


def capped_window(device: str, length: int):
    def is_shown(b, h, i, j):
        return (j <= i) & (i - j < length // 4)

    return flexible(device, length, is_shown, lambda score, b, h, i, j: torch.tanh(score / 30) * 30)


def capped(q, k, v):
    future = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).triu(1)
    scores = torch.tanh(q @ k.mT * q.shape[3] ** -0.5 / 30) * 30
    return F.softmax(scores.masked_fill(future, torch.finfo(q.dtype).min), -1, dtype=torch.float32).to(v.dtype) @ v


def biased(q, k, v, bias):
    return F.softmax(q @ k.mT * q.shape[3] ** -0.5 + bias, -1) @ v


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)
