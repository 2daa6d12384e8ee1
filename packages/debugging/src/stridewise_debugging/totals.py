"""Adds up time by operator and by line."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from .findings import Graph, Line, Total, Work

_Key = TypeVar("_Key")


def totals(graphs: Sequence[Graph], eager: Mapping[Work, float] | None) -> tuple[tuple[Total, ...], tuple[Total, ...]]:
    """By operator and by line, the slowest first."""
    ours = _divided(graphs, eager or {})

    def grouped(key: Callable[[Work], _Key]) -> list[tuple[_Key, float, float | None]]:
        sums: dict[_Key, list[float]] = defaultdict(lambda: [0, 0])
        for side, times in enumerate((ours, eager or {})):
            for work, seconds in times.items():
                sums[key(work)][side] += seconds
        ranked = sorted(sums.items(), key=lambda item: item[1], reverse=True)
        return [(name, own, theirs or None) for name, (own, theirs) in ranked]

    def of_line(line: Line | None, seconds: float, eager_seconds: float | None) -> Total:
        return Total(str(line or "an unknown line"), seconds, eager_seconds, line)

    by_operator = tuple(Total(*found) for found in grouped(lambda work: work[1]))
    return by_operator, tuple(of_line(*found) for found in grouped(lambda work: work[0]))


def _divided(graphs: Sequence[Graph], eager: Mapping[Work, float]) -> dict[Work, float]:
    """A fused kernel's time cannot be measured in parts, so its operators share it as they share eager's."""
    rows = [(row.work or ((None, row.name),), row.seconds, graph.calls) for graph in graphs for row in graph.rows]
    runs: Counter[Work] = Counter()
    for parts, _, calls in rows:
        runs.update(dict.fromkeys(parts, calls))
    ours: dict[Work, float] = defaultdict(float)
    for parts, seconds, calls in rows:
        known = {work: eager[work] / runs[work] for work in parts if eager.get(work)}
        weights = [known.get(work, min(known.values(), default=1)) for work in parts]
        for work, weight in zip(parts, weights):
            ours[work] += (seconds or 0) * calls * weight / sum(weights)
    return ours
