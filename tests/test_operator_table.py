"""The manual's lists of operators are those of the code."""

from tools.operator_table import PAGE, with_true_lists


def test_the_lists_are_up_to_date():
    page = PAGE.read_text(encoding="utf-8")
    assert page == with_true_lists(page), "run `python tools/operator_table.py`"
    assert all(f"`{name}`" in page for name in ("cumsum", "native_layer_norm", "native_dropout"))
