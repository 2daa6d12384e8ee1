"""A small write to a view of a large tensor, such as one layer of a cache, copies nothing else."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

from stridewise import finishing
from stridewise_ir import Launch, hint, volume

SHAPE = 2, 2, 64, 4, 8


def paged(cache, slots, new):
    cache.view(-1, 4, 8)[slots] = new


def transposed(cache, slots, new):
    cache.transpose(2, 3)[1, 0, :, slots] = new.transpose(0, 1)


def a_static_slice(cache, slots, new):
    cache.flatten(0, 2)[5:8] += new


def a_chunk(cache, slots, new):
    cache.chunk(2, 2)[1][0, 1].index_copy_(0, slots, new)


def layers(cache, slots, new):
    for keys, values in (layer.unbind(0) for layer in cache):
        keys.view(-1, 32)[slots], values[slots] = new.flatten(1), new * 2
        new = F.scaled_dot_product_attention(new[None], keys[None, :3], values[None, :3])[0]
    return new


def sums(cache, slots, new):
    cache[1, 1].index_add_(0, slots, new)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("write", [paged, transposed, a_static_slice, a_chunk, layers, sums])
def test_no_kernel_visits_the_rest(check, write, dynamic, monkeypatch, tmp_path):
    dtype = torch.float16 if write is sums else torch.float32
    programs, schedule = [], finishing.schedule
    monkeypatch.setenv("STRIDEWISE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(finishing, "schedule", lambda *a, **k: programs.append(schedule(*a, **k)) or programs[-1])
    arguments = torch.randn(SHAPE, dtype=dtype), torch.tensor([9, 0, 2]), torch.randn(3, 4, 8, dtype=dtype)
    check(
        lambda *args: (write(*args), args[2] + 1)[0 if write is layers else 1], arguments, dynamic=dynamic, native=False
    )
    kernels = [step.kernel for program in programs for step in program.steps if isinstance(step, Launch)]
    points = [hint(volume(kernel.outer + kernel.inner)) for kernel in kernels if not kernel.attends]
    assert points and max(points) < math.prod(SHAPE[2:]) // 2


VIEWS = "[0]", "[-1]", "[1:]", "[::2]", "[:, :2]", ".transpose(0, 1)", ".unbind(1)[-1]", ".chunk(2, -1)[-1]"
WRITES = "v[i] = 3", "v.index_add_(0, i, v[i] * 2)", "v[:1] = w.sum()", "v[-1] += 1", "v.mul_(2)", "v[i] = v[-1:] + 1"


def random_writes(seed):
    """Writes, and reads of old and of new values, through random views of an input or of a private tensor."""
    choose = random.Random(seed).choice
    lines = ["def program(x, w, i):", choose(["c = x", "c = x", "c = x.clone()", "c = x.cumsum(0)"]), "seen = [w + 1]"]
    for _ in range(choose([2, 3, 5])):
        start = choose(["c", "c", "c.view(-1, 4, 4, 4)", "c.view(4, 4, -1, 4, 2)"])
        lines += [f"v = {start}{choose(VIEWS)}{choose(('', *VIEWS))}"]
        lines += choose([[], [], ["seen += [v * 1]"], ["old = c[1] + 0"], ["seen += [c.sum(0)]"]])
        lines += [choose(WRITES), *choose([[], [], ["seen += [v.sum(-1)]"], ["w = w + c[0].sum()"], [choose(WRITES)]])]
    lines += ["seen += [old]"] * ("old = c[1] + 0" in lines)
    lines += [choose(["return seen", "return *seen, c", "return *seen, v"])]
    exec("\n    ".join(lines), names := {})
    return names["program"]


@pytest.mark.parametrize("seed", range(6))
def test_random_writes_and_reads(check, seed):
    arguments = torch.randint(9, (4, 4, 4, 4, 4)).float(), torch.ones(3), torch.tensor([0])
    check(random_writes(seed), arguments, dynamic=seed % 3 == 0, native=False)
