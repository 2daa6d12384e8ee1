"""A program on a GPU exports. Without one, Triton's interpreter stands in for the driver, and the rest is the same."""

import ctypes
import subprocess
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_map_only

import stridewise
import stridewise_deploy
from stridewise.exporting import writing
from stridewise_deploy import InputError, ProcessorError, cuda, gpu
from stridewise_runtime import KernelCache

pytest.importorskip("triton")


def emulate_gpu(monkeypatch):
    """Real cubins are written. A launch's parameters are read as the driver would, and run the cubin's source."""
    from stridewise_codegen_triton import TritonTarget
    from stridewise_codegen_triton.emulation import emulated
    from stridewise_codegen_triton.target import StandaloneTarget

    sources, functions, build = {}, [], StandaloneTarget._build

    def remembering(target, wanted):
        built = build(target, wanted)
        sources.update({binary.cubin: (source, binary) for source, binary in built.items()})
        return built

    def function(cubin, name, shared, index):
        functions.append(sources[cubin])
        return len(functions) - 1

    def call(name, configuration, number, addresses, extra):
        source, binary = functions[number]
        grid = (ctypes.c_uint32 * 7).from_buffer(configuration)
        assert (name, *grid[1:]) == ("cuLaunchKernelEx", 1, 1, binary.threads, 1, 1, binary.shared)
        kinds = [ctypes.c_double if word == "d" else ctypes.c_int64 for word in binary.words + "qq"]
        *words, first, second = (kind.from_address(at).value for kind, at in zip(kinds, addresses, strict=True))
        assert first == second == emulated(source)(None, grid[0], *words) == 0

    monkeypatch.setattr(StandaloneTarget, "_build", remembering)
    monkeypatch.setattr(writing, "kernel_cache", KernelCache)
    monkeypatch.setattr(writing, "targets_for", lambda *_: {"cpu": TritonTarget("cpu")})
    monkeypatch.setattr(gpu, "features", lambda: ["sm_90"])
    monkeypatch.setattr(gpu, "current_device", lambda: torch.device("cpu"))
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=0))
    for name, stand_in in {"make_current": lambda _: None, "_function": function, "_call": call}.items():
        monkeypatch.setattr(cuda, name, stand_in)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cpu":
        emulate_gpu(monkeypatch)
    torch.manual_seed(0)
    with torch.no_grad():
        yield request.param


def export(path, model, args, dynamic=None):
    stridewise.export(torch.export.export(model, args, dynamic_shapes=dynamic), path / "model.stridewise")
    return stridewise_deploy.load(path / "model.stridewise")


def agree(run, model, *args):
    actual = run(*tree_map_only(torch.Tensor, torch.clone, args))
    torch.testing.assert_close(actual, model(*args), rtol=1e-3, atol=1e-3)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.qkv, self.norm = nn.Embedding(50, 32), nn.Linear(32, 96), nn.LayerNorm(32)
        self.total = nn.Buffer(torch.ones(32))

    def forward(self, ids):
        x = self.embed(ids)
        q, k, v = self.qkv(x).unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        x = self.norm(x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        self.total += x.mean((0, 1))
        return {"best": (x * self.total).topk(3).values, "spectrum": torch.fft.rfft(x).abs(), "total": self.total}


def test_kernels_the_library_and_state(device, tmp_path):
    model = Block().to(device)
    run = export(tmp_path, model, (torch.randint(50, (2, 9), device=device),), ({1: Dim("length", min=3, max=99)},))
    for length in 3, 40:
        agree(run, model, torch.randint(50, (2, length), device=device))
    ids, other = torch.randint(50, (5, 2)), run.copy()
    first = run(ids.numpy().T)["total"]
    torch.testing.assert_close(other(ids.to(device).T)["total"], first)
    run.reset()
    assert (run.state["total"] == 1).all()
    assert not (first == 1).all()
    with pytest.raises(InputError, match="ids must have the dtype int64, not int32"):
        run(ids.T.int())


@pytest.mark.gpu
def test_calls_on_two_streams_take_turns_with_the_state(tmp_path):
    model, ids = Block().cuda().requires_grad_(False), torch.randint(50, (2, 9), device="cuda")
    run = export(tmp_path, model, (ids,))
    run(ids)
    run.reset()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(1 << 28)
        run(ids)
    actual = run(ids)
    model(ids)
    torch.testing.assert_close(actual, model(ids), rtol=1e-3, atol=1e-3)


class Step(nn.Module):
    def forward(self, weights, gradients, rate):
        torch._foreach_add_(weights, gradients, alpha=0.5)
        return torch.cond(rate > 0, lambda x: x.sum() * 2, lambda x: x.max(), (weights[0] * rate.item(),))


def test_variants_batches_and_branches(device, tmp_path):
    def arguments(size, offset, rate):
        lists = [[torch.randn(size + offset, device=device)[offset:] for _ in range(3)] for _ in range(2)]
        return *lists, torch.tensor(rate, device=device)

    model, sizes = Step(), [{0: Dim("size", min=3)}] * 3
    run = export(tmp_path, model, arguments(64, 0, 1.0), (sizes, sizes, None))
    for settings in (64, 0, 2.0), (64, 1, -1.0), (1001, 0, 1.0):
        weights, *rest = arguments(*settings)
        expected = [x.clone() for x in weights]
        torch.testing.assert_close(run(weights, *rest), model(expected, *rest), rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(weights, expected)


def test_another_gpu_is_refused(device, tmp_path, monkeypatch):
    export(tmp_path, nn.ReLU(), (torch.ones(3, device=device),))
    monkeypatch.setattr(gpu, "features", lambda: ["sm_10"])
    with pytest.raises(ProcessorError, match=r"needs sm_\d+"):
        stridewise_deploy.load(tmp_path / "model.stridewise")


@pytest.mark.gpu
def test_loading_needs_no_compiler(tmp_path):
    model = nn.Sequential(nn.Linear(64, 64), nn.GELU()).to("cuda", torch.bfloat16)
    export(tmp_path, model, (x := torch.ones(40, 64, device="cuda", dtype=torch.bfloat16),))
    script = (
        "import sys; sys.modules.update(triton=None, numba=None, stridewise_ir=None)\n"
        "import torch, stridewise_deploy\n"
        "print(stridewise_deploy.load(sys.argv[1])(torch.ones(40, 64).bfloat16()).float().sum().item())"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "model.stridewise"])
    assert float(printed) == pytest.approx(model(x).float().sum().item(), rel=0.01)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_bags(mode, tmp_path):
    model = nn.EmbeddingBag(50, 16, mode=mode, padding_idx=3).cuda().requires_grad_(False)
    args = torch.randint(50, (300,), device="cuda"), torch.tensor([0, 0, 7, 290], device="cuda")
    agree(export(tmp_path, model, args), model, *args)
