"""Rewrite the lists in docs/operators.md from the decomposition table and the lowering's rules."""

import itertools
import re
from collections.abc import Iterable
from pathlib import Path

import torch

from stridewise_decomp import decomposition_table
from stridewise_lowering import lowered_operators

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"
GENERATED = re.compile(r"(<!-- generated: (?P<list>\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
NEWER = ("_foreach_clone", "_foreach_mm")  # decomposed where torch has them, which 2.11 does not


def table_of(qualified_names: Iterable[str]) -> str:
    """A Markdown table of the operators, one row to an initial. Overloads count as one."""
    names = {name.removeprefix("aten::").partition(".")[0] for name in qualified_names}
    ordered = sorted(names, key=lambda name: (name.lstrip("_"), name))
    rows = [
        f"| {initial} | {', '.join(f'`{name}`' for name in row)} |\n"
        for initial, row in itertools.groupby(ordered, key=lambda name: name.lstrip("_")[0])
    ]
    return f"| | {len(names)} operators |\n|---|---|\n{''.join(rows)}"


def with_true_lists(page: str) -> str:
    ours = {op for op in decomposition_table() if op.namespace == "aten"}
    deterministic = ours & decomposition_table(fallback_random=True).keys()
    lists = {
        "lowered": lowered_operators(),
        "decomposed": [op.name() for op in deterministic] + [x for x in NEWER if not hasattr(torch.ops.aten, x)],
        "random": [op.name() for op in ours - deterministic],
    }
    return GENERATED.sub(lambda found: found[1] + table_of(lists[found["list"]]) + found[3], page)


if __name__ == "__main__":
    PAGE.write_text(with_true_lists(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
