from textwrap import dedent

import pytest

from stridewise_ir import Call, DType, Free, Op, Placement, Symbol, Traits, apply
from stridewise_schedule import footprint, sharing
from tensor_programs import Machine, Tape, launches, narrow, permute, reshape


def exp(x):
    return apply(Op.EXP, x)


def softmax(t, x, dim):
    e = t.map(lambda x, top: exp(x - top), x, t.reduce(Op.MAXIMUM, x, dim))
    return t.map(lambda e, total: e / total, e, t.reduce(Op.ADD, e, dim))


def normalise(t, x, *dims):
    scale = t.map(lambda spread: apply(Op.RSQRT, spread + 1), t.reduce(Op.SQUARED_DEVIATIONS, x, *dims))
    return t.map(lambda x, mean, scale: (x - mean) * scale, x, t.mean(x, *dims), scale)


def test_softmax_is_one_kernel():
    t = Tape()
    [launch] = launches(t.check(softmax(t, t.input(2, 4, 64), 2)))
    assert str(launch.kernel) == dedent("""\
        kernel(p0: float32, p1: float32):
          for i0 < 8; inner i1 < 64:
            v0 = p0[64*i0 + i1]
            v1 = reduce maximum i1 < 64: v0
            v2 = exp(v0 - v1)
            v3 = reduce add i1 < 64: v2
            p1[64*i0 + i1] = v2 / v3""")


@pytest.mark.parametrize("rows", [40, Symbol("rows", 2, None, 40)])
@pytest.mark.parametrize("length", [3, 96, Symbol("length", 2, None, 96)])
def test_a_norm_between_pointwise_work_is_one_kernel(rows, length):
    t = Tape()
    total = t.map(lambda x, y: x + y, t.input(rows, 6, length), t.input(rows, 6, length))
    normal = normalise(t, reshape(total, (rows * 6, length)), 1)
    assert len(launches(t.check(total, t.map(lambda x, w: x * w, normal, t.input(length))))) == 1


def peak_bytes(program):
    alive, peak = set(), 0
    for step in program.steps:
        alive = alive - set(step.values) if isinstance(step, Free) else alive | set(step.defines)
        peak = max(peak, sum(buffer.nbytes for buffer in alive))
    return peak


def running_sum(t, x):
    total = t.matmul(x, t.input(4, 64))
    for _ in range(30):
        total = t.map(lambda total, term: total + term, total, t.map(exp, t.matmul(x, t.input(4, 64))))
    return total


def one_operand_of_many_results(t, x):
    wide = t.matmul(x, t.input(4, 64))
    scaled = (t.map(lambda x, gain: exp(x * gain), wide, t.input(64)) for _ in range(30))
    return t.map(lambda *parts: sum(parts[1:], parts[0]), *(t.matmul(y, t.input(64, 1)) for y in scaled))


@pytest.mark.parametrize("generated", [False, True])
@pytest.mark.parametrize("function", [running_sum, one_operand_of_many_results])
def test_fusion_keeps_the_peak_of_memory_near_that_of_the_traced_order(function, generated, monkeypatch):
    monkeypatch.setattr(footprint, "_NEGLIGIBLE_BYTES", 0)
    t = Tape()
    program = t.check(function(t, t.input(128, 4)), machine=Machine(placement=Placement(generated=generated)))
    assert peak_bytes(program) <= 4 * 128 * 64 * 4


@pytest.mark.parametrize("rows", [3, Symbol("rows", 2, None, 3)])
@pytest.mark.parametrize("are_dynamic", [False, True])
def test_kernels_that_differ_only_in_sizes_are_shared(rows, are_dynamic, monkeypatch):
    monkeypatch.setattr(sharing, "_MOST_ALIKE", 4)
    t = Tape()
    widths = [Symbol(f"width{n}", 2, None, n) if are_dynamic else n for n in range(20, 32)]
    joined, parts = t.buffer((rows, sum(widths))).whole, [t.input(rows, n) for n in widths]
    for at, part in enumerate(parts):
        t.assign(narrow(joined, 1, sum(widths[:at]), widths[at]), part)
    program = t.check(joined, *(softmax(t, t.input(rows, n), 1) for n in widths))
    assert len({launch.kernel for launch in launches(program)}) <= 2


def test_a_long_chain_of_reshapes_is_cut():
    t = Tape()
    x = t.input(5, 6)
    for _ in range(30):
        x = reshape(t.map(lambda x: x + 1, permute(x, (1, 0))), (5, 6))
    assert 3 <= len(launches(t.check(x))) <= 5


def test_equal_layers_share_a_kernel_and_an_arena():
    t = Tape()
    x = t.input(32, 64)
    for _ in range(6):
        x = normalise(t, t.matmul(x, t.input(64, 64)), 1)
    program = t.check(x)
    assert len({launch.kernel for launch in launches(program)}) == 2
    assert program.arenas["cpu"].size == 2 * 32 * 64 * 4


def test_loops_follow_memory_and_merge():
    t = Tape()
    x = permute(t.input(4, 5, 6), (2, 0, 1))
    [launch] = launches(t.check(t.reduce(Op.ADD, x, 0, 1, 2)))
    assert [axis.extent for axis in launch.kernel.inner] == [120]


def test_pointwise_work_after_a_product_is_its_epilogue():
    t = Tape()
    x = t.input(8, 16)
    gate, up = t.matmul(x, t.input(16, 24)), t.matmul(x, t.input(16, 24))
    program = t.check(t.map(lambda gate, up: exp(gate) * up, gate, up))
    assert [len(launch.kernel.contractions) for launch in launches(program)] == [1, 1]


def test_a_product_that_the_target_declines_is_the_librarys_call():
    t = Tape()
    program = t.check(t.matmul(t.input(3, 4), t.input(4, 5)), machine=Machine(placement=Placement()))
    assert [type(step) for step in program.steps] == [Call, Free]


@pytest.mark.parametrize("length", [50_000, 65_536, Symbol("n", 2, None, 70_000)])
@pytest.mark.parametrize("op", [Op.ADD, Op.MAXIMUM, Op.SQUARED_DEVIATIONS, Op.CENTRE])
def test_a_long_reduction_is_cut_into_blocks(op, length):
    t = Tape()
    first, second = launches(
        t.check(t.reduce(op, t.input(length), 0), sizes={length: 41_111} if length not in (50_000, 65_536) else {})
    )
    assert len(first.kernel.outer) == 1 and not second.kernel.outer


def test_a_long_scan_is_cut_into_blocks():
    t = Tape()
    assert len(launches(t.check(t.scan(Op.ADD, t.input(100_000), 0)))) == 3


@pytest.mark.parametrize("rows", [128, 101, Symbol("rows", 2, None, 90)])
def test_column_sums_ride_along_with_the_rows(rows):
    t = Tape()
    x, grad = t.input(rows, 48), t.input(rows, 48)
    product = t.map(lambda x, g: x * g, x, grad)
    by_row = t.map(lambda g, x, total: g - x * total, grad, x, t.reduce(Op.ADD, product, 1))
    first, second = launches(t.check(by_row, t.reduce(Op.ADD, product, 0), t.reduce(Op.ADD, grad, 0)))
    assert first.kernel.serial is not None
    assert {x.buffer, grad.buffer}.isdisjoint(second.reads)


def test_updates_of_many_tensors_are_one_launch_in_place():
    t = Tape()
    pairs = [(t.input(n, 7), t.input(n, 7)) for n in range(2, 12)]
    for weight, new in [(w, t.map(lambda w, g: w - 0.1 * g, w, g)) for w, g in pairs]:
        t.assign(weight, new)
    program = t.check()
    [launch] = launches(program)
    assert len(launch.rows) == 10 and not program.arenas


def test_an_input_is_not_overwritten_while_another_iteration_needs_it():
    t = Tape()
    x = t.input(30, 30)
    t.assign(x, t.map(lambda x, y: x + y, x, permute(x, (1, 0))))
    assert len(launches(t.check())) == 2


def test_a_variance_takes_no_samples_of_what_its_kernel_overwrites():
    t = Tape()
    x = t.input(64, 40)
    t.assign(x, doubled := t.map(lambda x: x + x, x))
    sampling = Machine(Traits(rows_to_fill=8, columns_to_fill=512, least_block=4, longest_cached_column=0))
    first, _ = launches(t.check(t.reduce(Op.SQUARED_DEVIATIONS, doubled, 0), machine=sampling))
    assert x.buffer in first.writes


def test_a_small_update_of_an_input_copies_nothing():
    t = Tape()
    cache, row = t.input(100, 8), t.input(1, 8)
    updated = t.map(lambda x: x, cache)
    t.assign(narrow(updated, 0, 7, 1), row)
    total = t.reduce(Op.ADD, updated, 1)
    t.assign(cache, updated)
    update, _ = launches(t.check(total))
    assert update.writes == (cache.buffer,) and update.reads == (row.buffer,)


def test_odd_private_rows_are_padded_and_returned_ones_are_not():
    machine = Machine(Traits(row_alignment=64), Placement())
    t = Tape()
    hidden = t.map(exp, t.matmul(t.input(4, 8), t.input(8, 1001)))
    result = t.matmul(hidden, t.input(1001, 3))

    def strides(*outputs, **settings):
        [launch] = launches(t.check(*outputs, machine=machine, **settings))
        return [buffer.strides[0] for buffer in launch.reads + launch.writes]

    assert strides(result) == [1008, 1008]
    assert strides(result, hidden) == [1008, 1001]
    assert strides(result, hidden, saved=[1]) == [1008, 1008]
    assert strides(result, pad_strides=False) == [1001, 1001]


@pytest.mark.parametrize("returned", [0, 1, 2])
@pytest.mark.parametrize("batch", [4, 259])
def test_the_library_gets_sizes_that_are_multiples(returned, batch):
    machine = Machine(Traits(row_alignment=32), Placement(multiple=8))
    t = Tape()
    x, table = t.input(batch, 12), t.input(301, 12)
    logits = t.matmul(x, permute(table, (1, 0)))
    gradient = t.map(exp, logits)
    results = t.matmul(gradient, table), t.matmul(permute(gradient, (1, 0)), x), t.matmul(logits, table)
    program = t.check(*results, *[logits, gradient][:returned], machine=machine)
    views = [view for step in program.steps if isinstance(step, Call) for view in (*step.args, step.kwargs["out"])]
    assert len(views) == 12
    assert all(size % 8 == 0 for view in views for size, stride in zip(view.shape, view.strides) if stride == 1)


TAKES_OPERANDS = Machine(placement=Placement(generated=True, evaluations=(1, 1), shares=True))


def scaled_weight(t, depth, width):
    return t.map(lambda w, scale: w * scale, t.input(depth, width), t.input(width))


@pytest.mark.parametrize(("evaluations", "kernels"), [((0, 0), 2), ((0, 1), 1), ((0, 1000), 2)])
def test_an_operand_is_computed_in_the_product_if_that_is_cheaper(evaluations, kernels):
    t = Tape()
    result = t.matmul(t.input(2, 64), scaled_weight(t, 64, 48))
    machine = Machine(placement=Placement(generated=True, evaluations=evaluations))
    assert len(launches(t.check(result, machine=machine))) == kernels


def test_a_frozen_operand_stays_narrow():
    t = Tape()
    x, rows, columns = t.input(2, 64), t.input(64, 1), t.input(48)
    program = t.check(t.matmul(x, t.map(lambda a, b: a * b, rows, columns)), machine=TAKES_OPERANDS, frozen=[1, 2])
    assert (len(program.setup), len(launches(program))) == (0, 1)


def test_a_gated_pair_of_products_finishes_in_one_epilogue():
    t = Tape()
    x = t.input(2, 64)
    gate, up = (t.matmul(x, scaled_weight(t, 64, 48)) for _ in range(2))
    gated = t.map(lambda a, b: a * b, t.map(lambda a: apply(Op.TANH, a), gate), up)
    first, second = launches(t.check(t.matmul(gated, t.input(48, 64)), machine=TAKES_OPERANDS))
    assert (len(first.kernel.contractions), len(first.writes), len(second.reads)) == (2, 1, 2)


def test_products_of_one_input_and_different_widths_share_a_kernel():
    t = Tape()
    x = t.input(2, 64)
    results = [t.map(lambda a: a + 1, t.matmul(x, scaled_weight(t, 64, width))) for width in (48, 16, 16)]
    [launch] = launches(t.check(*results, machine=TAKES_OPERANDS))
    assert (len(launch.kernel.contractions), launch.kernel.outer[2].extent) == (5, 16)


def test_products_with_one_row_fuse_as_sums():
    t = Tape()
    x = t.input(1, 300)
    gate, up = (t.matmul(x, permute(t.input(24, 300), (1, 0))) for _ in range(2))
    result = t.map(lambda gate, up: exp(gate) * up, gate, up)
    assert len(launches(t.check(result, machine=Machine(placement=Placement(as_sum=True))))) == 1


def test_groups_of_a_few_channels_are_reduced_by_columns():
    t = Tape()
    x = permute(t.input(2, 100, 8, 4), (0, 2, 1, 3))
    normalised = normalise(t, x, 2, 3)
    traits = Traits(least_block=64, columns_to_fill=64, shortest_run=16)
    columns, groups, _ = launches(t.check(normalised, machine=Machine(traits)))
    assert [[axis.extent for axis in x.kernel.inner] for x in (columns, groups)] == [[100], [4]]
    assert columns.kernel.outer[-1].extent == 32

    too_few_columns = Traits(least_block=64, columns_to_fill=4096, shortest_stretch=16)
    columns, groups, _ = launches(t.check(normalised, machine=Machine(too_few_columns)))
    assert [[axis.extent for axis in x.kernel.inner] for x in (columns, groups)] == [[64], [2, 4]]


@pytest.mark.parametrize("size", [3, 20])
def test_pairwise_distances_read_a_transposed_copy(size):
    t = Tape()
    squares = t.map(lambda a, b: (a - b) * (a - b), t.input(700, 1, size), t.input(1, 40, size))
    machine = Machine(Traits(least_block=64, shortest_run=16))
    turning, _ = launches(t.check(t.reduce(Op.ADD, squares, 2), machine=machine))
    assert turning.writes[0].strides[1:] == (1, 40)


def test_even_blocks():
    t = Tape()
    total = t.reduce(Op.ADD, t.input(1100), 0)
    blocks, _ = launches(t.check(total, machine=Machine(Traits(rows_to_fill=4, least_block=64, block_steps=64))))
    assert [axis.extent for axis in blocks.kernel.outer + blocks.kernel.inner] == [4, 280]


def test_work_on_frozen_inputs_runs_once():
    t = Tape()
    x, weight = t.input(4, 8), t.input(8, 8)
    program = t.check(t.matmul(x, t.map(exp, weight)), frozen=[1])
    assert len(launches(program)) == 1
    assert program.setup[0].reads == (weight.buffer,)


def test_the_results_of_the_setup_share_one_buffer():
    t = Tape()
    x, first, second = t.input(4, 5), t.input(5, 5), t.input(5, 5)
    program = t.check(t.matmul(t.matmul(x, t.map(exp, first)), t.map(exp, second)), frozen=[1, 2])
    [joined] = {buffer for step in program.setup for buffer in step.defines}
    assert joined.nbytes == 2 * 128


@pytest.mark.parametrize(("cached_arena", "size"), [(0, 3 * 1024), (1 << 20, 4 * 1024)])
def test_in_a_small_arena_memory_is_reused_only_at_one_size(cached_arena, size):
    t = Tape()
    x = t.input(8, 8)
    for width in (64, 32, 16, 16, 8):
        x = t.matmul(x, t.input(x.shape[1], width))
    assert t.check(x, machine=Machine(Traits(cached_arena=cached_arena), Placement())).arenas["cpu"].size == size


@pytest.mark.parametrize("traits", [Traits(largest_planned=64), Traits(launch_bytes=64, cached_arena=1024)])
def test_a_result_takes_the_place_of_a_dead_operand(traits):
    machine = Machine(traits, Placement())
    t = Tape()
    weight = t.input(16, 16)
    [launch] = launches(t.check(t.matmul(softmax(t, t.matmul(t.input(8, 16), weight), 1), weight), machine=machine))
    assert launch.reads == launch.writes and len(launch.kernel.pointers) == 1


def test_a_long_chain_makes_no_giant_kernel():
    t = Tape()
    x = t.input(64)
    for _ in range(5000):
        x = t.map(lambda x: x * x - 0.5, x)
    assert max(len(launch.kernel.nodes) for launch in launches(t.check(x))) <= 400


def test_a_widened_16_bit_float_is_stored_in_16_bits():
    t = Tape()
    terms = [t.input(512, 512) for _ in range(3)]
    wide = t.map(lambda a, b, c: (exp(a) * b + c).to(DType.FLOAT16).to(DType.FLOAT32), *terms)
    found = launches(t.check(t.map(lambda x, mean: x - mean, wide, t.mean(wide, 0, 1)), machine=Machine(Traits())))
    assert any(pointer.dtype is DType.FLOAT16 for launch in found for pointer in launch.kernel.pointers)
