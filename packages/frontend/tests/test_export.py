"""An exported file gives what the module gives."""

import io
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops import scan
from torch.export import Dim
from torch.utils._pytree import tree_map, tree_map_only

import stridewise
import stridewise_deploy
from stridewise_deploy import InputError


class Function(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args):
        return self.function(self, *args)


@pytest.fixture
def export(tmp_path):
    def exported(module, args, dynamic=None, kwargs=None, **options):
        if dynamic and isinstance(module, Function):
            dynamic = (dynamic,)
        program = torch.export.export(module, args, kwargs, dynamic_shapes=dynamic)
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.stridewise"
        stridewise.export(program, path, **options)
        run = stridewise_deploy.load(path)
        run.path = path
        return run

    torch.manual_seed(0)
    with torch.no_grad():
        yield exported


def as_tensor(x):
    if isinstance(x, np.ndarray) and x.dtype.name == "bfloat16":
        return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(x) if isinstance(x, np.ndarray) else x


def agree(run, module, *args, **tolerances):
    actual = run(*tree_map_only(torch.Tensor, torch.clone, args))
    torch.testing.assert_close(tree_map(as_tensor, actual), module(*args), **tolerances)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.qkv, self.norm = nn.Embedding(50, 64), nn.Linear(64, 192), nn.LayerNorm(64)
        self.head = nn.Linear(64, 50, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids, mask):
        x = self.embed(ids)
        q, k, v = self.qkv(x).unflatten(2, (3, 4, 16)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(q, k, v, mask[:, None, None]).transpose(1, 2).flatten(2)
        return {"logits": self.head(self.norm(x)) / 8, "more": [x.mean(1), (ids.shape[1], None)]}


def tokens(batch, length):
    return torch.randint(50, (batch, length)), torch.arange(length) < torch.randint(1, length + 1, (batch, 1))


def test_dynamic_sizes_and_nested_results(export):
    model, sizes = Encoder(), {0: Dim("batch", max=64), 1: Dim("length", max=300)}
    run = export(model, tokens(2, 16), (sizes, sizes))
    for size in (1, 1), (1, 11), (5, 1), (7, 45), (64, 300):
        agree(run, model, *tokens(*size))
    ids, mask = (x.numpy() for x in tokens(3, 8))
    np.testing.assert_array_equal(run(mask=mask, ids=ids)["logits"], run(np.asfortranarray(ids), mask)["logits"])
    with pytest.raises(InputError, match=r"mask.shape\[1\] is 7, but must be length, which is 8"):
        run(ids, mask[:, :7])
    with pytest.raises(IndexError, match=r"self.embed\(ids\)"):
        run(ids + 50, mask)

    script = (
        "import sys; sys.modules.update(torch=None, numba=None, llvmlite=None, sympy=None, stridewise_ir=None)\n"
        "import numpy as np, stridewise_deploy\n"
        "print(stridewise_deploy.load(sys.argv[1])(np.ones((1, 2), np.int64), np.ones((1, 2), bool))['logits'].sum())"
    )
    printed = subprocess.run([sys.executable, "-c", script, run.path], capture_output=True, text=True, check=True)
    expected = model(torch.ones(1, 2, dtype=torch.int64), torch.ones(1, 2, dtype=torch.bool))["logits"].sum()
    assert float(printed.stdout) == pytest.approx(float(expected), rel=1e-4)


def test_convolutions_that_the_library_would_get(export):
    model = nn.Sequential(
        nn.Conv2d(3, 16, 5, padding=2),
        nn.BatchNorm2d(16),
        nn.Conv2d(16, 16, 3, groups=2),
        nn.ConvTranspose2d(16, 6, 4, stride=2),
    ).eval()
    model[1].running_var.uniform_(1, 2)
    image = torch.randn(2, 3, 12, 12).to(memory_format=torch.channels_last)
    run = export(model, (image,), ({0: Dim("batch")},))
    agree(run, model, image)
    agree(run, model, torch.randn(1, 3, 12, 12))


def test_a_view_whose_copy_export_left_out(export):
    model = Function(lambda _, x: nn.functional.group_norm(x, 2).contiguous().view(-1) + 1)
    image = torch.randn(2, 4, 3, 5).to(memory_format=torch.channels_last)
    agree(export(model, (image,)), model, image)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_other_dtypes(export, dtype):
    model, x = nn.Linear(96, 40).to(dtype), torch.randn(50, 96, dtype=dtype)
    run = export(model, (x,))
    agree(run, model, x)
    assert run(run(x).repeat(3, 1)[:, :96]).shape == (50, 40)


def test_a_size_of_one_that_changes_the_meaning(export):
    """Export has assumed that the size is at least 2, and the slice then of 2."""
    model = Function(lambda _, x: x[:, :2].sum(1) + x.squeeze(0).ndim * 0 + x.squeeze(0).sum(0).sum())
    run = export(model, (torch.randn(3, 5),), ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},))
    for shape in (4, 3), (1, 6), (2, 1), (1, 1):
        agree(run, model, torch.randn(shape))


def test_the_guards_of_export_hold(export):
    model = Function(lambda _, x: x + 1 if x.shape[0] % 3 else x - 1)
    run = export(model, (torch.randn(4),), ({0: Dim.DYNAMIC},))
    agree(run, model, torch.randn(8))
    with pytest.raises(InputError, match="% 3"):
        run(torch.randn(9))


def test_derived_sizes_integers_and_constants(export):
    model, half = Function(lambda _, x, y, n, how: x[::2] * y + n if how == "add" else x), Dim("half", min=3, max=50)
    run = export(model, (torch.randn(8), torch.randn(4), 5, "add"), ({0: 2 * half}, {0: half}, Dim.DYNAMIC, None))
    for n in 0, 1, 77:
        agree(run, model, torch.randn(12), torch.randn(6), n, "add")
    with pytest.raises(InputError, match="is 13, but must be from 6 to 100, in steps of 2"):
        run(torch.randn(13), torch.randn(6), 2, "add")
    with pytest.raises(InputError, match="constant 'add', and is 'sub'"):
        run(torch.randn(12), torch.randn(6), 2, "sub")


def test_examples_add_sizes(export):
    model = Function(lambda _, past, x: torch.cat([past, x]).cumsum(0))
    args, dynamic = (torch.randn(3), torch.randn(2)), ({0: Dim("past")}, None)
    with pytest.raises(InputError, match="is 0, but must be at least 1"):
        export(model, args, dynamic)(torch.randn(0), args[1])
    run = export(model, args, dynamic, examples=[(torch.randn(0), args[1])])
    for length in 0, 1, 9:
        agree(run, model, torch.randn(length), args[1])
    with pytest.raises(ValueError, match=r"sizes \[3\], which do not fit"):
        export(model, args, dynamic, examples=[(args[0], args[0])])


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.keys = nn.Buffer(torch.zeros(1000, 64), persistent=False)
        self.length = nn.Buffer(torch.tensor(2))

    @torch.no_grad()
    def forward(self, x):
        self.keys.index_copy_(0, self.length + torch.arange(x.shape[0]), x)
        self.length += x.shape[0]
        return self.keys.sum(0), self.keys[:4]


@pytest.mark.parametrize("form", ["as exported", "decomposed and saved"])
def test_buffers_persist(tmp_path, form):
    model, path = Cache(), tmp_path / "cache.stridewise"
    program = torch.export.export(model, (torch.randn(3, 64),), dynamic_shapes=({0: Dim("count", max=100)},))
    if form != "as exported":
        torch.export.save(program.run_decompositions(), saved := io.BytesIO())
        program = torch.export.load(saved)
    stridewise.export(program, path)
    assert path.stat().st_size < model.keys.nbytes  # zeros are not stored
    run = stridewise_deploy.load(path)
    first = run(np.zeros((1, 64), np.float32))[1]
    run.reset()
    for count in 1, 5:
        agree(run, model, torch.randn(count, 64))
    assert run.state["length"] == 8
    assert not first.any()


def test_a_functional_graph_reads_before_it_writes(tmp_path):
    def delay(self, x):
        oldest = self.old.clone()
        self.old.copy_(self.new)
        self.new.copy_(x)
        return oldest, self.old

    model, x = Function(delay, new=nn.Buffer(torch.ones(3)), old=nn.Buffer(torch.zeros(3))), torch.randn(3)
    stridewise.export(torch.export.export(model, (x,)).run_decompositions(), tmp_path / "delay.stridewise")
    run = stridewise_deploy.load(tmp_path / "delay.stridewise")
    for turn in range(3):
        agree(run, model, x + turn)


def test_a_lazily_negated_argument_is_refused(export):
    run = export(nn.ReLU(), (torch.ones(3),))
    with pytest.raises(InputError, match="resolve_neg"):
        run(torch.full((3,), 1j).conj().imag)


def test_arguments_that_are_written(export):
    run = export(Function(lambda _, x, y: x.add_(y) * 2), (torch.zeros(3, 4), torch.ones(3, 4)))
    x, y = np.zeros((4, 3), np.float32).T, np.ones((3, 4), np.float32)
    assert (run(x, y) == 2).all()
    assert (x == 1).all()
    with pytest.raises(InputError, match="shares memory"):
        run(y, y)
    with pytest.raises(InputError, match="read-only"):
        run(np.broadcast_to(y, y.shape), x)


def test_as_strided_sees_only_the_elements(export):
    def reading(weight, *start):
        return Function(lambda self, x: self.weight.as_strided((2, 2), (1, 2), *start) + x, weight=nn.Buffer(weight))

    memory, x = torch.arange(20.0), torch.randn(2)
    for model in reading(memory[8:]), reading(memory[:8], 3):
        agree(export(model, (x,)), model, x)
    for model in reading(memory[8:], 1), reading(memory[::2]), Function(lambda _, x: x.as_strided((2,), (2,)) + 1):
        with pytest.raises(stridewise.ExportError, match=r"memory around a slice, so clone it: aten\.as_strided"):
            export(model, (memory[:4:2],))


def test_arguments_that_were_named_stay_named(export):
    """Export does not record their positions."""

    class Difference(nn.Module):
        def forward(self, x, y, z):
            return x + y - z

    x, y, z = torch.randn(3, 4)
    run = export(Difference(), (x,), kwargs={"z": z, "y": y})
    torch.testing.assert_close(as_tensor(run(y=y, x=x, z=z)), x + y - z)
    with pytest.raises(TypeError, match=r"takes the arguments \(x, \*, z, y\), but 3 were given by position"):
        run(x, y, z)


def test_quantised_weights_stay_small(export):
    def forward(self, x):
        codes = torch.stack((self.packed & 15, self.packed >> 4), -1).flatten(2)
        return F.linear(x, ((codes.float() - 8) * self.scale).flatten(1))

    packed = nn.Buffer(torch.randint(256, (1024, 16, 32), dtype=torch.uint8))
    model = Function(forward, packed=packed, scale=nn.Buffer(torch.rand(1024, 16, 1) / 99))
    run = export(model, (torch.randn(2, 1024),), ({0: Dim("rows")},))
    for rows in 1, 100:
        agree(run, model, torch.randn(rows, 1024), rtol=1e-4, atol=1e-4)
    assert run.path.stat().st_size < 1.5 * packed.nbytes


@pytest.mark.parametrize("rows", [(64, 1), (2, 200)])
def test_plans_share_their_weights(export, rows):
    model = nn.Linear(512, 512)
    first, second = (torch.randn(count, 512) for count in rows)
    run = export(model, (first,), ({0: Dim("rows")},), examples=[(second,)])
    for x in first, second:
        agree(run, model, x)
    assert run.path.stat().st_size < 1.5 * model.weight.nbytes


def test_sizes_that_depend_on_data(export):
    def forward(_, x, n):
        count = n.item()
        torch._check(count >= 0)
        torch._check(count <= x.shape[0])
        return x[:count].exp(), x.topk(3)

    model, x = Function(forward), torch.randn(9)
    run = export(model, (x, torch.tensor(4)))
    for count in 0, 7:
        agree(
            run, lambda *args: tree_map(lambda x: x, (model(*args)[0], tuple(model(*args)[1]))), x, torch.tensor(count)
        )
    with pytest.raises(RuntimeError, match="= 10"):
        run(x, torch.tensor(10))


def test_branches_and_loops(export):
    def forward(self, x, turns):
        def turn(n, y):
            return n + 1, torch.cond(y.sum() > 0, lambda y: self.layer(y).tanh(), lambda y: y + 1, (y,))

        n, y = torch.while_loop(lambda n, _: n < turns, turn, (torch.tensor(0), x))
        return n, *scan(lambda total, row: (total + row, total * row), y[0] * 2, y)

    model = Function(forward, layer=nn.Linear(48, 48))
    run = export(model, (torch.randn(20, 48), torch.tensor(2)), ({0: Dim("rows")}, None))
    for rows, turns in (3, 0), (30, 5):
        x = torch.randn(rows, 48) - 1.5
        y = x
        for _ in range(turns):
            y = model.layer(y).tanh() if y.sum() > 0 else y + 1
        totals = y[0] * 2 + y.cumsum(0)
        expected = torch.tensor(turns), totals[-1], (totals - y) * y
        agree(run, lambda *_, expected=expected: expected, x, torch.tensor(turns), atol=1e-4, rtol=1e-4)


def test_random_numbers(export):
    run, x = export(Function(lambda _, x: x + torch.rand_like(x)), (torch.zeros(4000),)), torch.zeros(4000)
    assert abs(np.corrcoef(run(x), run(x))[0, 1]) < 0.1
    assert run(x).mean() == pytest.approx(0.5, abs=0.03)
    np.testing.assert_array_equal(*(stridewise_deploy.load(run.path, seed=1)(x) for _ in range(2)))


def test_what_needs_torch_is_refused_and_the_old_file_stays(tmp_path):
    def forward(_, x):
        return torch.fft.rfft(x).abs()

    path = tmp_path / "model.stridewise"
    path.write_bytes(b"old")
    with pytest.raises(stridewise.ExportError, match=r"fft.* at .*test_export.py:\d+: return torch.fft.rfft"):
        stridewise.export(torch.export.export(Function(forward), (torch.randn(8),)), path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_bad_arguments(tmp_path):
    model, path = nn.ReLU(), tmp_path / "model.stridewise"
    program = torch.export.export(model, (torch.randn(8),))
    with pytest.raises(TypeError, match="not a ReLU"):
        stridewise.export(model, path)
    with pytest.raises(ValueError, match=r"avx2, arm, but is \['avx3'\]"):
        stridewise.export(program, path, processors=["avx3"])
    with pytest.raises(FileNotFoundError, match="its folder does not exist"):
        stridewise.export(program, tmp_path / "missing" / "model.stridewise")
    with pytest.raises(stridewise.ExportError, match="complex64"):
        stridewise.export(torch.export.export(nn.Identity(), (torch.randn(8, dtype=torch.complex64),)), path)
    with pytest.raises(stridewise.ExportError, match="shape or strides of an input"):
        stridewise.export(torch.export.export(Function(lambda _, x: x.t_() + 1), (torch.randn(3, 3),)), path)
    assert not list(tmp_path.iterdir())
