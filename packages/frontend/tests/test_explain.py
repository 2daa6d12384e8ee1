"""`explain`: what the report says, what it leaves alone, and its page in a browser."""

import copy
import html
import json
import os
import random
import re
import runpy
import shutil
import subprocess
import sys
import traceback
from collections import deque
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import stridewise
from stridewise_debugging.probes import Probes
from stridewise_ir import InterpreterTarget

devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
QUICK = {"target": "interpreter"}


def scores(x, bias):
    weights = (x + bias).softmax(1)
    centred = weights - weights.mean(0)
    torch._dynamo.graph_break()
    return centred.sort().values * 2


@devices
def test_kernels_lines_boundaries_fallbacks_and_breaks(device):
    x, bias = torch.randn(64, 512, device=device), torch.randn(512, device=device, requires_grad=True)
    report = stridewise.explain(scores, x, bias)
    assert [graph.role for graph in report.graphs] == ["forward", "forward", "backward", "backward"]

    softmax, *later = report.graphs[0].rows
    assert softmax.kind == "kernel" and "softmax" in softmax.name
    assert softmax.lines[0].code == "weights = (x + bias).softmax(1)"
    assert softmax.operators[:2] == ("aten.add.Tensor", "aten._softmax.default")
    assert "reduce maximum" in softmax.ir and "def " in softmax.source
    assert softmax.nbytes >= x.nbytes and softmax.seconds > 0 and softmax.bandwidth_share > 0
    boundaries = [read for row in later for read in row.reads if read.writer is not None]
    assert boundaries and all(read.note for read in boundaries)

    sort = report.graphs[1].rows[0]
    assert (sort.kind, sort.name, sort.reason) == ("aten", "aten.sort", "only ATen orders ties as eager does")
    [found] = report.breaks
    assert found.line.code == "torch._dynamo.graph_break()"
    assert all(text in str(report) for text in (softmax.name, "(ATen: only ATen", f"graph break at {found.line}"))


@devices
def test_totals_match_our_time_with_eagers_in_both_passes(device):
    def function(x, weight):
        hidden = (x @ weight).relu_()
        return hidden.softmax(1)

    x, weight = torch.randn(48, 64, device=device), torch.randn(64, 80, device=device, requires_grad=True)
    report = stridewise.explain(function, x, weight)
    for totals in report.by_operator, report.by_line:
        assert [total.seconds for total in totals] == sorted((total.seconds for total in totals), reverse=True)
        assert sum(total.seconds for total in totals) == pytest.approx(report.seconds)
        assert sum(total.eager_seconds or 0 for total in totals) == pytest.approx(report.eager_seconds)
    both = {total.name for total in report.by_operator if total.seconds and total.eager_seconds}
    assert {"aten.mm", "aten.relu", "aten._softmax", "aten._softmax_backward_data"} <= both
    assert {total.line.code for total in report.by_line} == {
        "hidden = (x @ weight).relu_()",
        "return hidden.softmax(1)",
    }
    products = [row for graph in report.graphs for row in graph.rows if row.operations]
    assert [row.operations for row in products] == [2 * 48 * 64 * 80] * 2
    assert all(row.peak_share > 0 and row.operand_type == "float32" for row in products)


def test_timing_eager_runs_no_python_again_and_does_not_change_what_the_function_sees():
    seen = []

    def step(counter):
        with torch.autocast("cpu"):
            counter.add_(1)
        noise = torch.rand(2)
        torch._dynamo.graph_break()
        seen.append((counter.item(), noise.tolist()))

    with torch.inference_mode():
        report = stridewise.explain(step, torch.zeros(()), options=QUICK | {"fallback_random": True})
    assert report.eager_seconds > 0 and seen == [(1, torch.rand(2).tolist())]


def test_our_own_draw_of_seeds_gets_no_advice():
    report = stridewise.explain(lambda x: F.dropout(x), torch.randn(8), options=QUICK)
    assert "aten.randint.low" in str(report) and not any("randint" in advice.finding for advice in report.advice)


def test_a_graph_that_fails_in_eager_is_still_explained():
    calls = []

    @torch.library.custom_op("explain::fails_at_first", mutates_args=())
    def fails_at_first(x: torch.Tensor) -> torch.Tensor:
        calls.append(None)
        if len(calls) == 1:
            raise MemoryError("no room")
        return x.clone()

    def function(x):
        with torch.autocast("cpu"), torch.no_grad():
            return fails_at_first(x)

    fails_at_first.register_fake(torch.empty_like)
    report = stridewise.explain(function, torch.ones(3), options=QUICK)
    assert report.eager_seconds is None and "eager was not timed: MemoryError: no room" in str(report)
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
    assert "register_decomposition" in report.advice[0].remedy


def test_recompiles_are_named_and_repeated_graphs_are_counted():
    def layer(x, turn):
        return x.sin() * turn

    @torch.compiler.disable(recursive=False)
    def model(x):
        return layer(layer(layer(x, 2), 2), 3)

    for _ in "the first time", "with nothing left over from it":
        report = stridewise.explain(lambda x: model(x), torch.ones(3), options=QUICK)
        assert [graph.calls for graph in report.graphs] == [2, 1]
        [found] = report.recompiles
        assert found.line.code == "layer" and "turn == 2" in found.reasons[0]
        assert any("layer was compiled again" in advice.finding for advice in report.advice)
    assert not stridewise.explain(layer, torch.ones(3), 2, options=QUICK).recompiles


@pytest.mark.parametrize(
    ("results", "reason"),
    [
        (lambda weights, mixed: mixed, ""),
        (lambda weights, mixed: (weights, mixed), "the graph returns them"),
        (lambda weights, mixed: (weights.cumsum(-1), mixed), "aten.cumsum.default reads them too"),
    ],
)
def test_attention_whose_scores_are_stored_says_why(results, reason):
    def attend(q, k, v):
        weights = (q @ k.mT).softmax(-1)
        return results(weights, weights @ v)

    [graph] = stridewise.explain(attend, *torch.randn(3, 2, 32, 8), options=QUICK).graphs
    assert graph.rows[0].stored_scores.startswith(reason) and bool(graph.rows[0].stored_scores) == bool(reason)


def test_weights_that_freezing_would_pack_are_marked():
    model, x = nn.Linear(64, 128).eval(), torch.randn(100, 64)
    with torch.no_grad():
        plain, frozen = (stridewise.explain(model, x, options={"freezing": on}) for on in (False, True))
    assert [row.unfrozen for row in plain.graphs[0].rows] == [True] and "freezing" in str(plain)
    assert not any(row.unfrozen for row in frozen.graphs[0].rows)
    assert "torch.no_grad()" in str(stridewise.explain(model, x, options=QUICK))


def test_a_backward_pass_inside_the_function_is_one_break():
    def step(x):
        x.sin().sum().backward()

    [found] = stridewise.explain(step, torch.ones(3, requires_grad=True), options=QUICK).breaks
    assert found.line.code == "x.sin().sum().backward()"


def test_the_bytes_moved_follow_sizes_that_depend_on_data():
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        report = stridewise.explain(lambda x: x[x < 5000].sin(), torch.arange(9000.0), options=QUICK)
    assert report.graphs[0].rows[-1].nbytes == 2 * 5000 * 4


@pytest.mark.parametrize("rows", [100, 20_000])
def test_the_bytes_moved_for_bags_count_each_index_once(rows):
    ids, table, offsets = torch.randint(rows, (4000,)), torch.randn(rows, 16), torch.arange(200) * 20
    report = stridewise.explain(F.embedding_bag, ids, table, offsets, options=QUICK)
    gathered = ids.nbytes + min(rows, len(ids)) * table[0].nbytes
    assert gathered < max(row.nbytes for row in report.graphs[0].rows) < 2 * gathered


def test_the_bytes_moved_by_a_gather_count_every_row():
    x, at = torch.randn(300, 50), torch.randint(50, (300, 20))
    [row] = stridewise.explain(torch.gather, x, 1, at, options=QUICK).graphs[0].rows
    assert row.nbytes == at.numel() * (4 + 8 + 4)


def test_a_frame_that_dynamo_gave_up_on_is_reported_every_time():
    def halve(x):
        for _ in range(2):
            if x.sum() > 1:
                x = x / 2
        return x

    compiled = torch.compile(halve, backend="stridewise", options=QUICK)
    compiled(torch.ones(3))
    for _ in range(2):
        [found] = stridewise.explain(compiled, torch.ones(3), options=QUICK).breaks
        assert found.line.code == "if x.sum() > 1:"


@devices
def test_a_training_step_leaves_tensors_optimizer_and_random_state_unchanged(device):
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout()).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    x, generator = torch.randn(6, 4, device=device), torch.Generator(device)

    def step(x):
        x.add_(torch.rand(4, generator=generator, device=device) + random.random())
        model(x).square().sum().backward()
        optimizer.step()

    def state():
        streams = torch.get_rng_state(), generator.get_state(), torch.get_device_module(device)
        on_device = streams[2].get_rng_state() if device == "cuda" else None
        tensors = x, model.state_dict(), [p.grad for p in model.parameters()], optimizer.state_dict()["state"]
        return copy.deepcopy((tensors, streams[:2], on_device, random.getstate()))

    for _ in "before the first step", "after it":
        before = state()
        report = stridewise.explain(step, x, options=QUICK if device == "cpu" else None)
        assert {"forward", "backward", "inference"} <= {graph.role for graph in report.graphs}
        assert_close(state(), before, rtol=0, atol=0)
        step(x)


def test_state_in_partials_slots_deques_and_numpy_is_left_unchanged():
    @dataclass(slots=True)
    class Held:
        value: torch.Tensor

    @torch.compiler.disable
    def noise(generator):
        return torch.rand(3, generator=generator) * np.random.rand()

    def step(generator, recent, held):
        held.value = held.value + noise(generator)
        recent.append(held.value)
        return Held(torch.sin(held.value))

    x, generator = torch.zeros(3, requires_grad=True), torch.Generator()
    held, recent, before = Held(x), deque([x], maxlen=1), (generator.get_state(), np.random.get_state()[1:])
    report = stridewise.explain(partial(step, generator), recent, held, options=QUICK)
    assert [graph.role for graph in report.graphs] == ["forward", "backward"]
    assert held.value is x and recent[0] is x
    assert_close((generator.get_state(), np.random.get_state()[1:]), before, rtol=0, atol=0)


def test_the_callers_own_backward_pass_still_works():
    weight = torch.randn(5, requires_grad=True)
    hidden = weight.exp()
    stridewise.explain(lambda x: (x * x).sum(), hidden, options=QUICK)
    assert weight.grad is None
    hidden.sum().backward()
    assert_close(weight.grad, hidden)


@pytest.mark.parametrize("part", [lambda x: x, lambda x: x[1:]], ids=["whole", "view"])
def test_a_write_in_place_leaves_no_trace_in_autograd(part):
    weight, scale = torch.randn(5, requires_grad=True), torch.tensor(3.0, requires_grad=True)
    hidden, plain = weight * 2, torch.ones(5)
    arguments = part(hidden), part(plain)
    stridewise.explain(lambda x, y: x.mul_(3) + y.add_(scale), *arguments, options=QUICK)
    assert not plain.requires_grad
    arguments[0].sum().backward()
    assert scale.grad is None
    assert_close(part(weight.grad), part(torch.full((5,), 2.0)))


def test_a_retained_gradient_is_left_unchanged():
    hidden = torch.randn(5, requires_grad=True) * 2
    hidden.retain_grad()
    stridewise.explain(lambda x: x.sin(), hidden, options=QUICK)
    assert hidden.grad is None


@pytest.mark.parametrize("trains", [False, True])
def test_lazy_modules_stay_uninitialised(trains):
    model, twin = (nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d()) for _ in range(2))
    function = (lambda x: model(x).sum().backward()) if trains else model
    report = stridewise.explain(function, torch.randn(4, 8), options=QUICK)
    assert [graph.role for graph in report.graphs] == ["forward", "backward"]
    assert repr(model) == repr(twin) and all(layer.has_uninitialized_params() for layer in model)
    for each in model, twin:
        torch.manual_seed(0)
        each(torch.randn(4, 5)).sin().sum().backward()
    assert_close(*((each.state_dict(), [p.grad for p in each.parameters()]) for each in (model, twin)))


@pytest.mark.parametrize("depth", [1, 2])
def test_a_reentrant_checkpoint_leaves_gradients_unchanged(depth):
    class Hidden:  # a snapshot does not look into classes
        layer = nn.Linear(8, 8)

    def block(y):
        torch._dynamo.graph_break()
        return Hidden.layer(y)

    for _ in range(depth):
        block = partial(checkpoint, block, use_reentrant=True)
    x, steps = torch.randn(4, 8, requires_grad=True), []
    Hidden.layer.bias.grad = torch.ones(8)
    Hidden.layer.weight.register_post_accumulate_grad_hook(lambda _: steps.append(1))
    report = stridewise.explain(lambda x: block(x * 2).sin(), x, options=QUICK)
    assert [graph.role for graph in report.graphs] == ["forward", "forward", "backward", "backward"]
    assert x.grad is None and Hidden.layer.weight.grad is None and not steps
    assert_close(Hidden.layer.bias.grad, torch.ones(8))


def test_an_error_of_the_function_leaves_its_arguments_unchanged():
    def failing(x, i):
        x.add_(1)
        torch._dynamo.graph_break()
        return x[i]

    x = torch.zeros(3)
    with pytest.raises(IndexError):
        stridewise.explain(failing, x, torch.tensor([3]), options=QUICK)
    assert not x.any()


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="a function or a module, not Tensor"):
        stridewise.explain(torch.ones(2))
    with pytest.raises(ValueError, match="no option 'frezing'"):
        stridewise.explain(torch.sin, torch.ones(2), options={"frezing": True})
    with pytest.raises(RuntimeError, match=r"backend='stridewise' raised:\n.* no target 'nubma'"):
        stridewise.explain(torch.sin, torch.ones(2), options={"target": "nubma"})


def test_compiling_does_not_import_the_tools():
    script = "import sys, stridewise; sys.exit('stridewise_debugging' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@devices
def test_the_profiler_names_kernels(device):
    compiled, x = torch.compile(lambda x: F.gelu(x).softmax(0), backend="stridewise"), torch.ones(9, device=device)
    compiled(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
        compiled(x)
    assert "stridewise::gelu_softmax" in {event.name for event in trace.events()}


def test_a_traceback_shows_generated_source():
    with pytest.raises(IndexError) as raised:
        torch.compile(lambda x, i: x[i], backend="stridewise", options=QUICK)(torch.ones(3), torch.tensor([5]))
    frame = traceback.extract_tb(raised.tb)[-1]
    assert "stridewise host program" in frame.filename and frame.line.startswith("raise fault_error")


def test_a_fault_of_a_code_generator_names_the_operator_and_the_line():
    class Broken(InterpreterTarget):
        def compile(self, kernels):
            return [b"" if "tan" not in kernel.name else 1 / 0 for kernel in kernels]

    def function(x):
        y = x.sin().sort().values
        return y.tan()

    expected = r"failed in code generation: ZeroDivisionError.*\n  aten.tan.default at .*: return y.tan\(\)"
    with pytest.raises(RuntimeError, match=expected):
        torch.compile(function, backend="stridewise", options={"target": Broken})(torch.ones(3))


@pytest.fixture
def in_browser(tmp_path):
    """Opens a report's page, runs the body of a function in it, and gives what that returns."""
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not browser:
        pytest.skip("needs Chromium")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    command = [browser, *(f"--{flag}" for flag in flags.split()), "--disable-sync", "--window-size=1400,900"]
    command += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)

    def run(report, body):
        page = tmp_path / "report.html"
        report.save(page)
        with page.open("a", encoding="utf-8") as file:
            file.write(f"<script>document.title = JSON.stringify((() => {{ {body} }})())</script>")
        arguments = f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom", page.as_uri()
        dom = subprocess.run([*command, *arguments], capture_output=True, encoding="utf-8", timeout=300).stdout
        return json.loads(html.unescape(re.search("<title>(.*?)</title>", dom)[1]))

    return run


MARKUP = (
    """</template></pre><script>window.ran = true</script><img src="x" onerror='window.ran = true'> &amp; {{ 7 }}"""
)


def test_source_text_stays_text(in_browser, tmp_path):
    file = tmp_path / "a'<b>.py"
    file.write_text(f"def function(x):\n    y = x.sin()  # {MARKUP}\n    print(end='')  # {MARKUP}\n    return y\n")
    function = runpy.run_path(file)["function"]
    function.__qualname__ = MARKUP
    report = stridewise.explain(function, torch.ones(3))
    seen = in_browser(
        report,
        """
        const text = selector => document.querySelector(selector).textContent;
        const texts = ["h1", "aside .total .line code", "aside .advice .line code", "details code"].map(text);
        const extra = all("aside img, aside .line b, aside script").length;
        rows[0].click();
        texts.push(text("aside .line code"));
        document.querySelector("h2 a").click();
        texts.push(text("aside pre"));
        return {texts, ran: "ran" in window, extra: extra + all("img, nav b, script").length};
        """,
    )
    assert all(MARKUP in text for text in seen["texts"])
    assert (seen["ran"], seen["extra"]) == (False, 2)  # the page's own script, and the test's
    assert re.fullmatch('<iframe [^<>]* srcdoc="[^"<>]*"></iframe>', report._repr_html_())


def test_a_page_of_500_kernels_can_be_searched_and_read(in_browser):
    def long(x):
        first = x = x.tanh().cumsum(1)
        for turn in range(499):
            x = (x / 16).cumsum(turn % 2)
        return x + first

    report = stridewise.explain(long, torch.rand(16, 16))
    assert len(report.graphs[0].rows) == 500 and len(str(report).splitlines()) < 60
    seen = in_browser(
        report,
        """
        const top = element => { const box = element.getBoundingClientRect(); return box.top + box.height / 2; };
        rows[499].click();
        const seen = {
            shown: aside.querySelector(".key").textContent,
            highlighted: aside.querySelectorAll("pre span.k").length > 0,
            inView: top(rows[499]) < innerHeight,
            aligned: Math.abs(top(all("circle")[499]) - top(rows[499])) < 2,
            wires: all("path").length,
            wide: nav.scrollWidth > nav.clientWidth,
            fetched: all("[src], [href]").length + performance.getEntriesByType("resource").length,
        };
        all("header a")[0].click();
        all('[data-filter="aten.tanh"]')[0].click();
        return {...seen, found: rows.filter(row => row.offsetHeight).length};
        """,
    )
    expected = {"highlighted": True, "inView": True, "aligned": True, "wires": 499, "wide": False, "fetched": 0}
    assert seen == expected | {"shown": "generated kernel · inference #499", "found": 1}


def test_a_result_that_feeds_another_may_cross_a_break():
    def function(x):
        hidden = x.sin()
        total = hidden.sum()
        torch._dynamo.graph_break()
        return hidden.exp() * total

    report = stridewise.explain(function, torch.randn(5, requires_grad=True), options=QUICK)
    assert [graph.role for graph in report.graphs].count("backward") == 2


def test_no_dispatch_mode_slows_the_steps_that_are_timed(monkeypatch):
    def timed_run(*args):
        run = load(*args)
        return lambda inputs: (modes.append(torch._C._len_torch_dispatch_stack()), run(inputs))

    modes, load = [], Probes.load
    monkeypatch.setattr(Probes, "load", timed_run)
    stridewise.explain(lambda x: x.exp().topk(2), torch.randn(8), options=QUICK)
    assert set(modes) == {0}


def test_a_fused_product_is_listed_under_its_own_line():
    def layer(x, weight):
        wide = weight.float()
        return x @ wide

    [row] = stridewise.explain(layer, torch.randn(2, 256), torch.randn(256, 256).bfloat16()).graphs[0].rows
    assert [line.code for line in row.lines] == ["return x @ wide", "wide = weight.float()"]
