"""What `explain` found, as plain data and as a short table."""

from __future__ import annotations

import html
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from stridewise_ir import (
    Attend,
    Buffer,
    Call,
    Control,
    Launch,
    Load,
    Product,
    Program,
    Step,
    bodies_in,
    hint,
    variables,
    walk,
)

from .observing import Stages
from .probes import name_of
from .timing import bytes_moved

_MOST_PRINTED = 20


@dataclass(frozen=True)
class Line:
    """A line of the user's source."""

    file: str
    number: int
    code: str

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.number}"


@dataclass(frozen=True)
class GraphBreak:
    line: Line | None
    reason: str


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
    lines: tuple[Line, ...]
    operators: tuple[str, ...]
    reads: tuple[Access, ...]
    writes: tuple[Access, ...]
    nbytes: int
    seconds: float | None
    """None for a step that freezing runs only once."""
    bandwidth_share: float | None
    reason: str
    """Why it is not a generated kernel."""
    ir: str
    source: str


@dataclass(frozen=True)
class Graph:
    role: str
    rows: tuple[Row, ...]
    bandwidth: float
    """Of its device's memory, in bytes per second."""
    host_program: str

    @property
    def seconds(self) -> float:
        return sum(row.seconds or 0 for row in self.rows)

    @property
    def summary(self) -> str:
        kinds = {"kernel": "kernel", "library": "library call", "aten": "ATen call"}
        counts = ((sum(row.kind == kind for row in self.rows), noun) for kind, noun in kinds.items())
        return ", ".join([*(counted(n, noun) for n, noun in counts if n), format_seconds(self.seconds)])


@dataclass(frozen=True, repr=False)
class Report:
    """It prints as a table and shows as a page in a notebook. `graphs` are in the order in which they first ran."""

    name: str
    graphs: tuple[Graph, ...]
    breaks: tuple[GraphBreak, ...]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one HTML page that needs no other file."""
        Path(path).write_text(self._page(), encoding="utf-8")

    def __repr__(self) -> str:
        lines = [f"{self.name}: {counted(len(self.graphs), 'graph')}, {counted(len(self.breaks), 'graph break')}"]
        for graph in self.graphs:
            lines += ["", f"{graph.role}: {graph.summary}", *_table(graph)]
        lines += [""] * bool(self.breaks)
        lines += [f"graph break at {x.line or 'an unknown line'}: {headline(x.reason)}" for x in self.breaks]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        style = "width: 100%; height: 40em; border: 0; resize: vertical"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(self._page())}"></iframe>'

    def _page(self) -> str:
        from .page import render  # only a page needs jinja2 and pygments, which are slow to import

        return render(self)


def describe_graph(stages: Stages, measured: Mapping[Step, tuple[float, int]], bandwidth: float) -> Graph:
    program = stages.scheduled
    lowered = (x for step in stages.lowered.steps for x in (step.decomposition if isinstance(step, Call) else [step]))
    products = {origin.node for step in lowered if isinstance(step, Product | Attend) for origin in step.origins}
    returned = set(variables(program.outputs))
    writers: dict[Buffer, Row] = {}
    texts: dict[object, tuple[str, str]] = {}
    rows: list[Row] = []
    for step in program.setup + program.steps:
        if not isinstance(step, Launch | Call):
            continue
        reads, writes = ([x for x in group if isinstance(x, Buffer)] for group in (step.uses, step.defines))
        kind: Literal["kernel", "library", "aten"]
        if isinstance(step, Launch):
            if step.kernel not in texts:
                texts[step.kernel] = str(step.kernel), stages.targets[step.device].source(step.kernel)
            kind, reason, (ir, source) = "kernel", "", texts[step.kernel]
        else:
            is_product = any(origin.node in products for origin in step.origins)
            kind, reason = ("library", "the target leaves this product to it") if is_product else ("aten", step.reason)
            ir, source = _listings(step, stages) if isinstance(step, Control) else ("", "")
        taken, nbytes = measured.get(step, (None, hint(bytes_moved(step))))
        row = Row(
            number=len(rows),
            kind=kind,
            name=name_of(step),
            lines=tuple(dict.fromkeys(Line(o.file, o.line, o.code) for o in step.origins if o.file)),
            operators=tuple(dict.fromkeys(origin.operator for origin in step.origins)),
            reads=tuple(_read(step, x, writers.get(x)) for x in reads),
            writes=tuple(_access(x, None, "returned" * (x in returned)) for x in writes),
            nbytes=nbytes,
            seconds=taken,
            bandwidth_share=nbytes / taken / bandwidth if taken else None,
            reason=reason,
            ir=ir,
            source=source,
        )
        rows.append(row)
        writers.update(dict.fromkeys(writes, row))
    return Graph(stages.role, tuple(rows), bandwidth, stages.host_program)


def _listings(step: Control, stages: Stages) -> tuple[str, str]:
    """The bodies as IR, and the code of their kernels."""
    bodies = bodies_in(Program((), (step,), ()))
    kernels = {x.kernel: x.device for body in bodies for x in body.steps if isinstance(x, Launch)}
    sources = (stages.targets[device].source(kernel) for kernel, device in kernels.items())
    return "\n\n".join(map(str, step.bodies)), "\n\n".join(sources)


def _access(buffer: Buffer, writer: int | None, note: str) -> Access:
    return Access(buffer.name, f"{buffer.dtype}{list(buffer.shape)}", hint(buffer.nbytes), writer, note)


def _read(step: Launch | Call, buffer: Buffer, writer: Row | None) -> Access:
    if writer is None:
        return _access(buffer, None, "")
    if isinstance(step, Call) or writer.kind != "kernel":
        why = f"{name_of(step) if isinstance(step, Call) else writer.name} is not a generated kernel"
    elif writer.seconds is None:
        why = "it depends on frozen inputs alone, so it is computed once"
    elif buffer in _operands(step):
        why = "a product reads each element of an operand many times, so the operand is stored first"
    else:
        why = dict(step.boundaries).get(buffer.name, "all of it must be written before this kernel can start")
    return _access(buffer, writer.number, why)


def _operands(launch: Launch) -> list[Buffer]:
    """What the kernel's products read."""
    kernel = launch.kernel
    pointers = [tile.pointer for tile in kernel.head.operands] if kernel.head else []
    loaded = {node.source for node in walk(kernel.contractions) if isinstance(node, Load)}
    return [view.buffer for p, view in zip(kernel.pointers, launch.rows[0]) if p in pointers or p in loaded]


def _table(graph: Graph) -> Iterator[str]:
    slowest = sorted(graph.rows, key=lambda row: -(row.seconds or 0))[:_MOST_PRINTED]
    cells = [("#", "name", "time", "moved", "bandwidth", "source")]
    for row in sorted(slowest, key=lambda row: row.number):
        places = [str(line) for line in row.lines]
        place = ", ".join(places[:2] + ["..."] * (len(places) > 2))
        remark = {"kernel": "", "library": "  (library)", "aten": f"  (ATen: {row.reason})"}[row.kind]
        figures = format_seconds(row.seconds), format_bytes(row.nbytes), format_share(row.bandwidth_share)
        cells.append((str(row.number), row.name, *figures, place + remark))
    widths = [max(map(len, column)) for column in zip(*cells)]
    for line in cells if graph.rows else ():
        yield "  " + "  ".join(f"{text:{side}{width}}" for text, side, width in zip(line, "><>>><", widths)).rstrip()
    if hidden := len(graph.rows) - len(slowest):
        yield f"  and {counted(hidden, 'quicker step')}: report.save(path) shows all"


def headline(reason: str) -> str:
    return reason.partition("\n")[0]


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def format_seconds(seconds: float | None) -> str:
    return "once" if seconds is None else _scaled(seconds * 1e6, ("us", "ms", "s"))


def format_bytes(nbytes: float) -> str:
    return _scaled(nbytes, ("B", "kB", "MB", "GB", "TB"))


def format_share(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}"


def _scaled(value: float, units: tuple[str, ...]) -> str:
    step = sum(value >= 999.5 * 1000**n for n in range(len(units) - 1))
    return f"{value / 1000**step:.3g} {units[step]}"
