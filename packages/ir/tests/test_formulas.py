import math
import pickle
import random

import numpy as np

from stridewise_ir import Buffer, DType, Formula, HostOp, Symbol

READINGS = {HostOp.SIZE, HostOp.STRIDE, HostOp.STORAGE_OFFSET, HostOp.STORAGE_LEFT, HostOp.ITEM, HostOp.ELEMENT}
n = Symbol("n", None, None, 1)


def random_formula(rng, depth):
    if depth == 0:
        return rng.choice([-2, 0, 1, 3, -0.0, 0.5, -1.5, True, n, n - 1, -n])
    op = rng.choice([op for op in HostOp if op not in READINGS])
    return op(*(random_formula(rng, rng.randrange(depth)) for _ in range(op.text.count("{"))))


def outcome(function, *args):
    try:
        return repr(function(*args))
    except (ArithmeticError, TypeError, ValueError):
        return "raises"


def test_the_printed_python_computes_what_the_evaluator_does():
    rng, values = random.Random(0), {n: 2, n - 1: 1, -n: -2}
    for _ in range(5000):
        formula = random_formula(rng, 3)
        expected = outcome(formula.evaluate, lambda x: values.get(x, x))
        assert outcome(eval, str(formula), {"math": math, "n": 2}) == expected, formula


def test_readings():
    x = Buffer("x", DType.FLOAT32, (2, 3), (8, 2))
    array = np.zeros((2, 8), np.float32)[:, :6:2]
    formulas = HostOp.SIZE(x, 1), HostOp.STRIDE(x, 0), HostOp.STORAGE_LEFT(x)
    assert [f.evaluate(lambda leaf: array if leaf is x else leaf) for f in formulas] == [3, 8, 52]
    assert str(HostOp.FLOOR_DIV(HostOp.SIZE(HostOp.ELEMENT(x, 0), 1), n + 1)) == "x[0].size(1) // (n + 1)"


def test_formulas_pickle():
    for op in HostOp:
        assert pickle.loads(pickle.dumps(op(n))) == Formula(op, (n,))
