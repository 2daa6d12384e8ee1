"""Scheduling never changes what a program computes, on machines whose traits make every rewrite fire."""

from hypothesis import given
from hypothesis import strategies as st

from stridewise_ir import Blocked, Op, Placement, Symbol, Traits, apply, dense_strides, product
from tensor_programs import Machine, Tape, narrow, permute, reshape

N, M = Symbol("n", 2, None, 12), Symbol("m", 2, None, 40)
SHAPES = [(12, 40), (70, 10), (4, 6, 20), (2, 3, 4, 5), (11, 11), (130,), (N, 40), (N, M), (N, 2, M), (1, 36)]
TRAITS = [
    Traits(),
    Traits(rows_to_fill=64, columns_to_fill=256, least_block=4, carried_blocks=3, block_steps=64, shortest_run=8),
    Traits(rows_to_fill=8, columns_to_fill=512, least_block=4, shortest_stretch=8, longest_cached_column=0),
    Traits(rows_to_fill=64, columns_to_fill=256, least_block=4, carried_blocks=2, launch_bytes=0, largest_planned=256),
    Traits(
        rows_to_fill=4,
        columns_to_fill=4,
        least_block=2,
        carried_blocks=2,
        longest_cached_row=48,
        work_per_byte=0.1,
    ),
]
PLACEMENTS = [
    Placement(),
    Placement(as_sum=True),
    Placement(generated=True, layout=Blocked((0, 2, 1), 2, 8)),
    Placement(generated=True, evaluations=(0, 1)),
    Placement(generated=True, evaluations=(1, 1), shares=True),
    Placement(generated=True, evaluations=(3, 1), shares=True),
]
BINARY = [lambda a, b: a + b, lambda a, b: a * b, lambda a, b: apply(Op.SIN, a - b)]


def fits(a, b):
    return all(x == y or 1 in (x, y) for x, y in zip(a.shape[::-1], b.shape[::-1]))


def computed_weight(t, random, depth, width):
    stored = permute(t.input(width, depth), (1, 0)) if random.random() < 0.5 else t.input(depth, width)
    match random.choice("psgh"):
        case "s":
            return t.map(lambda w, scale: w * scale, stored, t.input(width))
        case "g" if isinstance(depth, int) and depth % 2 == 0:
            grouped = t.map(lambda w, scale: w * scale, t.input(depth // 2, 2, width), t.input(depth // 2, 1, width))
            return reshape(grouped, (depth, width))
        case "h":
            return t.shift(stored, random.randrange(2), 1)
    return stored


def step(t, random, values):
    x = random.choice(values[-3:] if random.random() < 0.6 else values)
    rank = len(x.shape)
    dim = random.randrange(rank)
    match random.choice("uubbbbrrrpnvvshammqg"):
        case "u":
            return t.map(lambda x: apply(Op.TANH, x), x)
        case "b":
            return t.map(random.choice(BINARY), x, random.choice([y for y in values if fits(x, y)]))
        case "r":
            dims = sorted(random.sample(range(rank), random.choice([1, 1, random.randint(1, rank)])))
            return t.map(
                lambda x: x * 0.1, t.reduce(random.choice([Op.ADD, Op.MAXIMUM, Op.SQUARED_DEVIATIONS]), x, *dims)
            )
        case "p":
            return permute(x, random.sample(range(rank), rank))
        case "n" if isinstance(x.shape[dim], int) and x.shape[dim] > 1:
            return narrow(x, dim, random.randint(0, 1), x.shape[dim] // 2, random.randint(1, 2))
        case "v":
            x = x if x.strides == dense_strides(x.shape) else t.map(lambda x: x, x)
            merged = (*x.shape[:dim], product(x.shape[dim : dim + 2]), *x.shape[dim + 2 :])
            return reshape(x, random.choice([merged, *(s for s in SHAPES if product(s) == product(x.shape))]))
        case "s":
            return t.scan(random.choice([Op.ADD, Op.MAXIMUM]), t.map(lambda x: x * 0.1, x), dim)
        case "h":
            return t.shift(x, dim, random.choice([-2, 1]))
        case "a":
            copy = t.map(lambda x: x, x)
            t.assign(narrow(copy, dim, 0, 1), t.map(lambda x: x + 1, narrow(x, dim, x.shape[dim] - 1, 1)))
            return copy
        case "m" if rank == 2:
            return t.map(lambda x: x * 0.1, t.matmul(x, t.input(x.shape[1], x.shape[1])))
        case "q" if rank == 2:
            return t.map(lambda x: x * 0.1, t.matmul(x, computed_weight(t, random, x.shape[1], x.shape[1])))
        case "g" if rank == 2:
            widths = [random.choice([x.shape[1], 2 * x.shape[1], 6]) for _ in range(3)]
            values += [t.map(lambda x: x * 0.1, t.matmul(x, computed_weight(t, random, x.shape[1], n))) for n in widths]
            return t.map(random.choice(BINARY), *values[-2:]) if widths[1] == widths[2] else values[-2]
    return x


@given(st.randoms(use_true_random=True))
def test_scheduled_programs_agree_with_unscheduled_ones(random):
    t = Tape()
    shape = random.choice(SHAPES)
    inputs = [t.input(*shape), t.input(*shape)]
    values = [*inputs, t.input(shape[-1])]
    for _ in range(random.randint(2, 16)):
        values.append(step(t, random, values))
    computed = [x for x in values if x.buffer not in t.inputs]
    outputs = random.sample(computed, min(len(computed), random.randint(0, 3)))
    for target in inputs:
        sources = [x for x in computed if x.shape == shape]
        if sources and random.random() < 0.3:
            t.assign(target, random.choice(sources))
    machine = Machine(random.choice(TRAITS), random.choice(PLACEMENTS))
    sizes = {N: random.randint(2, 20), M: random.randint(2, 50)}
    t.check(
        *outputs, *computed[-1:], machine=machine, sizes=sizes, frozen=range(2, random.choice([2, 3, len(t.inputs)]))
    )
