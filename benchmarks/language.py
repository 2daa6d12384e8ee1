"""A decoder in the style of Llama, with a static cache, whose linear layers may be quantised."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

GROUP = 64


@dataclass(frozen=True)
class Sizes:
    width: int
    hidden: int
    heads: int
    key_heads: int
    layers: int
    vocabulary: int

    @property
    def head(self) -> int:
        return self.width // self.heads


class Plain(nn.Module):
    """Each kind of linear layer is made from a float32 weight."""

    def __init__(self, weight: torch.Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = nn.Buffer(weight.to(dtype))

    def forward(self, x):
        return F.linear(x, self.weight)


class Int8(nn.Module):
    def __init__(self, weight: torch.Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        step = weight.abs().amax(1) / 127
        self.codes, self.step = nn.Buffer((weight.T / step).T.round().to(torch.int8)), nn.Buffer(step.to(dtype))

    def forward(self, x):
        return self.step * F.linear(x, self.codes.to(x.dtype))


class Int8Activations(Int8):
    def forward(self, x):
        step = x.float().abs().amax(-1, keepdim=True).clamp_min(1e-6) / 127
        sums = torch._int_mm((x / step).round().to(torch.int8).view(-1, x.shape[-1]), self.codes.T)
        return (step * sums.view(*x.shape[:-1], -1) * self.step).to(x.dtype)


class Int4(nn.Module):
    def __init__(self, weight: torch.Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        groups = weight.unflatten(1, (-1, GROUP))
        step = groups.abs().amax(2, keepdim=True) / 7
        codes = (groups / step).round().add(8).to(torch.uint8)
        self.pairs, self.step = nn.Buffer(codes[..., ::2] | codes[..., 1::2] << 4), nn.Buffer(step.to(dtype))

    def forward(self, x):
        codes = torch.stack([self.pairs & 15, self.pairs >> 4], 3).flatten(2)
        return F.linear(x, (self.step * (codes.to(x.dtype) - 8)).flatten(1))


def linear(kind: type[nn.Module], inputs: int, outputs: int, dtype: torch.dtype) -> nn.Module:
    return kind(torch.randn(outputs, inputs) / inputs**0.5, dtype)


def rotated(x, cos, sin):
    front, back = x.chunk(2, -1)
    return x * cos + torch.cat([-back, front], -1) * sin


class Block(nn.Module):
    def __init__(self, sizes: Sizes, kind: type[nn.Module], dtype: torch.dtype, cache: tuple[int, int] | None) -> None:
        super().__init__()
        width, self.head, self.has_cache = sizes.width, sizes.head, cache is not None
        self.norms = nn.ModuleList(nn.RMSNorm(width, 1e-5, dtype=dtype) for _ in range(2))
        counts = sizes.heads, sizes.key_heads, sizes.key_heads
        self.projections = nn.ModuleList(linear(kind, width, count * sizes.head, dtype) for count in counts)
        self.mix, self.down = linear(kind, width, width, dtype), linear(kind, sizes.hidden, width, dtype)
        self.gate, self.up = (linear(kind, width, sizes.hidden, dtype) for _ in range(2))
        if cache:
            shape = cache[0], sizes.key_heads, cache[1], sizes.head
            self.cached_keys, self.cached_values = (nn.Buffer(torch.randn(shape, dtype=dtype)) for _ in range(2))

    def attend(self, x, positions, cos, sin):
        query, key, value = (f(x).view(*x.shape[:2], -1, self.head).transpose(1, 2) for f in self.projections)
        query, key, visible = rotated(query, cos, sin), rotated(key, cos, sin), None
        if self.has_cache:
            key, value = (
                self.cached_keys.index_copy_(2, positions, key),
                self.cached_values.index_copy_(2, positions, value),
            )
            visible = positions.unsqueeze(1) >= torch.arange(key.shape[2], device=x.device)
        heads = F.scaled_dot_product_attention(query, key, value, visible, is_causal=visible is None, enable_gqa=True)
        return self.mix(heads.transpose(1, 2).flatten(2))

    def forward(self, x, *places):
        x = x + self.attend(self.norms[0](x), *places)
        normal = self.norms[1](x)
        return x + self.down(F.silu(self.gate(normal)) * self.up(normal))


class LanguageModel(nn.Module):
    """Gives the logits after the last token. `cache` is a batch and a length."""

    def __init__(
        self, sizes: Sizes, kind: type[nn.Module], dtype: torch.dtype, cache: tuple[int, int] | None = None
    ) -> None:
        super().__init__()
        self.embedding = nn.Embedding(sizes.vocabulary, sizes.width, dtype=dtype)
        self.blocks = nn.ModuleList(Block(sizes, kind, dtype, cache) for _ in range(sizes.layers))
        self.norm = nn.RMSNorm(sizes.width, 1e-5, dtype=dtype)
        # On a GPU, an integer product needs more rows than the last token gives.
        self.logits = linear(Plain if kind is Int8Activations else kind, sizes.width, sizes.vocabulary, dtype)
        self.frequencies = nn.Buffer(torch.logspace(0, -4, sizes.head // 2).repeat(2))

    def forward(self, tokens, positions):
        x, angles = self.embedding(tokens), torch.outer(positions, self.frequencies)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for block in self.blocks:
            x = block(x, positions, cos, sin)
        return self.logits(self.norm(x[:, -1]))

    def bytes_read(self, filled: float) -> int:
        """Each weight once, and that share of the cache."""
        held = {name: t.nbytes for name, t in self.state_dict().items() if not name.startswith("embedding")}
        return round(sum(nbytes * (filled if "cached" in name else 1) for name, nbytes in held.items()))


def mixture(x, scores, up, down, chosen=4):
    """One layer of experts, routed as `transformers` does it."""
    shares, experts = scores.softmax(-1).topk(chosen)
    experts, order = experts.flatten().sort()
    counts = experts.to(torch.int32 if x.is_cuda else torch.float32).histc(len(up), 0, len(up) - 1)
    ends = counts.cumsum(0, dtype=torch.int32)
    gate, value = F.grouped_mm(x[order // chosen], up.mT, offs=ends).chunk(2, -1)
    rows = F.grouped_mm(F.silu(gate) * value, down.mT, offs=ends)
    rows = torch.empty_like(rows).index_copy(0, order, rows)
    return (rows.unflatten(0, shares.shape) * shares[..., None]).sum(1).to(x.dtype)
