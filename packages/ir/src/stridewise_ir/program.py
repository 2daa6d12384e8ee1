"""A program is a list of steps over named values."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property, reduce
from typing import Any, TypeAlias

from .attention import Attention
from .dtypes import DType
from .expr import Contraction, Expr, Load, Scalar, load
from .formula import Formula
from .index import Axis, Index, Symbol
from .kernel import Form, Kernel, Store
from .memory import Buffer, Handle, View
from .node import Node, printed, walk
from .shapes import axes_for, positions

Variable: TypeAlias = Buffer | Handle | Symbol | Scalar
"""What the host program holds under a name. Names are identifiers, unique in their program."""


@dataclass(frozen=True)
class Origin:
    """Where a step came from: the graph's node, its operator, and the user's line (empty if unknown)."""

    node: str
    operator: str
    file: str = ""
    line: int = 0
    code: str = ""

    def __str__(self) -> str:
        return f"{self.operator} at {self.file}:{self.line}: {self.code}" if self.file else self.operator


@dataclass(frozen=True, eq=False, kw_only=True)
class Step:
    """A buffer that is neither an input, a constant nor a call's result is allocated before its first write."""

    origins: tuple[Origin, ...] = ()

    @property
    def uses(self) -> tuple[Variable, ...]:
        """What must exist before the step runs, other than the buffers that it only writes."""
        return ()

    @property
    def defines(self) -> tuple[Variable, ...]:
        """What the step binds or writes."""
        return ()


@dataclass(frozen=True, eq=False)
class Compute(Step):
    """Before scheduling: one store, at each position of `axes`.

    To define a buffer, use `axes_for(buffer.shape)` and store to `buffer.whole` at their `positions`. A buffer may
    also be written piece by piece, or filled and then scattered into, before anything else reads it. `inner` are the
    further axes of every `Reduce` or `Contraction` in the value, or the axis of every `Scan`, or the axes on which a
    scatter may collide. The value may load the buffer that it writes only at the address written.
    """

    axes: tuple[Axis, ...]
    store: Store
    inner: tuple[Axis, ...] = ()

    @property
    def buffer(self) -> Buffer:
        assert isinstance(self.store.target, View)
        return self.store.target.buffer

    @cached_property
    def nodes(self) -> list[Node]:
        return walk(self.store.roots)

    @cached_property
    def uses(self) -> tuple[Variable, ...]:
        return _used_by([self.store], self.nodes, self.axes + self.inner)

    @property
    def defines(self) -> tuple[Variable, ...]:
        return (self.buffer,)


class Routine(Enum):
    """The kind of work that a call does. The operands named here are the views among its `args`."""

    OTHER = auto()
    SELECTION = auto()
    """`args[0][args[1]]`: it computes nothing."""
    MATMUL = auto()
    """Of its last two operands, or of its first two if scales follow them."""
    VECTOR_PRODUCT = auto()
    CONVOLUTION = auto()
    """Of an image and a weight. A `True` among its `args` says that it is transposed."""
    CONVOLUTION_GRADIENT = auto()
    """The result's gradient comes before those."""
    ATTENTION = auto()
    """Of queries, keys and values. Its state of random numbers may be a handle."""
    ATTENTION_GRADIENT = auto()
    """The result's gradient comes before those."""


@dataclass(frozen=True, eq=False)
class Call(Step):
    """`results = function(*args, **kwargs)`, on the host. Calls that are not products keep their order.

    `function` is a dotted path from an importable module, such as "torch.ops.aten.sort.default", or a handle.
    Arguments are lists, tuples and dicts of views, indices, scalars, handles and plain values. `results` is a
    variable, None, or a list of those that mirrors the returned value. A result buffer is what the function allocated:
    if it comes back with other strides than declared, the runtime copies it.
    """

    function: str | Handle
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    results: Any = None
    writes: tuple[Buffer | Handle, ...] = ()
    """What it changes through its arguments, as `out=` does."""
    effect: bool = False
    """Run it even if nothing uses the results: it checks, draws, communicates or prints."""
    barrier: bool = False
    """It may read or change any memory that others can reach, as a wait for a stream does. No step moves across it."""
    retains: bool = False
    """It may keep its arguments after it returns, so their memory must be their own."""
    follows_layout: bool = False
    """It takes any strides, and gives channels-last results for such operands, as a convolution's gradient does."""
    decomposition: tuple[Step, ...] = ()
    """Before scheduling: steps that give the same results. They replace it if the target takes their work."""
    reason: str = ""
    """Why no generated kernel does this."""
    routine: Routine = Routine.OTHER
    only_queues: bool = False
    """On a GPU, it is known to do nothing but queue work on the current stream."""
    draws: bool = False
    """It is known to take numbers from a generator, so a replay must make it anew."""

    @cached_property
    def uses(self) -> tuple[Variable, ...]:
        kwargs = {k: _layout(v) if k == "out" else v for k, v in self.kwargs.items()}
        return variables([self.function, self.args, kwargs])

    @cached_property
    def defines(self) -> tuple[Variable, ...]:
        return *(leaf for leaf in leaves(self.results) if leaf is not None), *self.writes


@dataclass(frozen=True, eq=False)
class Product(Step):
    """Before scheduling: `result = form(*operands) + bias`, by a target's own kernel or else by `library`.

    `result` covers its buffer, and `bias` is broadcast to its shape. The library's call defines the same buffer,
    through `out=` or as a result, and accepts operands of any strides.
    """

    form: Form
    operands: tuple[View, ...]
    result: View
    library: Call
    bias: View | None = None
    scales: tuple[float, float] = 1, 1
    """Of a matmul and of its bias."""
    computed: tuple[bool, ...] = ()
    """For `Target.place`: whether each operand is the result of pointwise work, which a kernel could take in."""
    allows_tf32: bool = False
    """Of a forward convolution: torch's settings let a GPU's library round float32 operands for its tensor cores."""

    @property
    def accumulator(self) -> DType:
        return self.result.dtype.computed_as

    def finished(self, value: Expr, at: Sequence[Index]) -> Expr:
        """An element of the result, from the accumulator's value there."""
        parts = [value] if self.bias is None else [value, load(self.bias, at).to(value.dtype)]
        biased = reduce(Expr.__add__, (x if scale == 1 else x * scale for x, scale in zip(parts, self.scales)))
        return biased.to(self.result.dtype)

    def as_contraction(self) -> Compute:
        """What a matmul means."""
        left, right = self.operands
        axes, inner = axes_for(self.result.shape), axes_for(left.shape[2:], 3)
        batch, row, column, depth = positions(axes + inner)
        operands = load(left, [batch, row, depth]), load(right, [batch, depth, column])
        value = self.finished(Contraction(inner, *operands, self.accumulator), positions(axes))
        return Compute(axes, Store(self.result, positions(axes), value), inner, origins=self.origins)

    @property
    def uses(self) -> tuple[Variable, ...]:
        return tuple(dict.fromkeys((*self.library.uses, *variables(self.operands))))

    @property
    def defines(self) -> tuple[Variable, ...]:
        return self.library.defines


@dataclass(frozen=True, eq=False)
class Attend(Step):
    """Before scheduling: attention or its gradient, in the `decomposition` of the library's call."""

    attention: Attention
    library_fuses: bool = False
    """The library never stores the scores either."""

    @cached_property
    def uses(self) -> tuple[Variable, ...]:
        attention = self.attention
        return _used_by(attention.stores, attention.nodes, attention.outer + attention.inner)

    @cached_property
    def defines(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(store.target.buffer for store in self.attention.stores))  # type: ignore[union-attr]


@dataclass(frozen=True, eq=False)
class Sort(Step):
    """Before scheduling, in the `decomposition` of a call: each row of `order` gets the positions of the smallest
    `keys` of that row, from the smallest on, and of equal keys the earliest first.

    Both are contiguous, and differ only in their last size. Keys are int32 or int64, and no fewer than the positions.
    """

    keys: Buffer
    order: Buffer

    @property
    def uses(self) -> tuple[Variable, ...]:
        return variables([self.keys.whole, self.order.shape])

    @property
    def defines(self) -> tuple[Variable, ...]:
        return (self.order,)


@dataclass(frozen=True, eq=False)
class Bind(Step):
    """Give a name to a number. It is dropped if nothing uses it."""

    variable: Symbol | Scalar
    value: Formula

    @property
    def uses(self) -> tuple[Variable, ...]:
        return variables(self.value.leaves)

    @property
    def defines(self) -> tuple[Variable, ...]:
        return (self.variable,)


@dataclass(frozen=True, eq=False)
class Assert(Step):
    """Raise RuntimeError with `message` and the operands' values, unless `condition`. Later steps stay later."""

    condition: Formula
    message: str

    @property
    def uses(self) -> tuple[Variable, ...]:
        return variables(self.condition.leaves)


@dataclass(frozen=True, eq=False)
class Launch(Step):
    """After scheduling: run a kernel. A row holds a view for each pointer, then an index or scalar for each number.

    Only a batched kernel has more than one row. A view stands for the address of its first element.
    """

    kernel: Kernel
    device: str
    rows: tuple[tuple[Any, ...], ...]
    reads: tuple[Buffer, ...]
    writes: tuple[Buffer, ...]
    nbytes: Index = 0
    """The least that it must read and write."""
    boundaries: tuple[tuple[str, str], ...] = ()
    """For each buffer that it reads from an earlier kernel: its name, and why the two were not fused."""

    @cached_property
    def uses(self) -> tuple[Variable, ...]:
        return variables([self.reads, [_layout(x) for row in self.rows for x in row]])

    @property
    def defines(self) -> tuple[Variable, ...]:
        return self.writes


@dataclass(frozen=True, eq=False)
class Free(Step):
    """After scheduling: nothing later uses these."""

    values: tuple[Buffer | Handle, ...]


@dataclass(frozen=True)
class Arena:
    """One block of memory for private buffers. Offsets are in bytes, multiples of 64, and known on entry."""

    size: Index
    offsets: Mapping[Buffer, Index]


@dataclass(frozen=True, eq=False)
class Program:
    """A function from `inputs` (None for an unused one) to `outputs` (as for a call's arguments).

    Steps that write to inputs come last, and every other step sees the inputs' old values.
    """

    inputs: tuple[Variable | None, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Any, ...]
    constants: Mapping[Buffer | Handle, Any] = field(default_factory=dict)
    """The host objects behind some variables. They are never written or returned."""
    setup: tuple[Step, ...] = ()
    """After scheduling: steps to run before `steps`, and again only when an input that they use has changed."""
    arenas: Mapping[str, Arena] = field(default_factory=dict)
    """After scheduling, for each device."""
    sources: Mapping[str, Any] = field(default_factory=dict)
    """For tools, before scheduling: what each node of the lowered graph became, by the node's name."""

    @cached_property
    def defined(self) -> frozenset[Variable]:
        """What `steps` bind or write."""
        return frozenset(variable for step in self.steps for variable in step.defines)

    @cached_property
    def written_inputs(self) -> tuple[int, ...]:
        """The positions of the inputs that `steps` write."""
        return tuple(at for at, variable in enumerate(self.inputs) if variable in self.defined)

    def split_setup(self) -> tuple[Program, Program]:
        """Two programs without a setup: the second takes the outputs of the first as further inputs."""
        if not self.setup:
            return Program((None,) * len(self.inputs), (), ()), self

        def needs(steps: Sequence[Step], outputs: Sequence[object]) -> set[Variable]:
            return {*variables(outputs), *(x for step in steps for x in (*step.uses, *step.defines))}

        earlier, later = needs(self.setup, ()), needs(self.steps, self.outputs)
        results = tuple(dict.fromkeys(x for step in self.setup for x in step.defines if x in later))
        setup = Program(tuple(x if x in earlier else None for x in self.inputs), self.setup, results, self.constants)
        inputs = (*(x if x in later else None for x in self.inputs), *results)
        return setup, replace(self, inputs=inputs, setup=())

    def __str__(self) -> str:
        return printed(self)


class CompileError(RuntimeError):
    """A fault of the compiler, not of the user's program."""

    def __init__(self, stage: str, origins: tuple[Origin, ...], cause: object) -> None:
        self._arguments = stage, origins, str(cause)
        places = [f"\n  {origin}" for origin in origins]
        super().__init__(f"stridewise failed in {stage}: {cause}" + "".join(list(dict.fromkeys(places))[:8]))

    def __reduce__(self) -> tuple[Any, ...]:
        return CompileError, self._arguments


@contextmanager
def blaming(stage: str, origins: tuple[Origin, ...]) -> Iterator[None]:
    """Turn any failure inside into a `CompileError` that names the stage and the user's lines."""
    try:
        yield
    except CompileError:
        raise
    except Exception as error:
        raise CompileError(stage, origins, f"{type(error).__name__}: {error}") from error


def leaves(tree: Any) -> Iterator[Any]:
    """Everything in nested lists, tuples and dicts."""
    if isinstance(tree, list | tuple | dict):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(branch)
    else:
        yield tree


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: map_leaves(function, branch) for key, branch in tree.items()}
    if isinstance(tree, list | tuple):
        return (list if isinstance(tree, list) else tuple)(map_leaves(function, branch) for branch in tree)
    return function(tree)


def variables(tree: Any) -> tuple[Variable, ...]:
    """The variables that the host needs in order to evaluate `tree`."""
    found: list[Variable] = []
    numbers: list[Any] = []
    for leaf in leaves(tree):
        if isinstance(leaf, View):
            found.append(leaf.buffer)
        elif isinstance(leaf, Buffer | Handle):
            found.append(leaf)
        numbers += _layout(leaf)
    found += [node for node in walk(numbers) if isinstance(node, Symbol | Scalar)]
    return tuple(dict.fromkeys(found))


def _used_by(stores: Sequence[Store], nodes: Sequence[Node], axes: Sequence[Axis]) -> tuple[Variable, ...]:
    views = [node.source for node in nodes if isinstance(node, Load)]
    named = [node for node in nodes if isinstance(node, Symbol | Scalar)]
    return variables([views, [axis.extent for axis in axes], named, [_layout(store.target) for store in stores]])


def _layout(value: Any) -> tuple[Any, ...]:
    if isinstance(value, View):
        return *value.shape, *value.strides, value.offset, *value.buffer.shape, *value.buffer.strides
    return (value,)
