"""Train with DistributedDataParallel: torchrun --nproc-per-node 2 examples/distributed.py"""

import copy
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

has_gpu_each = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = f"cuda:{os.environ['LOCAL_RANK']}" if has_gpu_each else "cpu"
dist.init_process_group("nccl" if has_gpu_each else "gloo")

torch.manual_seed(dist.get_rank())  # each process has data of its own, and DDP shares the first one's weights
x = torch.randn(256, 32, device=device)
y = x.sin().sum(1, keepdim=True)
initial = nn.Sequential(nn.Linear(32, 128), nn.SiLU(), nn.Linear(128, 1)).to(device)


def train(prepare) -> list[float]:
    model = prepare(DistributedDataParallel(copy.deepcopy(initial)))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-2)
    losses = []
    for _ in range(30):
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


expected = train(lambda model: model)
losses = train(torch.compile(backend="stridewise"))

torch.testing.assert_close(losses, expected, rtol=1e-3, atol=1e-4)
print(f"rank {dist.get_rank()}: the loss fell from {losses[0]:.3f} to {losses[-1]:.3f}, as in eager")
dist.barrier()  # so that no process exits while a collective is still being cleaned up
dist.destroy_process_group()
