"""Whole programs. Most are lines drawn at random, and some begin with a pattern that chance would seldom make."""

import contextlib
import random

import torch

from .attention import LENGTHS, flexible, scaled_dot_product, written_out
from .builder import CALLS, Builder, Kind, Unsuitable, Value
from .lines import WRITERS, assign, binary, number, update, use_then_write, write_through_view
from .program import Program

SATURATED = ".clamp(-1e5, 1e5)"
"""Above every sum of small whole numbers, and below every sum that the outlier enters. Both are then exact."""


def random_program(source: random.Random, device: str) -> Program:
    [theme] = source.choices(list(THEMES), list(THEMES.values()))
    while True:
        b = Builder(source, device)
        with contextlib.suppress(Unsuitable):
            theme(b)
            if b.lines:
                return b.finish()


def grow(b: Builder, count: int, writers=WRITERS) -> None:
    length = len(b.lines) + count
    for _ in range(5 * count):
        with contextlib.suppress(Unsuitable):
            b.one_of(*writers)(b)
        if len(b.lines) >= length:
            break


def anything(b: Builder, favourites=()) -> None:
    """Half of the lines are `favourites`, if there are any."""
    b.new_input(b.first_shapes(), torch.float32 if b.trains else None)
    most = 7 if b.varies or b.trains or favourites else 14  # these take long to trace
    grow(b, b.random.randint(2, most), WRITERS + list(favourites) * (len(WRITERS) // max(len(favourites), 1)))


def shared_storage(b: Builder) -> None:
    b.shares = True
    anything(b, [update, update, assign, binary, write_through_view])


def changing_floats(b: Builder) -> None:
    b.dynamic = b.one_of(False, None, None, True)
    anything(b, [number])


def written_buffers(b: Builder) -> None:
    b.trains = True
    anything(b, [use_then_write])


def chain_of_views(b: Builder) -> None:
    b.dynamic, b.trains = b.one_of(True, True, None, False), False
    dimensions = [b.any_sizes([n]) for n in b.random.sample([6, 14, 22, 30, 37, 50, 64], 3)]
    first = x = b.new_input(list(zip(*dimensions)), b.one_of(torch.float32, torch.int32))
    for _ in range(b.random.randint(4, 10)):
        order, dim = b.one_of((2, 0, 1), (1, 2, 0), (1, 0, 2), (0, 2, 1), (2, 1, 0)), b.random.randrange(3)
        shape = b.one_of(f"{first}.shape", f"{first}.shape", f"{first}.shape[::-1]")
        move = b.one_of(*[""] * 6, f".flip({dim})", f".roll(3, {dim})")
        x = b.define(f"{x}.permute{order}{move}.reshape({shape}) + 1")


def attention(b: Builder) -> None:
    kind = b.one_of(scaled_dot_product, scaled_dot_product, written_out, written_out, flexible)
    kind(b)
    if not (kind is flexible and b.trains):  # torch's saves its operands, so they may not be written as the model's may
        grow(b, b.one_of(0, 1, 2))


def _product(b: Builder, form: str, *shapes) -> None:
    """`form` takes operands of these shapes. Of whole numbers, with one outlier or none, its result is exact."""
    values = b.one_of("whole", "outlier", "outlier", "fine")
    dtype = b.one_of(*[torch.float32] * 6, torch.float64, torch.bfloat16 if values == "fine" else torch.float32)
    dtype = torch.float32 if b.trains else dtype
    kinds = ["fine" if values == "fine" else "whole"] * len(shapes)
    kinds[b.one_of(0, 0, 1)] = values
    text = form.format(*(b.new_input(shape, dtype, kind) for shape, kind in zip(shapes, kinds)))
    b.define(text + (SATURATED if values == "outlier" else ""), Kind.ROUNDED if values == "fine" else Kind.EXACT)
    grow(b, b.one_of(0, 1, 2, 3))


def large_matmul(b: Builder) -> None:
    b.dynamic = b.one_of(False, False, False, None, b.dynamic)
    rows, depth, columns = b.any_sizes(LENGTHS), b.one_of(*LENGTHS, 700, 1300), b.one_of(*LENGTHS, 1000)
    lead = b.one_of((), (), (), (3,), (70,), (2, 3))
    left = [(*lead, m, depth) for m in rows]
    if b.chance(0.5):
        _product(b, "({} @ {})", left, [(*b.one_of(lead, lead, ()), depth, columns)] * CALLS)
    else:
        _product(b, "F.linear({}, {}, {})", left, [(columns, depth)] * CALLS, [(columns,)] * CALLS)


def _packed_fields(b: Builder, columns: int, depth: int, dtype: torch.dtype) -> str:
    """A matrix of small numbers, which narrow data holds in one of several ways."""

    def stored(kind: torch.dtype, *shape: int) -> Value:
        limits = torch.iinfo(kind)
        return b.new_input([shape] * CALLS, kind, "indices", [(limits.min, limits.max)] * CALLS)

    match b.one_of("bytes", "float8", "nibbles", "nibbles", "signed", "across", "halves", "words", "codebook"):
        case "bytes":
            return str(stored(torch.int8, columns, depth))
        case "float8":
            return f"({stored(torch.int8, columns, depth)} // 2).to(torch.{b.one_of('float8_e4m3fn', 'float8_e5m2')})"
        case "signed":
            w = stored(torch.int8, columns, depth // 2)
            return f"torch.stack(({w} << 4 >> 4, {w} >> 4), -1).flatten(1)"
        case "across":
            w = stored(torch.uint8, columns // 2, depth)
            return f"torch.stack(({w} >> 4, {w} & 15), 1).flatten(0, 1)"
        case "halves":
            w = stored(torch.uint8, columns, *b.one_of((depth // 16, 8), (1, depth // 2)))
            return f"torch.cat(({w} & 15, {w} >> 4), -1).flatten(1)"
        case "words":
            w, bits = stored(torch.int32, columns, depth // 8), b.one_of(2, 3, 4, 4)
            shifts = f"torch.arange(0, {8 * bits}, {bits}, dtype=torch.int32, device={w}.device)"
            return f"({w}[..., None] >> {shifts} & {2**bits - 1}).flatten(1)"
        case packing:
            w = stored(torch.uint8, columns, depth // 2)
            fields = f"torch.stack(({w} & 15, {w} >> 4), -1).flatten(1)"
            return (
                f"{b.new_input([(16,)] * CALLS, dtype, 'whole')}[{fields}.long()]" if packing == "codebook" else fields
            )


def computed_weights(b: Builder) -> None:
    """Products of one input with weights that are unpacked and scaled on the way in."""
    b.dynamic = b.one_of(False, False, False, None, None, b.dynamic)
    dtype = torch.float32 if b.trains else b.one_of(*[torch.float32] * 4, torch.bfloat16, torch.float16)
    groups, group = b.one_of(1, 2, 3, 9), b.one_of(16, 32, 48, 64, 128)
    depth, width = groups * group, b.one_of(2, 8, 22, 40, 136)
    x = b.new_input([(m, depth) for m in b.any_sizes([1, 1, 1, 2, 3, 8, 13, 30, 70])], dtype, "whole")
    for _ in range(b.one_of(1, 1, 2, 3)):
        columns = width * b.one_of(1, 1, 2, 3)
        shapes = [b.one_of((columns, groups, 1), (columns, groups, 1), (columns, 1, 1), (1, 1, 1))] * CALLS
        zero = b.one_of(0, 8, b.new_input(shapes, dtype, "whole", learns=False))
        scale = b.new_input(shapes, dtype, "whole", learns=False)
        fields = f"{_packed_fields(b, columns, depth, dtype)}.to({dtype}).unflatten(1, ({groups}, {group}))"
        weight = f"(({fields} - {zero}) * ({scale} / 256)).flatten(1)"
        form = b.one_of(f"F.linear({x}, {weight})", f"F.linear({x}, {weight})", f"{weight} @ {x}.t()")
        b.define(form, Kind.EXACT if dtype == torch.float32 else Kind.ROUNDED)
    grow(b, b.one_of(0, 1, 2, 3))


def large_convolution(b: Builder) -> None:
    b.dynamic = b.one_of(False, False, False, None, b.dynamic)
    if b.chance(0.5):  # as Winograd's algorithm likes it
        channels, filters, groups = b.one_of(32, 48, 64, 128), b.one_of(32, 40, 64, 100), 1
        taps, stride, dilation = (3, 3), 1, 1
    else:
        groups = b.one_of(1, 1, 1, 2, 4, 24)
        channels, filters = (1, b.one_of(1, 1, 2)) if groups == 24 else (b.one_of(3, 8, 20, 64), b.one_of(4, 8, 33))
        taps = b.one_of((1, 1), (3, 3), (3, 3), (5, 5), (7, 7), (1, 3), (2, 2), (3,), (5,))
        stride, dilation = b.one_of(1, 1, 2, 3), b.one_of(1, 1, 2)
    sides = [b.any_sizes([7, 8, 13, 14, 21, 28, 40]) for _ in taps]
    images = [(n, channels * groups, *side) for n, *side in zip(b.any_sizes([1, 2, 3]), *sides)]
    weights, bias = [(filters * groups, channels, *taps)] * CALLS, [(filters * groups,)] * CALLS
    padding = b.one_of(0, 1, 1, 2)
    settings = f"{stride}, {padding}, {dilation}, {groups}"
    name = f"F.conv{len(taps)}d"
    if b.chance(0.3):
        name, weights = f"F.conv_transpose{len(taps)}d", [(channels * groups, filters, *taps)] * CALLS
        settings = f"{stride}, {padding}, {b.one_of(0, max(stride, dilation) - 1)}, {groups}, {dilation}"
    if b.chance(0.5):
        _product(b, f"{name}({{}}, {{}}, {{}}, {settings})", images, weights, bias)
    else:
        _product(b, f"{name}({{}}, {{}}, None, {settings})", images, weights)


THEMES = {
    anything: 59,
    shared_storage: 10,
    changing_floats: 7,
    written_buffers: 5,
    chain_of_views: 2,
    attention: 10,
    large_matmul: 5,
    computed_weights: 5,
    large_convolution: 6,
}
