"""Findings as short tables, and the words for their figures."""

import textwrap
from collections.abc import Iterator, Sequence

from .findings import Findings, Graph, Total

_MOST_STEPS, _MOST_TOTALS = 20, 8
_WIDTH, _LONGEST_CODE = 116, 60


def as_text(found: Findings) -> str:
    counts = counted(len(found.graphs), "graph"), counted(len(found.breaks), "graph break")
    lines = [f"{found.name}: {', '.join(counts)}, {comparison(found)}"]
    if found.advice:
        lines += ["", "what you can do:"]
    for advice in found.advice:
        share = format_share(advice.seconds / found.seconds) if advice.seconds else ""
        place = f"{advice.line}: " if advice.line else ""
        margins = {"initial_indent": f"  {share:>4}  ", "subsequent_indent": " " * 8}
        lines += textwrap.wrap(f"{place}{advice.finding} {advice.remedy}", _WIDTH, **margins)  # type: ignore[arg-type]
    for title, totals in ("operator", found.by_operator), ("line", found.by_line):
        lines += ["", f"by {title}:", *_totals(totals, found.seconds)] if found.seconds else []
    for graph in found.graphs:
        lines += ["", f"{graph.role}: {summary(graph)}", *_steps(graph)]
    lines += [""] if found.breaks else []
    lines += [f"graph break at {x.line or 'an unknown line'}: {headline(x.reason)}" for x in found.breaks]
    return "\n".join(lines)


def comparison(found: Findings) -> str:
    if found.eager_seconds is None:
        return f"{format_seconds(found.seconds)} (eager was not timed: {headline(found.eager_failure)})"
    return f"{format_seconds(found.seconds)} (eager: {format_seconds(found.eager_seconds)})"


def summary(graph: Graph) -> str:
    kinds = {"kernel": "kernel", "library": "library call", "aten": "ATen call"}
    counts = ((sum(row.kind == kind for row in graph.rows), noun) for kind, noun in kinds.items())
    calls = [f"run {graph.calls} times"] if graph.calls > 1 else []
    return ", ".join([*(counted(n, noun) for n, noun in counts if n), format_seconds(graph.seconds), *calls])


def _totals(totals: Sequence[Total], whole: float) -> Iterator[str]:
    cells = [("share", "time", "eager", "", "")]
    for total in totals[:_MOST_TOTALS]:
        eager = "" if total.eager_seconds is None else format_seconds(total.eager_seconds)
        code = total.line.code if total.line else ""
        code = code if len(code) <= _LONGEST_CODE else f"{code[: _LONGEST_CODE - 3]}..."
        cells.append((format_share(total.seconds / whole), format_seconds(total.seconds), eager, total.name, code))
    return _aligned(cells, ">>><<")


def _steps(graph: Graph) -> Iterator[str]:
    slowest = sorted(graph.rows, key=lambda row: -(row.seconds or 0))[:_MOST_STEPS]
    cells = [("#", "name", "time", "moved", "bandwidth", "of peak", "source")]
    for row in sorted(slowest, key=lambda row: row.number):
        places = [str(line) for line in row.lines]
        place = ", ".join(places if len(places) <= 2 else [*places[:2], "..."])
        remark = {"kernel": "", "library": "  (library)", "aten": f"  (ATen: {row.reason})"}[row.kind]
        shares = format_share(row.bandwidth_share), format_share(row.peak_share)
        figures = format_seconds(row.seconds), format_bytes(row.nbytes), *shares
        cells.append((str(row.number), row.name, *figures, place + remark))
    if graph.rows:
        yield from _aligned(cells, "><>>>><")
    if hidden := len(graph.rows) - len(slowest):
        yield f"  and {counted(hidden, 'quicker step')}: report.save(path) shows all"


def _aligned(cells: Sequence[Sequence[str]], sides: str) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*cells)]
    for line in cells:
        yield "  " + "  ".join(f"{text:{side}{width}}" for text, side, width in zip(line, sides, widths)).rstrip()


def headline(reason: str) -> str:
    return reason.partition("\n")[0]


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def format_seconds(seconds: float | None) -> str:
    return "once" if seconds is None else _scaled(seconds * 1e6, ("us", "ms", "s"))


def format_bytes(nbytes: float) -> str:
    return _scaled(nbytes, ("B", "kB", "MB", "GB", "TB"))


def format_share(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}"


def _scaled(value: float, units: tuple[str, ...]) -> str:
    step = sum(value >= 999.5 * 1000**n for n in range(len(units) - 1))
    return f"{value / 1000**step:.3g} {units[step]}"
