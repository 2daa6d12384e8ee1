"""Totals and advice, from rows whose times are given."""

from dataclasses import replace

import pytest

from stridewise_debugging import Report
from stridewise_debugging.advice import advise
from stridewise_debugging.findings import Graph, Line, Row, Total, work_of
from stridewise_debugging.totals import totals

FIRST, SECOND = Line("model.py", 1, "y = gelu(x @ w)"), Line("model.py", 2, "return y + x")
OPTIONS = {"freezing": False, "fallback_random": False}
KERNEL = Row(0, "kernel", "k", 1.0, (FIRST,))
PRODUCT = replace(KERNEL, operations=1, operand_type="float32", peak_share=0.1, bandwidth_share=0.1)


def graph(*rows, device="cpu", calls=1):
    return Graph("inference", device, rows, 1e10, "", calls)


def test_a_fused_kernels_time_is_shared_as_eagers_is():
    mm, gelu, add = (FIRST, "aten.mm"), (FIRST, "aten.gelu"), (SECOND, "aten.add")
    rows = replace(KERNEL, seconds=2.0, work=(gelu, mm)), replace(KERNEL, seconds=0.25, work=(add,))
    by_operator, by_line = totals([graph(*rows, calls=2)], {mm: 6.0, gelu: 2.0, (FIRST, "aten.t"): 1.0})
    assert by_operator == (
        Total("aten.mm", 3.0, 6.0),
        Total("aten.gelu", 1.0, 2.0),
        Total("aten.add", 0.5, None),
        Total("aten.t", 0, 1.0),
    )
    assert by_line == (Total("model.py:1", 4.0, 9.0, FIRST), Total("model.py:2", 0.5, None, SECOND))
    assert [total.seconds for total in totals([graph(*rows)], None)[0]] == [1.0, 1.0, 0.25]


@pytest.mark.parametrize(
    ("eager", "traced"),
    [
        ("aten.add_.Tensor", "aten.add.Scalar"),
        ("aten.native_batch_norm.default", "aten._native_batch_norm_legit_no_training.default"),
    ],
)
def test_what_tracing_renames_is_one_operator(eager, traced):
    assert work_of(None, eager) == work_of(None, traced)


@pytest.mark.parametrize(
    ("row", "device", "options", "expected"),
    [
        (replace(KERNEL, kind="aten", name="aten.fft", reason="it has no rule"), "cpu", {}, "since it has no rule"),
        (replace(KERNEL, kind="aten", name="mine.op"), "cpu", {}, "register_decomposition"),
        (replace(KERNEL, kind="aten", name="aten.rand"), "cpu", {"fallback_random": True}, "`fallback_random` off"),
        (replace(KERNEL, stored_scores="they are returned"), "cpu", {}, "since they are returned"),
        (replace(KERNEL, bandwidth_share=0.9), "cpu", {}, "as fast as memory"),
        (replace(PRODUCT, unfrozen=True), "cpu", {}, '"freezing": True'),
        (replace(PRODUCT, unfrozen=True), "cpu", {"freezing": True}, "p.data.clone()"),
        (replace(PRODUCT, bandwidth_share=0.8), "cpu", {}, "quantise"),
        (replace(PRODUCT, peak_share=0.9), "cpu", {}, "less arithmetic"),
        (replace(PRODUCT, peak_share=0.9), "cuda:0", {}, "set_float32_matmul_precision"),
    ],
)
def test_each_cost_has_its_advice(row, device, options, expected):
    [advice] = advise(Report("f", (graph(row, device=device),)), OPTIONS | options)
    assert expected in f"{advice.finding} {advice.remedy}" and (advice.seconds, advice.line) == (1.0, FIRST)


def test_advice_is_for_large_costs_and_the_largest_first():
    sort, small = (Row(0, "aten", name, seconds) for name, seconds in [("aten.sort", 2.0), ("aten.fft", 0.1)])
    by_line = Total("model.py:1", 3.0, 1.0, FIRST), Total("model.py:2", 3.0, 2.9, SECOND)
    report = Report("f", (graph(PRODUCT, sort, small, sort),), by_line=by_line)
    found = advise(report, OPTIONS)
    assert [advice.seconds for advice in found] == [4.0, 3.0]
    assert "78%  aten.sort is not fused" in str(replace(report, advice=found)) and "1 s in eager" in found[1].finding
