"""What `explain` finds, as plain data."""

import os
import re
from dataclasses import dataclass
from typing import Literal, TypeAlias

_BATCH_NORMS = re.compile(r"aten\.(_native_batch_norm_legit\w*|cudnn_batch_norm)")


@dataclass(frozen=True)
class Line:
    """A line of the user's source."""

    file: str
    number: int
    code: str

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.number}"


Work: TypeAlias = tuple[Line | None, str]
"""A line and an operator on it, without its overload. Eager's time and ours are matched by this."""


def work_of(line: Line | None, operator: str) -> Work:
    """Operators that tracing turns into each other get one name, as `aten.add_.Tensor` and `aten.add.Tensor` do."""
    name = _BATCH_NORMS.sub("aten.native_batch_norm", ".".join(operator.split(".")[:2]))
    return line, name if name.endswith("__") else name.removesuffix("_")


@dataclass(frozen=True)
class GraphBreak:
    line: Line | None
    reason: str


@dataclass(frozen=True)
class Recompile:
    """A function that Dynamo has compiled more than once, with the guards that failed."""

    line: Line
    reasons: tuple[str, ...]


@dataclass(frozen=True)
class Access:
    """A buffer that a row reads or writes."""

    name: str
    type: str
    nbytes: int
    writer: int | None = None
    """For a read: the number of the row that wrote it, or None for an input."""
    note: str = ""
    """For a read: why fusion stopped there. For a write: whether the graph returns it."""


@dataclass(frozen=True)
class Row:
    """A generated kernel, a product that a library runs, or an operator left to ATen."""

    number: int
    kind: Literal["kernel", "library", "aten"]
    name: str
    seconds: float | None
    """None for a step that freezing runs only once."""
    lines: tuple[Line, ...] = ()
    operators: tuple[str, ...] = ()
    work: tuple[Work, ...] = ()
    reads: tuple[Access, ...] = ()
    writes: tuple[Access, ...] = ()
    nbytes: int = 0
    bandwidth_share: float | None = None
    operations: int = 0
    """Of its products: two for each multiply-add."""
    operand_type: str = ""
    """The dtype that its products multiply."""
    peak_share: float | None = None
    """Its operations a second, as a share of what a large matmul of that dtype reaches."""
    reason: str = ""
    """Why it is not a generated kernel."""
    stored_scores: str = ""
    """If it is part of attention that is not fused: why not."""
    unfrozen: bool = False
    """It does work on parameters that freezing would do only once."""
    ir: str = ""
    source: str = ""


@dataclass(frozen=True)
class Graph:
    role: str
    device: str
    rows: tuple[Row, ...]
    bandwidth: float
    """Of its device's memory, in bytes per second."""
    host_program: str
    calls: int = 1
    """How often one call of the function ran it."""

    @property
    def seconds(self) -> float:
        return sum(row.seconds or 0 for row in self.rows)


@dataclass(frozen=True)
class Total:
    """The time of an operator or of a line, over all graphs and all their calls."""

    name: str
    seconds: float
    eager_seconds: float | None
    """None if eager was not timed, or runs other operators in its place."""
    line: Line | None = None


@dataclass(frozen=True)
class Advice:
    finding: str
    remedy: str
    seconds: float | None = None
    """Of the steps that it is about, if it is about steps."""
    line: Line | None = None


@dataclass(frozen=True, repr=False)
class Findings:
    name: str
    graphs: tuple[Graph, ...]
    """In the order in which they first ran."""
    breaks: tuple[GraphBreak, ...] = ()
    recompiles: tuple[Recompile, ...] = ()
    by_operator: tuple[Total, ...] = ()
    by_line: tuple[Total, ...] = ()
    """Both have the slowest first."""
    eager_seconds: float | None = None
    eager_failure: str = ""
    """Why eager's time is not known."""
    advice: tuple[Advice, ...] = ()

    @property
    def seconds(self) -> float:
        return sum(graph.seconds * graph.calls for graph in self.graphs)
