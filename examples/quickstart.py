"""Compile a transformer block, and print its agreement with eager and its speed-up."""

import statistics
import time

import torch
import torch.nn.functional as F
from torch import nn


class Block(nn.Module):
    def __init__(self, width: int = 512, heads: int = 8) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.feed_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 6 * width), nn.Linear(3 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(*qkv, is_causal=True).transpose(1, 2).flatten(2))
        gate, value = self.up(self.feed_norm(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * value)


def milliseconds(function, x: torch.Tensor) -> float:
    begin = time.perf_counter()
    function(x)
    torch.get_device_module(x.device).synchronize()
    return (time.perf_counter() - begin) * 1e3


device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
model = Block().to(device).requires_grad_(False)
x = torch.randn(2, 128, 512, device=device)

compiled = torch.compile(model, backend="stridewise")
print(f"compiled for {device} in {milliseconds(compiled, x) / 1e3:.1f} s")

torch.testing.assert_close(compiled(x), model(x), rtol=1e-4, atol=1e-4)
print(f"agrees with eager: the largest difference is {(compiled(x) - model(x)).abs().max():.1e}")

turns = [(milliseconds(model, x), milliseconds(compiled, x)) for _ in range(40)]
before, after = map(statistics.median, zip(*turns))
print(f"eager {before:.2f} ms, stridewise {after:.2f} ms: a speed-up of {before / after:.2f}x")
