import math
import pickle

import numpy as np
import pytest

from stridewise_ir import (
    FALSE,
    TRUE,
    Axis,
    Buffer,
    CompileError,
    Compute,
    DType,
    Fault,
    InterpreterTarget,
    Kernel,
    Op,
    Origin,
    Pointer,
    Program,
    Reduce,
    Scan,
    Store,
    View,
    apply,
    axes_for,
    blaming,
    const,
    index_value,
    interpret,
    load,
    masked,
    require,
    sweeps,
    verify,
    where,
    within,
)

F32, I64 = DType.FLOAT32, DType.INT64
x, y = (Buffer(name, F32, (6,), (1,)) for name in "xy")
[i] = axes_for(x.shape)


def defining_y(value, *inputs):
    return Program((x, *inputs), (Compute((i,), Store(y.whole, (i,), value)),), (y.whole,))


def test_constants_keep_apart_what_python_confuses():
    assert const(0.0, F32) is not const(-0.0, F32)
    assert const(math.nan, F32) is const(math.nan, F32)
    assert const(1, I64) is not TRUE


def test_constants_round_and_wrap():
    assert const(1 / 3, DType.BFLOAT16).value == 0.333984375
    assert const(70000, DType.FLOAT16).value == math.inf
    assert (const(250, DType.UINT8) + 10).value == 4


def test_no_float_identity_is_used_and_no_rounding_is_lost():
    element = load(x.whole, (i,))
    assert element + 0 is not element and element * 1 is not element
    assert element.to(DType.FLOAT16).to(F32) is not element
    assert element.to(DType.FLOAT64).to(F32) is element


def test_mixed_dtypes_are_refused():
    with pytest.raises(TypeError, match=r"add does not take \(float32, int64\)"):
        load(x.whole, (i,)) + index_value(i)


def test_tests_on_positions_fold_where_ranges_decide_them():
    assert (index_value(i) < 6) is TRUE
    assert within(i + 6, 0, 6) is FALSE
    block = Axis(1, 2)
    assert within(6 * block + i, 0, 6).axes == {block}


def test_a_view_gives_the_buffers_own_indices():
    buffer = Buffer("b", F32, (4, 5, 6), (30, 6, 1))
    rows, columns = axes_for((3, 20))
    view = View(buffer, (3, 20), (2, 6), 1, F32)
    assert view.coordinates((rows, columns)) == (columns // 5, columns % 5, 2 * rows + 1)


def test_a_masked_load_may_stray_and_a_plain_one_may_not():
    inside, stray, data = within(i - 2, 0, 6), load(x.whole, (i - 2,)), np.arange(6, dtype="f")
    [result] = interpret(defining_y(where(inside, masked(stray, inside), -1)), data)
    assert result.tolist() == [-1, -1, 0, 1, 2, 3]
    with pytest.raises(AssertionError, match="outside x"):
        interpret(defining_y(stray), data)


def test_a_bad_index_is_a_fault():
    indices = Buffer("indices", I64, (6,), (1,))
    index = load(indices.whole, (i,))
    checked = require(index, (index >= 0) & (index < 6), Fault.INDEX).as_index(6)
    program, data = defining_y(load(x.whole, (checked,)), indices), np.arange(6, dtype="f")
    assert interpret(program, data, np.arange(6)[::-1].copy())[0].tolist() == [5, 4, 3, 2, 1, 0]
    with pytest.raises(IndexError):
        interpret(program, data, np.arange(1, 7))


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        (index_value(i), "int64 is stored to y"),
        (load(x.whole, (Axis(3, 6),)), "axis i3 is not bound"),
        (load(y.whole, (i,)), "y is used before it is defined"),
    ],
)
def test_the_verifier_names_the_broken_rule(value, problem):
    with pytest.raises(ValueError, match=problem):
        verify(defining_y(value))


def test_a_kernel_has_a_sweep_for_each_level_of_reduction():
    source, result = Pointer(0, F32), Pointer(1, F32)
    top = Reduce(Op.MAXIMUM, (i,), load(source, (i,)))
    running = Scan(Op.ADD, (i,), load(source, (i,)) - top)
    kernel = Kernel((), (i,), (Store(result, (i,), running),), (source, result))
    passes, at_end = sweeps(kernel)
    assert [(sweep.reductions, sweep.stores) for sweep in passes] == [((top,), ()), ((), kernel.stores)]
    assert not at_end
    target, data, out = InterpreterTarget(), np.arange(6, dtype="f"), np.empty(6, "f")
    assert target.load(*target.compile([kernel]))((), data.ctypes.data, out.ctypes.data) == 0
    assert out.tolist() == [-5, -9, -12, -14, -15, -15]


def test_a_deep_kernel_pickles_and_prints():
    pointer = Pointer(0, F32)
    value = load(pointer, (i,))
    for _ in range(3000):
        value = apply(Op.SIN, value)
    kernel = Kernel((i,), (), (Store(pointer, (i,), value),), (pointer,))
    assert pickle.loads(pickle.dumps(kernel)) == kernel
    assert str(kernel).count("sin") == 3000


def test_a_failure_names_the_stage_and_the_users_line():
    origin = Origin("add", "aten.add.Tensor", "model.py", 12, "y = x + 1")
    expected = r"(?s)in fusion: KeyError.*aten.add.Tensor at model.py:12: y = x \+ 1"
    with pytest.raises(CompileError, match=expected), blaming("fusion", (origin,)):
        raise KeyError(3)
