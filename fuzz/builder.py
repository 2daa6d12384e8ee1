"""Grows a program line by line, and keeps only lines that have one right answer in every call."""

import enum
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from .flex import flex
from .program import GUARD, Input, Line, Program, names_in, span

CALLS = 2
MOST_ELEMENTS = 600_000
LARGEST_ROUNDED = 1e4
PRIVATE_VALUES = ("indices", "distinct", "outlier")
"""Inputs of these kinds serve the line that they were made for, and no other."""
FLOATS = [torch.float32] * 6 + [torch.float64, torch.bfloat16, torch.float16]
INTEGERS = [torch.int64, torch.int64, torch.int32, torch.int32, torch.int16, torch.int8, torch.uint8]
SIZES = [1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 9, 12, 16, 17, 23, 25, 32, 33, 65]
LARGE_SHAPES = [
    (70001,),
    (3, 40000),
    (20011, 3),
    (300, 257),
    (1024, 96),
    (2, 130, 300),
    (40, 35, 64),
    (5, 17000),
    (70, 61, 2),
    (4099, 4),
    (2, 3, 33, 41),
    (1, 24, 14, 25),
]

Shapes = Sequence[Sequence[int]]
"""A shape for each call."""


class Kind(enum.Enum):
    EXACT = "continuous, and the same bits from any correct compiler"
    STEP = "exact, but it would turn a rounding error in an operand into a large one"
    KINK = "exact and continuous, with a gradient that is a step"
    SUM = "exact where every partial sum is"
    ROUNDED = "correct within a few units in the last place"
    ATTENTION = "rounded, after an exponential has magnified the error of a sum"


ULPS = {Kind.ATTENTION: 8}


class Unsuitable(Exception):
    """This attempt at a line is given up."""


@dataclass(frozen=True)
class Value:
    name: str
    tensors: tuple[torch.Tensor, ...]

    def __str__(self) -> str:
        return self.name

    @property
    def shapes(self) -> list[list[int]]:
        return [list(t.shape) for t in self.tensors]

    @property
    def rank(self) -> int:
        return self.tensors[0].dim()

    @property
    def dtype(self) -> torch.dtype:
        return self.tensors[0].dtype

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point

    @property
    def storages(self) -> set[int]:
        return {t.untyped_storage()._cdata for t in self.tensors}

    def sizes(self, dim: int) -> list[int]:
        return [t.shape[dim] for t in self.tensors]

    def shapes_with(self, dim: int, sizes: Sequence[int]) -> list[list[int]]:
        return [[*shape[:dim], n, *shape[dim + 1 :]] for shape, n in zip(self.shapes, sizes)]


def overlaps_itself(tensor: torch.Tensor) -> bool:
    reach = 0
    for stride, size in sorted((s, n) for n, s in zip(tensor.shape, tensor.stride()) if n > 1):
        if stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


def adds_up_exactly(operands: Sequence[Value]) -> bool:
    """Whether float32 holds every sum of these values, or of their products."""
    for tensors in zip(*(x.tensors for x in operands)):
        numbers = [t.detach() for t in tensors if t.is_floating_point() and t.numel()]
        if any(t.element_size() < 4 or not torch.equal(t * 4, (t * 4).round()) for t in numbers):
            return False
        bound = math.prod(max(1.0, 4 * t.abs().max().item()) for t in numbers)
        if not bound * max((t.numel() for t in tensors), default=0) < 2**24:
            return False
    return True


class Builder:
    def __init__(self, source: random.Random, device: str) -> None:
        self.random, self.device = source, device
        self.aligned = False
        """Whether new inputs are dense, and start at a multiple of 16 elements."""
        self.dynamic = self.one_of(True, True, None) if self.chance(0.17) else False
        self.trains = self.chance(0.16)
        self.shares = False
        """Whether inputs may lie in one storage."""
        self.inputs: dict[str, tuple[Input, ...]] = {}
        self.numbers: dict[str, tuple[float, ...]] = {}
        self.lines: list[Line] = []
        self.replay()

    @property
    def varies(self) -> bool:
        """Whether sizes change from call to call."""
        return self.dynamic is not False

    # Choices

    def chance(self, probability: float) -> bool:
        return self.random.random() > 1 - probability

    def one_of(self, *choices):
        return self.random.choice(choices)

    def any_dtype(self) -> torch.dtype:
        if self.chance(0.3):
            return self.one_of(*INTEGERS, torch.bool)
        return self.one_of(*(FLOATS[:-2] if self.trains else FLOATS))

    def any_sizes(self, choices: Sequence[int] = SIZES) -> list[int]:
        """One dimension's size in each call."""
        first = self.one_of(*choices)
        grows = self.varies and first > 1
        return [first] + [first + self.one_of(0, 1, 2, 4, 6, 16) * grows for _ in range(CALLS - 1)]

    def first_shapes(self) -> Shapes:
        if self.chance(0.12):
            dimensions = [self.any_sizes([n]) for n in self.one_of(*LARGE_SHAPES)]
        elif self.chance(0.2):  # one long dimension, near the edge of a tile
            dimensions = [self.any_sizes() for _ in range(self.one_of(0, 1, 1, 1, 2))]
            length = 2 ** self.random.randint(7, 13) + self.random.randint(-8, 8)
            dimensions.insert(self.one_of(0, 1, 2, 2), self.any_sizes([length]))
        else:
            rank = self.one_of(2, 2, 2, 3, 3, 3, 1, 4, 4)
            choices = [0] * self.chance(0.05) + (SIZES[:12] if rank == 4 else SIZES)
            dimensions = [self.any_sizes(choices) for _ in range(rank)]
        shapes = list(zip(*dimensions))
        return shapes if max(map(math.prod, shapes)) <= MOST_ELEMENTS else self.first_shapes()

    def pick(self, suits: Callable[[Value], bool] = lambda x: True, rank: int = 0) -> Value:
        """A value of at least this rank. Recent ones are likelier, so that lines form chains."""
        fitting = [x for x in reversed(self.values.values()) if x.rank >= rank and suits(x)]
        if not fitting:
            raise Unsuitable
        return fitting[min(self.random.randrange(len(fitting)) for _ in range(3))]

    def pick_writable(self, rank: int = 0) -> Value:
        return self.pick(lambda x: not any(map(overlaps_itself, x.tensors)), rank)

    def dim(self, x: Value) -> int:
        return self.random.randrange(x.rank)

    def shaped(self, shapes: Shapes, dtype: torch.dtype | None = None, broadcast: bool = False) -> Value:
        """An old value or a new input that has these shapes, or broadcasts to them."""

        def fits(x: Value) -> bool:
            return dtype in (None, x.dtype) and all(
                len(have) <= len(want) and all(a in (1, b) for a, b in zip(have[::-1], want[::-1]))
                if broadcast
                else have == list(want)
                for have, want in zip(x.shapes, shapes)
            )

        old = [x for x in self.values.values() if fits(x)]
        if old and self.chance(0.6):
            return self.one_of(*old)
        if broadcast and self.chance(0.5):
            kept = [not self.chance(0.4) for _ in shapes[0]]
            dropped = self.random.randint(0, [*kept, True].index(True))
            shapes = [[n if keep else 1 for n, keep in zip(shape, kept)][dropped:] for shape in shapes]
        return self.new_input(shapes, dtype)

    def index(self, shapes: Shapes, limits: Sequence[int], *, negative=False, int32=False, distinct=False) -> Value:
        if 0 in limits or (distinct and any(shape[0] > n for shape, n in zip(shapes, limits))):
            raise Unsuitable
        bounds = [(-n * negative, 0 if distinct and negative else n) for n in limits]
        dtype = torch.int32 if int32 and self.chance(0.25) else torch.int64
        return self.new_input(shapes, dtype, "distinct" if distinct else "indices", bounds)

    def number(self) -> str:
        """A parameter that is a Python float, and seldom the same in two calls."""
        if not self.numbers or self.chance(0.3):
            name = f"c{len(self.numbers)}"
            self.numbers[name] = tuple(self.one_of(0.25, 0.5, 1.0, 1.5, 2.0, 2.75, -0.5) for _ in range(CALLS))
            for scope, value in zip(self.scopes, self.numbers[name]):
                scope[name] = value
        return self.one_of(*self.numbers)

    def new_input(
        self, shapes: Shapes, dtype=None, values=None, bounds=((0, 0),) * CALLS, *, learns=True, dense_rows=False
    ) -> Value:
        if max(map(math.prod, shapes)) > MOST_ELEMENTS:
            raise Unsuitable
        dtype = dtype or self.any_dtype()
        values = values or self.one_of(*["coarse"] * 6, "fine", "fine", "fine", "coarse" if self.trains else "special")
        order = list(reversed(range(len(shapes[0]))))
        if self.chance(0.4):
            self.random.shuffle(order)
        irregular = self.chance(0.35) and not self.aligned
        steps = [self.one_of(1, 1, 1, 2, 3, int(values in ("distinct", "outlier"))) if irregular else 1 for _ in order]
        gaps = [self.one_of(0, 0, 1, 5) * irregular for _ in order]
        if dense_rows:
            order.sort(key=lambda dim: dim != len(shapes[0]) - 1)
            steps[0] = 1
        requires_grad = self.trains and learns and dtype.is_floating_point and not self.chance(0.2 + 0.3 * self.shares)
        specs = []
        for shape, bound in zip(shapes, bounds):
            strides, reach = [0] * len(shape), 1
            for dim, step, gap in zip(order, steps, gaps):
                strides[dim] = reach * step
                reach = reach * max(step * shape[dim], 1) + gap
            offset, seed = self.one_of(0, 16, *[1, 3, 10] * (not self.aligned)), self.random.randrange(1000)
            specs.append(Input(tuple(shape), tuple(strides), offset, dtype, values, seed, bound, requires_grad))
        if max(span(spec.shape, spec.strides) for spec in specs) > 4 * MOST_ELEMENTS:
            raise Unsuitable
        if self.shares and not requires_grad and values not in PRIVATE_VALUES:
            specs = [self.placed(spec, call) for call, spec in enumerate(specs)]
        name = f"x{len(self.inputs)}"
        self.inputs[name] = tuple(specs)
        return self.bind_input(name)

    def placed(self, spec: Input, call: int) -> Input:
        """In the storage of an earlier input if one has room, and else in one that has room for others."""
        length = span(spec.shape, spec.strides)
        earlier = [specs[call] for specs in self.inputs.values()]
        hosts = [x for x in earlier if x.dtype == spec.dtype and x.storage >= length]
        if not hosts or self.chance(0.15):
            return replace(spec, storage=spec.offset + 2 * length + GUARD)
        host = self.one_of(*hosts)
        near = host.offset + self.one_of(0, 1, -1, 2, *host.strides)
        offset = min(max(self.one_of(near, near, self.random.randrange(host.storage)), 0), host.storage - length)
        return replace(spec, offset=offset, values=host.values, seed=host.seed, storage=host.storage)

    # Running lines in eager

    def bind_input(self, name: str) -> Value:
        specs = self.inputs[name]
        for scope, storages, spec in zip(self.scopes, self.storages, specs):
            scope[name] = spec.make("cpu", storages)
        if specs[0].values not in PRIVATE_VALUES:
            self.values[name] = self.value(name)
        return self.value(name)

    def value(self, name: str) -> Value:
        return Value(name, tuple(scope[name] for scope in self.scopes))

    def replay(self) -> None:
        """Start again from the inputs and the accepted lines."""
        numbers = [{name: values[call] for name, values in self.numbers.items()} for call in range(CALLS)]
        self.scopes = [{"torch": torch, "F": torch.nn.functional, "flex": flex, **given} for given in numbers]
        self.storages: list[dict] = [{} for _ in range(CALLS)]
        self.values: dict[str, Value] = {}
        self.rounded_storages: set[int] = set()
        for name in self.inputs:
            self.bind_input(name)
        for line in self.lines:
            self.execute(line.text)
            self.record(line)

    def execute(self, text: str) -> None:
        try:
            for scope in self.scopes:
                exec(text, scope)
        except (RuntimeError, IndexError, TypeError, ValueError, AssertionError) as error:
            raise Unsuitable from error

    def record(self, line: Line) -> None:
        result = self.values[line.target] = self.value(line.target)
        if line.ulps:
            self.rounded_storages |= result.storages

    def is_rounded(self, x: Value) -> bool:
        return bool(x.storages & self.rounded_storages)

    def define(self, expression: str, kind: Kind = Kind.EXACT) -> Value:
        name = f"v{len(self.lines)}"
        return self.attempt(f"{name} = {expression}", name, kind, names_in(expression))

    def mutate(self, target: Value, statement: str, kind: Kind = Kind.EXACT) -> None:
        try:
            self.attempt(statement, target.name, kind, names_in(statement))
        except Unsuitable:
            self.replay()
            raise

    def attempt(self, text: str, target: str, kind: Kind, names: list[str]) -> Value:
        operands = [self.value(name) for name in names]
        inherits = any(map(self.is_rounded, operands))
        if inherits and (kind is Kind.STEP or (kind is Kind.KINK and self.trains)):
            raise Unsuitable
        exact_sum = kind is Kind.SUM and not inherits and adds_up_exactly(operands)
        self.execute(text)
        result = self.value(target)
        if result.rank > 5 or any(t.numel() > MOST_ELEMENTS or t.dim() != result.rank for t in result.tensors):
            raise Unsuitable
        if inherits and not result.is_float:
            raise Unsuitable
        is_view = target not in names and any(result.storages <= x.storages for x in operands)
        inexact = kind in (Kind.ROUNDED, Kind.ATTENTION) or (
            kind is Kind.SUM and not (exact_sum and operands[0].is_float)
        )
        rounds = result.is_float and not is_view and (inherits or inexact)
        if rounds and not all(
            (t.double().abs() < LARGEST_ROUNDED).all() for x in (*operands, result) for t in x.tensors
        ):
            raise Unsuitable
        self.lines.append(Line(text, target, ULPS.get(kind, 1) if rounds else 0))
        self.record(self.lines[-1])
        return result

    def finish(self) -> Program:
        read = {name for line in self.lines for name in names_in(line.text)[1:]}
        defined = [name for name in self.values if name.startswith("v")]
        outputs = [name for name in defined if self.chance(0.12 if name in read else 0.9) or name == defined[-1]]
        outputs = outputs or [self.lines[-1].target]
        share = self.one_of(0, 0.3, 0.6) if self.trains else 0
        ignored = {(call, name) for call in range(CALLS) for name in outputs if self.chance(share)}
        learning = [x for x in self.values.values() if x.tensors[0].requires_grad]
        if learning and self.chance(0.3):  # a result that is only logged, and whose gradient would be NaN
            name, x = f"v{len(self.lines)}", self.one_of(*learning)
            self.lines.append(Line(f"{name} = ({x} - {x}.detach()).sqrt()", name))
            outputs.append(name)
            ignored |= {(call, name) for call in range(CALLS)}
        inputs = self.inputs | self.numbers
        program = Program(inputs, tuple(self.lines), tuple(outputs), self.dynamic, frozenset(ignored))
        return program.without_unused_inputs()
