"""A report as one HTML page."""

import math
from dataclasses import dataclass
from functools import partial

import jinja2
import pygments
from markupsafe import Markup
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

from .findings import Access, Findings, Graph
from .text import comparison, counted, format_bytes, format_seconds, format_share, headline, summary

_WIDEST_PICTURE = 180


@dataclass(frozen=True)
class Wire:
    """A buffer in the picture: a line down from the row that writes it, past each row that reads it."""

    buffer: Access
    readers: list[int]
    x: float
    thickness: float


def wires(graph: Graph) -> list[Wire]:
    """Short-lived buffers get the lanes nearest to the rows, so that a long one crosses little."""
    uses: dict[tuple[int, str], tuple[Access, list[int]]] = {}
    for row in graph.rows:
        for read in row.reads:
            if read.writer is not None:
                uses.setdefault((read.writer, read.name), (read, []))[1].append(row.number)
    lanes: list[set[int]] = []
    placed = []
    for (start, _), (read, readers) in sorted(uses.items(), key=lambda use: use[1][1][-1] - use[0][0]):
        span = set(range(start, readers[-1]))
        lane = next((n for n, taken in enumerate(lanes) if taken.isdisjoint(span)), len(lanes))
        lanes += [set()] if lane == len(lanes) else []
        lanes[lane] |= span
        placed.append((read, readers, lane))
    gap = min(10, _WIDEST_PICTURE / max(len(lanes), 1))
    return [
        Wire(read, readers, 18 + lane * gap, min(gap, max(1, math.log10(read.nbytes + 1) / 1.5 - 1.5)))
        for read, readers, lane in placed
    ]


def as_page(report: Findings) -> str:
    formatter = HtmlFormatter(style="friendly", nowrap=True)
    highlight = partial(pygments.highlight, lexer=PythonLexer(), formatter=formatter)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        seconds=format_seconds,
        bytes=format_bytes,
        share=format_share,
        headline=headline,
        counted=counted,
        comparison=comparison,
        summary=summary,
        wires=wires,
        highlighted=lambda code: Markup(highlight(code)),  # pygments escapes the text
    )
    # Equal layers share their kernels, so each listing is in the page once.
    rows = [row for graph in report.graphs for row in graph.rows]
    texts = [*(text for row in rows for text in (row.ir, row.source)), *(x.host_program for x in report.graphs)]
    return environment.get_template("page.html.jinja").render(
        report=report,
        rows=rows,
        listings={text: number for number, text in enumerate(dict.fromkeys(texts))},
        code_style=Markup("\n".join(formatter.get_token_style_defs("pre"))),  # type: ignore[no-untyped-call]
    )
