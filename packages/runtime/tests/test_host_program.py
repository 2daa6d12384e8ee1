import math
import pickle
import traceback
import weakref

import pytest
import torch
from torch.testing import assert_close

from scheduled_by_hand import CountingTarget, function_of, launch, vector
from stridewise_ir import (
    Arena,
    Assert,
    Bind,
    Buffer,
    Call,
    DType,
    Fault,
    Free,
    Handle,
    HostOp,
    InterpreterTarget,
    Origin,
    Program,
    Symbol,
    View,
    require,
)
from stridewise_runtime import KernelCache, Store, build, load, padded_copy
from stridewise_runtime.tensors import with_last_gap

x, y, z, t = (vector(name) for name in "xyzt")
TWO_KERNELS = Program(
    (x,),
    (launch(lambda a: a * 2, t, x, name="double"), Free((x,)), launch(lambda a: a + 1, y, t, name="more"), Free((t,))),
    (y.whole,),
    arenas={"cpu": Arena(128, {t: 64})},
)


def test_launches_are_one_chain_over_an_arena_that_has_no_tensors():
    target, data = CountingTarget(), torch.randn(8)
    assert_close(function_of(TWO_KERNELS, target)(data), [data * 2 + 1])
    assert target.chains == [2]
    assert build(TWO_KERNELS, {"cpu": target}).source.count("empty") == 1


@pytest.mark.parametrize(("size", "chains"), [(8, [3]), (1 << 20, [2])])
def test_a_chain_ends_where_allocating_ahead_would_raise_the_peak(size, chains):
    a, b, c, d = (vector(name, size) for name in "abcd")
    steps = launch(abs, b, a), launch(abs, c, b), Free((b,)), launch(abs, d, c)
    function_of(Program((a,), steps, (d.whole,)), target := CountingTarget())
    assert target.chains == chains


def test_an_artefact_pickles_and_loads_without_compiling():
    pickled = pickle.dumps(build(TWO_KERNELS, {"cpu": CountingTarget()}))
    target = CountingTarget()
    assert_close(load(pickle.loads(pickled), {"cpu": target})([torch.ones(8)]), [torch.full((8,), 3.0)])
    assert not target.batches


def test_equal_kernels_compile_once_in_one_call_and_the_store_serves_the_next_process(tmp_path):
    program = Program((x,), (launch(abs, t, x), launch(abs, y, t), launch(lambda a: -a, z, y)), (z.whole,))
    target, cache = CountingTarget(), KernelCache(Store(tmp_path))
    for each in (cache, cache, KernelCache(Store(tmp_path))):
        build(program, {"cpu": target}, each)
    assert target.batches == [2]
    build(program, {"cpu": target}, KernelCache(Store(tmp_path), version="other"))
    target.fingerprint = "another machine"
    build(program, {"cpu": target}, cache)
    assert target.batches == [2, 2, 2]


def test_a_freed_input_is_released_before_later_steps():
    probe, inputs, alive = Handle("probe"), [torch.randn(8)], []
    watched = weakref.ref(inputs[0])
    steps = Call(probe, ()), launch(abs, y, x), Free((x,)), Call(probe, ())
    program = Program((x,), steps, (y.whole,), {probe: lambda: alive.append(watched() is not None)})
    targets = {"cpu": InterpreterTarget()}
    load(build(program, targets), targets)(inputs)
    assert alive == [True, False]


def test_sizes_are_computed_on_the_host_and_views_follow_their_input():
    n = Symbol("n", 0, None, 5)
    a, b = vector("a", n), vector("b", n)
    half, bits = View(a, (n // 2,), (2,), n % 2, a.dtype), View(a, (2 * n,), (1,), 0, DType.INT16)
    steps = Bind(n, HostOp.SIZE(a, 0)), launch(abs, b, a)
    run = function_of(Program((a,), steps, (b.whole, half, bits, 3 - 7 // n, None)))
    for size in (5, 6, 0):
        data = torch.randn(9)[2 : 2 + size]
        assert_close(run(data), [data.abs(), data[size % 2 :: 2], data.view(torch.int16), 3 - 7 // (size or 1), None])


def test_users_text_stays_text():
    text = "'''\"\\\n\r\x0c\0 raise SystemExit({0}) # \u2028"
    echo, result, named = Handle("args"), Handle("torch"), vector("lambda")
    arguments = text, math.inf, torch.device("cpu"), torch.ops.aten.abs.default, [torch.int8, {text: 1j}]
    origins = (Origin("node", "op", text, 1, text),)
    steps = (
        Call(echo, arguments, {"from": 1, text: 2}, result, origins=origins),
        launch(abs, y, named, origins=origins),
        Assert(HostOp.GT(HostOp.ITEM(View(y, (), (), 0, y.dtype)), 0), text),
    )
    run = function_of(Program((named,), steps, (result,), {echo: lambda *args, **kwargs: (args, kwargs)}))
    assert run(torch.ones(8)) == [(arguments, {"from": 1, text: 2})]
    with pytest.raises(RuntimeError) as raised:
        run(torch.zeros(8))
    assert text in str(raised.value)


def test_an_assertion_states_its_condition_and_values_and_the_traceback_shows_the_source():
    n = Symbol("n", None, None, 1)
    run = function_of(Program((n,), (Assert(HostOp.LE(2 * n, 6), "too many"),), (n,)))
    assert run(3) == [3]
    with pytest.raises(RuntimeError, match=r"too many: expected 2\*n <= 6, but n = 4") as raised:
        run(4)
    assert "raise assertion_error(" in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize("target", [InterpreterTarget, CountingTarget])
@pytest.mark.parametrize(
    ("fault", "exception", "message"),
    [
        (Fault.INDEX, IndexError, "out of range"),
        (Fault.INDEX, RuntimeError, "out of range"),
        (Fault.ZERO_DIVISION, RuntimeError, "ZeroDivisionError"),
        (Fault.VALUE, RuntimeError, "does not accept"),
        (Fault.MEMORY, torch.OutOfMemoryError, "scratch memory"),
    ],
)
def test_a_fault_raises_before_later_steps_and_the_next_call_works(target, fault, exception, message):
    steps = launch(lambda a: require(a, a > 0, fault), t, x), launch(abs, y, t)
    run, written = function_of(Program((x, y), steps, (), arenas={"cpu": Arena(64, {t: 0})}), target()), torch.ones(8)
    with pytest.raises(exception, match=message):
        run(torch.zeros(8), written)
    assert written.eq(1).all()
    run(torch.full((8,), 2.0), written)
    assert written.eq(2).all()


def test_a_result_gets_its_declared_strides_and_a_wrong_shape_is_refused():
    given, matrix = Handle("given"), Buffer("matrix", DType.FLOAT32, (2, 4), (4, 1))
    steps = Call("operator.getitem", ([given], 0), results=matrix), launch(abs, y, View(matrix, (8,), (1,), 0, x.dtype))
    run, data = function_of(Program((given,), steps, (y.whole,))), torch.rand(4, 2).t()
    assert_close(run(data), [data.flatten()])
    for wrong in (torch.rand(2, 2), torch.rand(2, 4).half(), None):
        with pytest.raises(RuntimeError, match="fake implementation"):
            run(wrong)


def test_an_unguarded_input_may_have_other_strides():
    data = torch.rand(16)[::2]
    assert_close(function_of(Program((x,), (launch(abs, y, x),), (y.whole,)), unguarded=[0])(data), [data])


def test_a_program_that_runs_inside_another_has_its_own_arena_in_any_mode():
    inner, other = function_of(TWO_KERNELS), Handle("other")
    steps = Call("torch.neg", (x.whole,), {"out": t.whole}, writes=(t,)), Call(other, ()), launch(abs, y, t)
    constants, arenas = {other: lambda: inner(torch.randn(8))}, TWO_KERNELS.arenas
    run = function_of(Program((x,), steps, (y.whole,), constants, arenas=arenas))
    for inference in (True, False, True):
        with torch.inference_mode(inference):
            assert_close(run(data := torch.rand(8)), [data])


def test_kernels_are_named_in_the_profiler():
    run = function_of(TWO_KERNELS, CountingTarget())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
        assert_close(run(torch.ones(8)), [torch.full((8,), 3.0)])
    assert {"stridewise::double", "stridewise::more"} <= {event.name for event in trace.events()}


def test_setup_runs_again_only_for_changed_or_other_weights_and_lets_dead_ones_go():
    note, runs = Handle("note"), []
    setup = launch(lambda a: a * 2, t, z), Call(note, (t.whole,))
    constants = {note: lambda doubled: runs.append(weakref.ref(doubled))}
    run = function_of(Program((x, z), (launch(lambda a, b: a + b, y, x, t),), (y.whole,), constants, setup))
    data, first, second = torch.randn(8), torch.randn(8), torch.randn(8)
    with torch.inference_mode():
        third = torch.randn(8)
    for weight in (first, second, third) * 2:
        assert_close(run(data, weight), [data + weight * 2])
    assert len(runs) == 3
    assert_close(run(data, first.add_(1)), [data + first * 2])
    del second
    assert [result() is not None for result in runs] == [False, False, True, True]


def test_a_padded_tensor_gets_room_after_its_last_row():
    roomy, tight = torch.rand(3, 8)[:, :5], torch.empty_strided((3, 5), (8, 1)).uniform_()
    assert with_last_gap(roomy) is roomy
    assert_close(with_last_gap(tight), tight, check_stride=True)
    assert with_last_gap(tight).untyped_storage().nbytes() == roomy.untyped_storage().nbytes()
    for part in torch.rand(6, 8)[:3, :5], torch.rand(6, 8)[3:, :5]:
        assert with_last_gap(part) is not part


@pytest.mark.parametrize("view", [lambda x: x[:, :5], lambda x: x[1].expand(4, 8), lambda x: x[:0], lambda x: x[1, 1]])
def test_a_padded_copy_keeps_any_strides_and_is_not_copied_again(view):
    copy = padded_copy(original := view(torch.rand(3, 8)))
    assert_close(copy, original, check_stride=True)
    assert copy.untyped_storage() is not original.untyped_storage()
    assert with_last_gap(copy) is copy
