"""The benchmarks' checks and reports. Nothing here depends on how long anything takes."""

import re
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import language, operator_cases, operators, report, studies, timing, tuning
from stridewise_decomp import decomposition_table
from stridewise_lowering import lowered_operators

ROOT = Path(__file__).parent.parent
RESULTS = {
    "cpu": {
        "kernels": {
            "machine": "Some processor",
            "software": "some torch",
            "rows": {
                "won": {"copy": 1e-6, "eager": 8e-6, "Inductor": 4e-6, "stridewise": 1e-6},
                "lost": {"copy": 1e-6, "eager": 4e-6, "Inductor": 1e-6, "stridewise": 2e-6},
                "broke": None,
            },
        }
    }
}


def test_tables_show_losses_and_failures_with_the_wins():
    page = report.fill("a\n<!-- benchmark cpu kernels -->\nstale\n<!-- end -->\nb", RESULTS)
    assert "| lost | 1.00 | 4.00 | 1.00 | 2.00 | 2.00× | 0.50× |" in page
    assert "| broke | failed |" in page
    assert "**4.00×** | **1.41×** |" in page
    assert "Some processor" in page
    assert "stale" not in page
    assert "0.50× (lost)" in report.summary(RESULTS)


def test_a_headline_of_a_gpu_is_against_inductors_best_mode():
    def on_gpu(**modes):
        row = {"eager": 8, "Inductor": 4, "stridewise": 1} | {f"Inductor, {mode}": time for mode, time in modes.items()}
        return {"cuda": {"models": {"machine": "A card", "rows": {"model": row}}}}

    assert "| 8.00× | 2.00× | 2.00× (model) |" in report.summary(on_gpu(graphs=2), headlines=True)
    assert report.summary(on_gpu(), headlines=True) == report.UNMEASURED
    assert "4.00× (default mode)" in report.summary(on_gpu())


def test_the_chart_is_drawn(tmp_path):
    report.draw_chart(RESULTS, tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("page", ["README.md", "docs/performance.md"])
def test_the_manual_shows_the_saved_results(page):
    text = (ROOT / page).read_text(encoding="utf-8")
    assert report.fill(text, report.load(ROOT / "benchmarks/results")) == text


def test_every_contender_is_timed():
    times = timing.Race("column_sum", ["copy", "eager", "stridewise"], "cpu").run()
    assert list(times) == ["copy", "eager", "stridewise"]


@pytest.mark.parametrize("kind", [language.Plain, language.Int8, language.Int4])
def test_the_language_model_decodes_as_it_reads_a_prompt(kind):
    sizes, tokens = language.Sizes(128, 192, 4, 2, 2, 50), torch.randint(50, (2, 5))
    cached, plain = (language.LanguageModel(sizes, kind, torch.float32, cache) for cache in [(2, 8), None])
    plain.load_state_dict(cached.state_dict(), strict=False)
    with torch.no_grad():
        logits = [cached(tokens[:, [n]], torch.tensor([n])) for n in range(5)]
        torch.testing.assert_close(logits[-1], plain(tokens, torch.arange(5)), rtol=1e-4, atol=1e-4)


def test_a_tuned_number_is_timed_only_where_it_changes_the_code():
    ratios = tuning.measure("column_sum", "cpu", ["BAND_STREAMS", "LONGEST_UNBANDED", "FEW_FILTERS"])
    assert set(ratios) == {("BAND_STREAMS", 0.5), ("BAND_STREAMS", 2)}


@pytest.mark.parametrize("device", tuning.TARGETS)
def test_every_tuned_number_is_read_where_it_is_used(device):
    folder = Path(tuning.table_of(device).__file__).parent
    source = "".join(path.read_text(encoding="utf-8") for path in folder.rglob("*.py") if path.name != "tuning.py")
    assert set(re.findall(r"\btuning\.([A-Z0-9_]+)", source)) == set(tuning.numbers(device))


def test_a_wrong_result_gets_no_time(monkeypatch):
    def doubling(graph, examples):
        return lambda *arguments: [2 * result for result in graph(*arguments)]

    monkeypatch.setitem(studies.CONTENDERS, "wrong", {"backend": doubling})
    with pytest.raises(timing.WrongResult):
        timing.Race("column_sum", ["wrong"], "cpu")


# Other spellings of what the cases time, what only tracing, a GPU or export makes, and operators that do no work.
UNTIMED = re.compile(
    r"prims::|stridewise::|_foreach_|(?<!index)(?<!_to)_copy$|_functional$|::_(unsafe|native_batch|batch)_|cudnn|miopen"
    r"|_scaled_dot_product|jagged|_fused_rms|::(empty|batch_norm_backward|true_divide|_int_mm|_assert_async)"
    r"|::_(addmm_activation|chunk_cat|safe_softmax|transformer)|grouped_mm"
)


def test_the_sweep_has_a_case_for_every_operator():
    def stem(name):
        return re.sub(r"(?<!_)_$", "", name.partition(".")[0])

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            missing.discard(stem(operator.name()))
            return operator(*args, **kwargs or {})

    missing = set(map(stem, [*lowered_operators(), *(operator.name() for operator in decomposition_table())]))
    for case in (case for cases in operator_cases.KINDS.values() for case in cases):
        function, arguments = operator_cases.build(case, operator_cases.Form((1, 8, 8, 8)), "cpu")
        with Recording():
            function(*arguments)
            if not re.search("floor_divide|heaviside", case) and (step := operators.step_of(function, arguments, True)):
                step()
    assert not {name for name in missing if not UNTIMED.search(name)}


def test_the_sweep_times_what_has_a_gradient(monkeypatch):
    monkeypatch.setitem(operator_cases.FORMS, "tiny", operator_cases.Form((1, 2, 3, 4)))
    eager, _ = operators.measure("x.sin()", "tiny", True, "cpu", 0, operators.Turns(1))
    assert eager > 0
    assert operators.measure("x.isnan()", "tiny", True, "cpu", 0, operators.Turns(1)) is None
