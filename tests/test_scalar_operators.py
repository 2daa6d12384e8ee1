"""Every scalar operator against eager, for every dtype, in the bodies and the tails of vector loops."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

FLOATS = [torch.float32, torch.bfloat16, torch.float64, torch.float16]
DTYPES = [*FLOATS, torch.int32, torch.int64, torch.int16, torch.int8, torch.uint8, torch.bool]
QUICK = {"numba": [torch.float32, torch.int32], "triton": [torch.bfloat16], "interpreter": [torch.uint8]}
ROW = 67
"""Each pair of values fills a row: whole vectors of any width, and three elements more."""
SPECIAL_COUNT = 26


def named(module, names):
    return {name: getattr(module, name) for name in names.split()}


def of_first(operators):
    return {name: lambda a, b, operator=operator: operator(a) for name, operator in operators.items()}


def gradients(**settings):
    """Each `aten.NAME_backward`. The incoming gradient is bounded, since it scales the error."""

    def gradient(name, others):
        return lambda a, b: getattr(torch.ops.aten, f"{name}_backward")(a.clamp(-2, 2), b, *others)

    return {f"{name}_backward": gradient(name, others) for name, others in settings.items()}


def divisor(a, b):
    """An integer division by zero raises, and eager crashes on the least integer over -1."""
    if a.is_floating_point() or a.dtype == torch.bool:
        return b
    return torch.where((b == 0) | (a == torch.iinfo(a.dtype).min), 1, b)


def cast(x, dtype):
    """A float that an integer cannot hold has no defined cast."""
    if x.is_floating_point() and not dtype.is_floating_point and dtype != torch.bool:
        x = torch.where((x > (-100 if dtype.is_signed else -1)) & (x < 100), x, 0)
    return x.to(dtype)


# Each group says how closely it must agree: in every bit, in value, or within some units in the last place.
GROUPS = {
    "arithmetic": (
        "bits",
        named(torch, "add sub mul div copysign nextafter")
        | of_first(named(torch, "neg abs reciprocal square floor ceil trunc round")),
    ),
    "order": (
        "value",
        named(torch, "eq ne lt le gt ge maximum minimum fmax fmin clamp_min clamp_max heaviside")
        | of_first(named(torch, "sign relu frac isnan isinf isfinite isposinf isneginf signbit nan_to_num")),
    ),
    "logic": (
        "bits",
        named(torch, "logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor")
        | named(torch, "bitwise_left_shift bitwise_right_shift")
        | of_first(named(torch, "logical_not bitwise_not")),
    ),
    "casts": ("bits", {str(dtype): lambda a, b, dtype=dtype: cast(a, dtype) for dtype in DTYPES}),
    "division": (
        "value",
        {
            "floor": lambda a, b: a // divisor(a, b),
            "trunc": lambda a, b: a.div(divisor(a, b), rounding_mode="trunc"),
            "remainder": lambda a, b: a % divisor(a, b),
            "fmod": lambda a, b: a.fmod(divisor(a, b)),
        },
    ),
    "powers": (
        8,
        named(torch, "pow hypot xlogy logaddexp logaddexp2")
        | of_first(named(torch, "sqrt rsqrt exp exp2 expm1 log log2 log10 log1p")),
    ),
    "angles": (
        8,
        named(torch, "atan2")
        | of_first(named(torch, "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh deg2rad")),
    ),
    "special": (
        64,
        of_first(named(torch, "erf erfc erfinv lgamma logit sigmoid") | {"logit with eps": lambda x: x.logit(1e-4)}),
    ),
    "activations": (
        16,
        of_first(named(F, "gelu silu mish elu selu softplus logsigmoid leaky_relu"))
        | of_first(named(F, "hardtanh hardsigmoid hardswish hardshrink softshrink")),
    ),
    "gradients": (
        16,
        gradients(threshold=[0.5], leaky_relu=[0.1, False], hardtanh=[-1, 1], hardshrink=[0.5], softshrink=[0.5])
        | gradients(hardsigmoid=[], hardswish=[], silu=[], mish=[], gelu=[], softplus=[1, 200], logit=[1e-4])
        | {
            "elu": lambda a, b: torch.ops.aten.elu_backward(a.clamp(-2, 2), 1.5, 1.1, 0.7, False, b),
            "elu of its result": lambda a, b: torch.ops.aten.elu_backward(a.clamp(-2, 2), 1.5, 1.1, 0.7, True, b),
            "logsigmoid": lambda a, b: torch.ops.aten.log_sigmoid_backward(
                a.clamp(-2, 2), b, torch.ops.aten.log_sigmoid_forward(b)[1]
            ),
        },
    ),
}


def special_values(dtype):
    if dtype.is_floating_point:
        info = torch.finfo(dtype)
        sizes = [0.0, info.tiny / 4, info.tiny, 1e-4, 0.5, 1.0, 2.5, 3.0, 20.0, 100.5, info.max, math.inf]
        return [*sizes, *(-size for size in sizes), math.nan, 1 + info.eps]
    if dtype == torch.bool:
        return [False, True]
    info = torch.iinfo(dtype)
    near = [0, 1, 2, 3, 7, info.bits - 1, info.bits, 100, info.max // 2 + 1, info.max - 1, info.max]
    return sorted({*near, *(max(-n, info.min) for n in near), info.min})


def any_value(dtype):
    if dtype.is_floating_point:
        return st.floats(width=64 if dtype == torch.float64 else 32) | st.floats(-10, 10)
    return st.booleans() if dtype == torch.bool else st.integers(torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def operands(pairs, dtype, device):
    """Two matrices with a row for each pair, and gaps that keep the rows from merging into one loop."""
    pairs = list(itertools.islice(itertools.cycle(pairs), SPECIAL_COUNT**2))
    columns = torch.tensor(pairs, dtype=torch.float64 if dtype.is_floating_point else dtype).to(device, dtype)
    return [column[:, None].repeat(1, ROW + 2)[:, :ROW] for column in columns.unbind(1)]


def accepts(operator, a, b):
    try:
        operator(a, b)
    except (RuntimeError, TypeError):
        return False
    return True


def agrees(actual, expected, closeness, absolute):
    if not expected.is_floating_point():
        return actual == expected
    if closeness == "bits":
        return ((actual == expected) & (actual.signbit() == expected.signbit())) | (actual.isnan() & expected.isnan())
    info = torch.finfo(expected.dtype)
    # 16-bit floats are computed in float32, so only their last rounding can differ.
    units = 0 if closeness == "value" else closeness if info.bits > 16 else 1
    floor = units * (info.eps if absolute else info.tiny)
    return torch.isclose(actual.double(), expected.double(), units * info.eps, floor, equal_nan=True)


def cases():
    for target, dtype in itertools.product(QUICK, DTYPES):
        marks = [] if dtype in QUICK[target] else [pytest.mark.slow]
        yield pytest.param("cpu", target, dtype, marks=marks, id=f"{target}-{dtype}")
    for dtype in DTYPES:
        yield pytest.param("cuda", "triton", dtype, marks=pytest.mark.gpu, id=f"cuda-{dtype}")


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize(("device", "target", "dtype"), list(cases()))
def test_operators_agree_with_eager(device, target, dtype, group):
    closeness, operators = GROUPS[group]
    special = list(itertools.product(special_values(dtype), repeat=2))
    samples = operands(special, dtype, device)
    samples = [samples, [x.cpu() for x in samples]]
    operators = {name: f for name, f in operators.items() if all(accepts(f, *pair) for pair in samples)}

    def apply_all(a, b):
        return {name: operator(a, b) for name, operator in operators.items()}

    torch._dynamo.reset()
    compiled = torch.compile(apply_all, backend="stridewise", options={"target": target}) if operators else apply_all

    def compare(pairs):
        a, b = operands(pairs, dtype, device)
        # Eager's vector loop, its scalar loop and its GPU kernel differ on a few extremes, and any answer will do.
        vector, scalar = apply_all(a[:, :64].cpu(), b[:, :64].cpu()), apply_all(a[:, :1], b[:, :1])
        problems = []
        for name, actual in compiled(a, b).items():
            assert actual.dtype == scalar[name].dtype, name
            # Near the zeros of these, eager's own error is absolute.
            absolute = group in ("activations", "gradients") or name in ("lgamma", "logit", "logaddexp", "logaddexp2")
            right = [agrees(actual, loop[name][:, :1].to(device), closeness, absolute) for loop in (vector, scalar)]
            wrong = ~(right[0] | right[1])
            if name == "erf":  # eager's loop for 16-bit floats gives 0 near 0, and the true value will do
                wrong &= ~agrees(actual, a.double().erf().to(actual.dtype), closeness, absolute)
            for row in wrong.any(1).nonzero()[:3, 0]:
                problems.append(
                    f"{name}({a[row, 0].item()}, {b[row, 0].item()}) is {actual[row][wrong[row]][0].item()},"
                    f" not {scalar[name][row, 0].item()}"
                )
        assert not problems, "\n".join(problems)

    compare(special)

    @settings(max_examples=settings().max_examples // 50, phases=[Phase.generate])
    @given(st.lists(any_value(dtype), min_size=SPECIAL_COUNT, max_size=SPECIAL_COUNT))
    def compare_drawn(values):
        compare(itertools.product(values, repeat=2))

    compare_drawn()
