"""The fast variants and the tilings that autotuning may pick, on sizes near the edges of tiles."""

from dataclasses import replace
from unittest.mock import patch

from hypothesis import example, given
from hypothesis import strategies as st

from stridewise_codegen_triton import launches, tuning, variants
from stridewise_codegen_triton.tiling import neighbours
from stridewise_ir import Axis, DType, Op, Reduce, Scan, Symbol, apply, ceil_div
from triton_checks import check, kernel_of, noise, on_each_device, read, write

F32 = DType.FLOAT32
FORMS = "pointwise", "transposed", "strided", "rows", "softmax", "scan", "columns", "column scan", "carried"
lengths = st.builds(
    lambda unit, count, rest: max(unit * count + rest, 1),
    st.sampled_from([8, 32, 128, 256, 1024, 8192]),
    st.integers(1, 3),
    st.one_of(st.just(0), st.integers(-8, 8)),
)


def build(form, rows, length, dtype, gap, shift, numbers):
    """Reads rows that are `gap` apart, from `shift` on."""
    i, j = Axis(0, rows), Axis(1, length)
    block = Axis(2, ceil_div(rows, 4))
    if form == "carried":
        i = Axis(0, 4)
    row = block * 4 + i if form == "carried" else i
    along, down = row * (length + gap) + j, j * (rows + gap) + i
    at = {"transposed": down, "columns": down, "column scan": down, "strided": 2 * along}.get(form, along)
    x = read(0, at + shift, dtype).to(F32)
    out = j * rows + i if form == "column scan" else row * length + j
    if form in ("pointwise", "transposed", "strided"):
        return kernel_of([i, j], [], [write(1, out, (x + read(2, i)).to(dtype))], numbers)
    top = Reduce(Op.MAXIMUM, (j,), x)
    if form == "softmax":
        top = Reduce(Op.ADD, (j,), apply(Op.EXP, x - top))
    value = Scan(Op.MAXIMUM, (j,), x) if "scan" in form else x - top
    stores = [write(1, out, value.to(dtype)), write(2, row, top)]
    if form == "carried":
        stores.append(write(3, block * length + j, Reduce(Op.ADD, (i,), value)))
        return kernel_of([block], [j], stores, numbers, serial=i, limit=rows - block * 4)
    return kernel_of([i], [j], stores, numbers)


@on_each_device
@given(
    form=st.sampled_from(FORMS),
    rows=st.sampled_from([1, 2, 5, 8, 17, 64]),
    length=lengths,
    dtype=st.sampled_from([F32, DType.BFLOAT16]),
    gap=st.sampled_from([0, 0, 1, 7, 8]),
    shift=st.sampled_from([0, 0, 1, 8]),
    dynamic=st.booleans(),
    choice=st.one_of(st.just(0), st.integers(0, 20)),
)
@example(form="pointwise", rows=8, length=1031, dtype=DType.BFLOAT16, gap=1, shift=0, dynamic=False, choice=0)
@example(form="pointwise", rows=1, length=2049, dtype=F32, gap=0, shift=0, dynamic=False, choice=0)
def test_sizes(device, form, rows, length, dtype, gap, shift, dynamic, choice):
    def retiled(nest, multiprocessors):
        first, *rest = variants.variants_of(nest, multiprocessors)
        tilings = neighbours(nest, first.tiling)
        return [replace(first, tiling=tilings[choice % len(tilings)]), *rest]

    rows = min(rows, max(40_000 // length, 1))
    numbers = (Symbol("rows", 0, None, rows), Symbol("length", 0, None, length)) if dynamic else ()
    kernel = build(form, *(numbers or (rows, length)), dtype, gap, shift, numbers)
    arrays = [noise(2 * (rows + gap) * (length + gap) + shift, dtype), noise(rows * length, dtype, 1), noise(rows)]
    arrays += [noise(ceil_div(rows, 4) * length)] * (form == "carried")
    with patch.object(tuning, "FEWEST_FOR_VECTORS", 0), patch.object(launches, "variants_of", retiled):
        check(kernel, device, [*arrays, *(rows, length) * dynamic], offsets=(0, 1))
