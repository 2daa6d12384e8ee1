"""Train a classifier with the forward pass, the backward pass and the optimizer all compiled."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
points = torch.randn(512, 2, device=device)
rings = (points.norm(dim=1) * 1.5).long().clamp(max=2)
initial = nn.Sequential(nn.Linear(2, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 3)).to(device)


def train(prepare) -> list[float]:
    model = copy.deepcopy(initial)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    compute_loss = prepare(lambda: F.cross_entropy(model(points), rings))
    update = prepare(optimizer.step)
    losses = []
    for _ in range(60):
        optimizer.zero_grad()
        loss = compute_loss()
        loss.backward()
        update()
        losses.append(loss.item())
    return losses


expected = train(lambda function: function)
losses = train(torch.compile(backend="stridewise"))

torch.testing.assert_close(losses, expected, rtol=1e-3, atol=1e-4)
for step in range(0, 60, 10):
    print(f"step {step:2}: loss {losses[step]:.4f}, and in eager {expected[step]:.4f}")
