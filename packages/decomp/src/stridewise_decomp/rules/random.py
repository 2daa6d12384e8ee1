"""Random operators, as arithmetic on `aten.rand`, which seeding then makes a pure function."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from stridewise_decomp._torch import Operator, aten
from stridewise_decomp.layouts import Decomposition
from stridewise_decomp.registry import RANDOM, decomposes
from stridewise_decomp.rules.common import HALVES, cast, require, times, widen


def draws(*operators: Operator) -> Callable[[Decomposition], Decomposition]:
    """Enter a decomposition that applies unless the call names a generator or asks for pinned memory."""

    def enter(body: Decomposition) -> Decomposition:
        @functools.wraps(body)
        def from_global_generator(*args: Any, **kwargs: Any) -> Any:
            if kwargs.get("generator") is not None or kwargs.get("pin_memory"):
                return NotImplemented
            return body(*args, **{name: kwargs[name] for name in ("dtype", "device") if name in kwargs})

        decomposes(*operators, table=RANDOM)(from_global_generator)
        return body

    return enter


def _unit(size: Sequence[int], dtype: torch.dtype, device: torch.device | None) -> Tensor:
    """Numbers in [0, 1), precise enough for a result of this dtype."""
    return torch.rand(size, dtype=dtype if dtype == torch.float64 else torch.float32, device=device)


def _unit_like(x: Tensor) -> Tensor:
    return _unit(x.shape, x.dtype, x.device)


def _truncated(unit: Tensor, dtype: torch.dtype) -> Tensor:
    """Numbers in [0, 1) cut to the digits of `dtype`, so that none is rounded up to 1."""
    steps = 2 / torch.finfo(dtype).eps
    return (unit * steps).floor() / steps if dtype in HALVES else unit


def _gaussian(size: Sequence[int], dtype: torch.dtype, device: torch.device | None) -> Tensor:
    if dtype != torch.float64:  # the middles of 2 ** 24 equal steps, which are exact and lie evenly about 0
        return (_unit(size, dtype, device) * 2 - (1 - 2.0**-24)).erfinv() * math.sqrt(2)
    radius = ((1 - _unit(size, dtype, device)).log() * -2).sqrt()
    return radius * (_unit(size, dtype, device) * math.tau).cos()


def _like(create: Decomposition) -> Decomposition:
    """A creator that takes a size last, as one that takes a model first."""

    def like(x: Tensor, *args: Any, dtype: torch.dtype | None = None, device: Any = None) -> Any:
        return create(*args, x.shape, dtype=dtype or x.dtype, device=device or x.device)

    return like


def _rand(size: Sequence[int], dtype: torch.dtype, device: torch.device | None) -> Tensor:
    return cast(_truncated(_unit(size, dtype, device), dtype), dtype)


@draws(aten.rand.default)
def rand(size: Sequence[int], dtype: torch.dtype | None = None, device: torch.device | None = None) -> Any:
    dtype = dtype or torch.get_default_dtype()
    return _rand(size, dtype, device) if dtype in HALVES else NotImplemented


@draws(aten.randn.default)
def randn(size: Sequence[int], dtype: torch.dtype | None = None, device: torch.device | None = None) -> Tensor:
    dtype = dtype or torch.get_default_dtype()
    return cast(_gaussian(size, dtype, device), dtype)


@draws(aten.randint.low)
def randint(
    low: int,
    high: int,
    size: Sequence[int],
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
) -> Any:
    dtype = dtype or torch.int64
    # Scaling 53 random bits to a wider range would favour some values measurably.
    is_narrow = guard_or_false(low < high) and guard_or_false(high - low <= 2**32)
    if not is_narrow or not _can_hold(dtype, low, high):
        return NotImplemented
    return cast(cast(_unit(size, torch.float64, device) * (high - low), torch.int64) + low, dtype)


def _can_hold(dtype: torch.dtype, low: int, high: int) -> bool:
    if dtype.is_floating_point:
        most = int(2 / torch.finfo(dtype).eps)
        least = -most
    else:
        least, most = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return dtype == torch.int64 or (guard_or_false(low >= least) and guard_or_false(high - 1 <= most))


draws(aten.randint.default)(functools.partial(randint, 0))
draws(aten.rand_like.default)(_like(_rand))
draws(aten.randn_like.default)(_like(randn))
draws(aten.randint_like.low_dtype)(_like(randint))
draws(aten.randint_like.default, aten.random.to)(_like(functools.partial(randint, 0)))


@draws(getattr(aten.random, "from"))
def random_between(x: Tensor, low: int, high: int | None) -> Any:
    return NotImplemented if high is None else randint(low, high, x.shape, x.dtype, x.device)


@draws(aten.uniform.default)
def uniform(x: Tensor, low: float = 0.0, high: float = 1.0) -> Any:
    if low > high or not x.is_floating_point():
        return NotImplemented
    result = cast(_unit_like(x) * (high - low) + low, x.dtype)
    return result.masked_fill(result == high, low)  # rounding may reach the bound that is excluded


@draws(aten.normal_functional.default)
def normal_like(x: Tensor, mean: float = 0.0, std: float = 1.0) -> Any:
    return normal_of_size(mean, std, x.shape, x.dtype, x.device)


@draws(aten.normal.float_float)
def normal_of_size(
    mean: float, std: float, size: Sequence[int], dtype: torch.dtype | None = None, device: Any = None
) -> Any:
    dtype = dtype or torch.get_default_dtype()
    return cast(times(_gaussian(size, dtype, device), std) + mean, dtype) if std >= 0 else NotImplemented


@draws(aten.normal.Tensor_float, aten.normal.float_Tensor, aten.normal.Tensor_Tensor)
def normal(mean: Tensor | float, std: Tensor | float = 1.0) -> Any:
    if isinstance(std, Tensor):
        require(std >= 0, "normal expects all elements of std >= 0.0")
    elif std < 0:
        return NotImplemented
    model = torch.broadcast_tensors(*(x for x in (mean, std) if isinstance(x, Tensor)))[0]
    return cast(_gaussian(model.shape, model.dtype, model.device) * std + mean, model.dtype)


@draws(aten.log_normal.default)
def log_normal(x: Tensor, mean: float = 1.0, std: float = 2.0) -> Any:
    if std <= 0:
        return NotImplemented
    return cast((_gaussian(x.shape, x.dtype, x.device) * std + mean).exp(), x.dtype)


def exponential_like(x: Tensor) -> Tensor:
    """Never zero: samplers divide by these numbers, and take their logarithms."""
    unit = _unit_like(x)
    return -(-unit.clamp_min(torch.finfo(unit.dtype).eps / 4)).log1p()


@draws(aten.exponential.default)
def exponential(x: Tensor, rate: float = 1.0) -> Any:
    if rate <= 0 or not x.is_floating_point():
        return NotImplemented
    result = exponential_like(x) / rate
    return cast(result.clamp_min(2.0**-24) if x.dtype == torch.float16 else result, x.dtype)


@draws(aten.geometric.default)
def geometric(x: Tensor, p: float) -> Any:
    return cast((exponential_like(x) / -math.log1p(-p)).ceil(), x.dtype) if 0 < p < 1 else NotImplemented


@draws(aten.cauchy.default)
def cauchy(x: Tensor, median: float = 0.0, sigma: float = 1.0) -> Any:
    if sigma <= 0 or not x.is_floating_point():
        return NotImplemented
    return cast(((_unit_like(x) - 0.5) * math.pi).tan() * sigma + median, x.dtype)


@draws(aten.bernoulli.default, aten.bernoulli.p, aten.bernoulli.Tensor)
def bernoulli(x: Tensor, p: Tensor | float | None = None) -> Any:
    p = x if p is None else p
    if isinstance(p, Tensor):
        if p.device != x.device:
            return NotImplemented
        require((p >= 0) & (p <= 1), "bernoulli expects all probabilities to be between 0 and 1")
    elif not 0 <= p <= 1:
        return NotImplemented
    return cast(_unit_like(x) < p, x.dtype)


@draws(aten.native_dropout.default)
def dropout(x: Tensor, p: float, training: bool | None) -> Any:
    if training is False:
        return x, torch.ones_like(x, dtype=torch.bool)
    if not 0 <= p <= 1 or not x.is_floating_point():
        return NotImplemented
    kept = x.new_zeros(x.shape, dtype=torch.bool) if p == 1 else _unit(x.shape, torch.float32, x.device) >= p
    return dropout_backward(x, kept, 0.0 if p == 1 else 1 / (1 - p)), kept


@decomposes(aten.native_dropout_backward.default, own_layout=True)
def dropout_backward(grad: Tensor, kept: Tensor, scale: float) -> Tensor:
    return grad * kept * scale  # the first product is exact, so even 16-bit floats round once


@draws(aten.rrelu_with_noise_functional.default)
def rrelu(
    x: Tensor,
    noise: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    generator: torch.Generator | None = None,
) -> Any:
    if generator is not None:
        return NotImplemented
    if not training:
        return aten.leaky_relu(x, (lower + upper) / 2), noise
    slopes = torch.where(x <= 0, _unit_like(x) * (upper - lower) + lower, 1)
    return cast(widen(x) * slopes, x.dtype), cast(slopes, noise.dtype)


@decomposes(aten.rrelu_with_noise_backward.default)
def rrelu_backward(
    grad: Tensor, x: Tensor, noise: Tensor, lower: float, upper: float, training: bool, is_result: bool
) -> Any:
    return grad * noise if training else aten.leaky_relu_backward(grad, x, (lower + upper) / 2, is_result)
