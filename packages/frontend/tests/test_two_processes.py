"""DDP, FSDP2 and tensor parallelism train to eager's losses, on two gloo processes."""

import os
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

WIDTH = 520  # each weight fills a bucket of 1 MB, so that DDP splits the graph


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.down(self.up(x).tanh())


def replicated(mesh, compile):
    return compile(nn.parallel.DistributedDataParallel(Network(), bucket_cap_mb=1))


def sharded(mesh, compile):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(nn.Sequential(compile(Network())), mesh=mesh)


def tensor_parallel(mesh, compile):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    return compile(parallelize_module(Network(), mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()}))


def losses(model, seed):
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0, foreach=False)
    batches = torch.randn(3, 4, WIDTH, generator=torch.Generator().manual_seed(seed))
    found = []
    for batch in batches:
        loss = (model(batch) - batch).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        found.append(loss.item())
    return found


def collectives(x):
    total, largest = x * 2, x.sin()
    dist.all_reduce(total)
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    gathered = x.new_empty(2 * len(x))
    dist.all_gather_into_tensor(gathered, largest + total + x)
    return gathered + 1


def worker(rank, rendezvous):
    from torch._dynamo.utils import counters
    from torch.distributed.device_mesh import init_device_mesh

    def compile(subject):
        return torch.compile(subject, backend="stridewise")

    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{rendezvous}", timedelta(minutes=5), 2, rank)
    mesh = init_device_mesh("cpu", (2,))
    for build in replicated, sharded, tensor_parallel:
        torch._dynamo.reset()
        counters.clear()
        seed = 0 if build is tensor_parallel else rank
        expected = losses(build(mesh, lambda model: model), seed)
        torch.testing.assert_close(losses(build(mesh, compile), seed), expected, rtol=1e-5, atol=1e-6)
        assert counters["stats"]["unique_graphs"], f"nothing was compiled for {build.__name__}"
    x = torch.arange(5.0) + rank
    torch.testing.assert_close(torch.compile(collectives, backend="stridewise", fullgraph=True)(x), collectives(x))
    dist.destroy_process_group()


@pytest.mark.skipif(not dist.is_available(), reason="this build of torch has no torch.distributed")
def test_training_and_collectives_on_two_processes(tmp_path):
    torch.multiprocessing.spawn(worker, (tmp_path / "rendezvous",), nprocs=2)
