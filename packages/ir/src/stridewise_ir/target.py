"""What the scheduler and the runtime ask of a code generator."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, runtime_checkable

from .dtypes import DType
from .index import Index
from .kernel import Kernel
from .program import Attend, Product, Sort
from .shapes import Blocked

Launcher: TypeAlias = Callable[..., int]
"""`launcher(context, *pointers, *numbers)` runs a kernel and returns its `Fault` bits. Pointers are integers.

For CPU memory the context is `(parallel_for, threads)`: the address of a C function
`parallel_for(begin, end, grain, task(begin, end, data), data)`, or 0 to stay on the calling thread. For CUDA memory it
is `(stream,)`, the device is current, and a fault is a device assertion. A launcher may be called from many threads.
"""


@dataclass(frozen=True)
class Traits:
    """The facts about a machine that scheduling depends on."""

    rows_to_fill: int = 16
    """A reduction with fewer rows than this leaves the machine idle, and is cut into blocks."""
    columns_to_fill: int = 4096
    """The same, where neighbouring rows are neighbours in memory and so share a vector."""
    least_block: int = 16384
    """The fewest elements that are worth a block of their own."""
    longest_cached_row: int = 16384
    """The most elements in a row that stays in registers or in the nearest cache between sweeps."""
    carried_blocks: int = 16
    """How many blocks of rows to use where partial results are carried across rows."""
    block_steps: int = 1
    """A block's length is rounded up to one of so many steps towards the next power of two."""
    shortest_run: int = 0
    """Shorter runs of neighbouring elements leave lanes empty, which is worth another kernel to avoid. 0 if none do."""
    work_per_byte: float = 3.0
    """How much `Op.cost` takes as long as moving one byte."""
    launch_bytes: int = 1 << 15
    """How many bytes could be moved in the time that one more kernel costs."""
    row_alignment: int = 0
    """Odd rows of a matmul's private operands and results are padded to this many bytes, unless it is 0."""
    largest_planned: int = 1 << 24
    """Buffers of more bytes stay out of the arena, so that they can be freed early."""
    cached_arena: int = 0
    """If its arena then needs no more bytes than this, a buffer reuses only the memory of one of equal size.

    Threads divide those alike, so each writes to lines that are in its own cache and in no other.
    """
    carried_in_registers: int = 1024
    """The row whose carried partial results fill a block's registers. With 0 they are in memory, and of any length."""
    shortest_stretch: int = 0
    """A reduction that would read fewer neighbours at a time than this, or `shortest_run`, goes by columns first."""
    longest_cached_column: int = 1 << 62
    """A longer block of columns leaves the cache, so its variance takes one sweep, around a sampled centre."""
    joined_points: int = 0
    """A scatter of up to this many points is over so soon that its neighbours join it, to spare their launches."""


@dataclass(frozen=True)
class Placement:
    """How a target wants a product to be run."""

    generated: bool = False
    """By a kernel, with the pointwise work after it as an epilogue, rather than by the library."""
    channels_last: bool = False
    """For a convolution: give it its input and its result in that layout, and for the library its weight too."""
    reads_any_layout: bool = False
    """For a generated convolution: its first operand is not worth a copy that is channels-last."""
    widened: bool = False
    """For a generated convolution: give it its first operand as float32."""
    pads_image: bool = False
    """For a generated convolution: give it a copy of its image with the padding as zeros."""
    layout: Blocked | None = None
    """For a generated kernel whose second operand is frozen: store that once in this layout."""
    multiple: int = 1
    """For the library's matmul of static sizes: round the lengths of rows up to a multiple of this."""
    as_sum: bool = False
    """Compute it as a plain reduction, which fuses like any other. Not for a weight's gradient."""
    evaluations: tuple[int, int] = (0, 0)
    """For a generated matmul: about how often it evaluates each element of its left and of its right operand.

    The work that makes an operand is inlined if that is cheaper than storing it. With 0, the operand is a plain load.
    """
    shares: bool = False
    """For a generated matmul: its kernel may hold other contractions of the same left operand."""


class Target(Protocol):
    """A code generator. The entry-point group `stridewise.targets` names a `TargetFactory` for each."""

    @property
    def traits(self) -> Traits: ...

    @property
    def fingerprint(self) -> str:
        """All that compiled code depends on, besides the kernel: machine, settings and library versions."""

    def place(self, product: Product, frozen: bool) -> Placement:
        """`frozen` says that the second operand is the same on every call."""

    def workspace(self, kernel: Kernel) -> Index:
        """The bytes of scratch memory that the kernel needs, in terms of its numbers. They are aligned to 64."""

    def source(self, kernel: Kernel) -> str:
        """The generated code, for people to read."""

    def compile(self, kernels: Sequence[Kernel]) -> list[bytes]:
        """Code for each kernel that any process with the same fingerprint can load."""

    def load(self, code: bytes) -> Launcher: ...


TargetFactory: TypeAlias = Callable[[str, Mapping[str, Any]], Target]
"""Takes a device, such as "cpu" or "cuda:1", and the backend's options. It must be quick."""


@runtime_checkable
class Preparing(Target, Protocol):
    """A target that is slow to start."""

    def prepare(self, operators: int) -> None:
        """Start, without waiting: a graph of that many operators is being traced, and was not in the cache."""


@runtime_checkable
class Attending(Target, Protocol):
    """A target that generates attention."""

    def fuses_scores(self, dtype: DType, count: int, head: int, trains: bool) -> bool:
        """Whether about that many scores, each a sum of `head` products, are better computed where they are used.

        With `trains`, a backward pass would compute them again.
        """

    def attends(self, step: Attend) -> bool:
        """Whether its own kernel should run this step."""


@runtime_checkable
class Sorting(Target, Protocol):
    """A target that generates sorts."""

    def sorts(self, step: Sort) -> bool:
        """Whether its own kernel should run this step."""


Wiring: TypeAlias = Sequence[Sequence[tuple[int | None, int]]]
"""Each argument of each kernel of a chain, as `(slot, offset)`: `frame[slot] + offset`, or without a slot `offset`.

A slot that feeds a float64 has offset 0, and feeds nothing else.
"""


@runtime_checkable
class Chaining(Protocol):
    """A target that can run many kernels in one native call."""

    def chain(self, codes: Sequence[bytes], wiring: Wiring) -> Launcher:
        """A `launcher(context, *frame)` that runs the kernels in order, and stops after one that faults."""


@dataclass(frozen=True)
class Image:
    """Machine code for `stridewise_deploy`, whose format says what the fields mean."""

    architecture: str
    features: Sequence[str]
    code: bytes
    layout: Mapping[str, Any]
    """Plain data, but for programs, each of which the file holds as the number of a function."""
    chains: Sequence[int]
    """Where each is in the code."""


class Linking(Target, Protocol):
    """A target whose kernels run without it."""

    has_torch: bool
    """Whether its code is loaded where torch is. If not, it leaves nothing to a library."""

    def link(self, chains: Sequence[tuple[Sequence[bytes], Wiring]]) -> Image: ...


@runtime_checkable
class Exporting(Target, Protocol):
    """A target that can write code for an exported model."""

    def standalone_targets(self, processors: Sequence[str] | None) -> Mapping[str, Linking]:
        """For each of these processors, the best first. The default is the best that this machine runs."""
