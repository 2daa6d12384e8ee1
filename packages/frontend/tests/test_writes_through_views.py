"""A small write to a view of a large tensor, such as one layer of a cache, copies nothing else."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

from against_eager import Checker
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


def as_bytes(cache, slots, new):
    cache[1].view(torch.uint8)[0, slots] = new.view(torch.uint8)


def permuted(cache, slots, new):
    cache[0, 1].transpose(0, 1).index_copy_(1, slots, new.transpose(0, 1))


def by_a_mask(cache, slots, new):
    cache[0, 0, :3][slots >= 0] = new


def literal_sizes(cache, slots, new):
    cache[1, 0].scatter_(0, slots[:, None, None].expand(-1, 4, 8), new)


@torch.library.custom_op("views::write", mutates_args=["cache"])
def write_rows(cache: torch.Tensor, slots: torch.Tensor, new: torch.Tensor) -> None:
    cache[slots] = new


KEPT = []


@torch.library.custom_op("views::read", mutates_args=())
def read_rows(cache: torch.Tensor) -> torch.Tensor:
    KEPT[:] = [cache]
    return cache[:3] * 2


read_rows.register_fake(lambda cache: cache[:3] * 2)


def custom_operators(cache, slots, new):
    write_rows(cache[0, 0], slots, new)
    cache[0, 1, slots] = read_rows(cache[0, 0])
    write_rows(cache[1, 0], slots, read_rows(cache[0, 1]))


def sums(cache, slots, new):
    cache[1, 1].index_add_(0, slots, new)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "write",
    [
        paged,
        transposed,
        a_static_slice,
        a_chunk,
        layers,
        as_bytes,
        permuted,
        by_a_mask,
        literal_sizes,
        custom_operators,
        sums,
    ],
)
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
    assert max(points) < math.prod(SHAPE[2:]) // 2


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_a_cache_of_float8(dtype):
    def write(cache, slots, new):
        cache[1, 0, slots], cache[0, :, 5] = new.to(dtype), new[:2].to(dtype)

    cache, others = torch.randn(SHAPE).to(dtype), (torch.tensor([9, 0, 2]), torch.randn(3, 4, 8))
    torch.compile(write, backend="stridewise", fullgraph=True)(actual := cache.clone(), *others)
    write(cache, *others)
    assert torch.equal(actual.view(torch.uint8), cache.view(torch.uint8))


def test_a_tensor_that_an_operator_keeps_is_not_the_input_that_it_is_copied_to():
    def function(x, slots):
        changed = x.index_fill(0, slots, 1)
        rows = read_rows(changed)
        x.copy_(changed)
        return rows

    torch.compile(function, backend="stridewise", fullgraph=True)(x := torch.zeros(64, 8), torch.tensor([2]))
    x.zero_()
    assert KEPT[0].sum() == 8


def test_verify_skips_a_tensor_whose_last_piece_is_never_stored():
    def function(x, slots):
        private = x.clone()
        private[1, :, 2:6].t()[slots] += 5
        x[1, 0] = 2
        return private[1] * 2

    Checker("cpu", {"verify": True})(function, (torch.randn(32, 8, 8), torch.tensor([1, 0])), native=False)


VIEWS = "[0]", "[-1]", "[1:]", "[::2]", "[:, :2]", ".transpose(0, 1)", ".unbind(1)[-1]", ".chunk(2, -1)[-1]"
WRITES = "v[i] = 3", "v.index_add_(0, i, v[i] * 2)", "v[:1] = w.sum()", "v[-1] += 1", "v.mul_(2)", "v[i] = v[-1:] + 1"
WRITES += "v.view(torch.int32)[i] = 1 << 30", "v.index_copy_(0, i, v[-1:] * 2)", "write_rows(v, i, v[-1:] + 2)"


def random_writes(seed):
    """Writes, and reads of old and of new values, through random views of an input or of a private tensor."""
    choose = random.Random(seed).choice
    lines = ["def program(x, w, i):", choose(["c = x", "c = x", "c = x.clone()", "c = x.cumsum(0)"]), "seen = [w + 1]"]
    for _ in range(choose([2, 3, 5])):
        start = choose(["c", "c", "c.view(-1, 4, 4, 4)", "c.view(4, 4, -1, 4, 2)", "c.view(torch.int16).view(c.dtype)"])
        lines += [f"v = {start}{choose(VIEWS)}{choose(('', *VIEWS))}"]
        lines += choose([[], [], ["seen += [v * 1]"], ["old = c[1] + 0"], ["seen += [c.sum(0)]"]])
        lines += [choose(WRITES), *choose([[], [], ["seen += [v.sum(-1)]"], ["w = w + c[0].sum()"], [choose(WRITES)]])]
    lines += ["seen += [old]"] * ("old = c[1] + 0" in lines)
    lines += [choose(["return seen", "return *seen, c", "return *seen, v"])]
    exec("\n    ".join(lines), names := {"torch": torch, "write_rows": write_rows})
    return names["program"]


@pytest.mark.parametrize("seed", range(6))
def test_random_writes_and_reads(check, seed):
    arguments = torch.randint(9, (4, 4, 4, 4, 4)).float(), torch.ones(3), torch.tensor([0])
    check(random_writes(seed), arguments, dynamic=seed % 3 == 0, native=False)
