import logging
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import stridewise.__main__
from stridewise import inductor_options, targets
from stridewise.options import Options
from stridewise.pipeline import compile_graph
from stridewise_codegen_numba import launching
from stridewise_ir import InterpreterTarget


@pytest.fixture(autouse=True)
def fresh():
    torch._dynamo.reset()


def first_result(**settings):
    return torch.compile(lambda x: x.sin() + 1, backend="stridewise", **settings)(torch.zeros(3))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mode": "fastest"}, "no mode 'fastest'. The modes are default, reduce-overhead, max-autotune"),
        ({"options": {"frezing": True}}, "no option 'frezing'. The options are target, pad_strides, freezing"),
        ({"options": {"trace.enabeld": True}}, "no option 'trace.enabeld'.*Did you mean 'trace.enabled'"),
        ({"options": {"post_grad_custom_post_pass": print}}, "cannot honour Inductor's option 'post_grad_custom_post"),
        ({"options": {"rocm.archh": []}}, "no option 'rocm.archh'.*Did you mean 'rocm.arch'"),
        ({"options": {"numerics": "strict"}}, "cannot honour Inductor's option 'numerics'"),
        ({"options": {"freezing": "no"}}, "'freezing' is True or False"),
        ({"options": {"target": "cuda"}}, "no target 'cuda'. The targets are interpreter, numba"),
        ({"options": {"target": 3}}, "a target's name or its class"),
    ],
)
def test_a_mistake_is_named_with_what_is_valid(settings, message):
    with pytest.raises(RuntimeError, match=message):
        first_result(**settings)


def test_modes_and_inductors_names():
    assert Options.parse("default") == Options()
    assert Options.parse("reduce-overhead") == Options.parse(options={"triton.cudagraphs": True})
    assert Options.parse("max-autotune-no-cudagraphs") == Options(max_autotune=True, cudagraphs=False)
    assert Options.parse(options={"comprehensive_padding": False}) == Options(pad_strides=False)
    assert_close(first_result(mode="max-autotune"), torch.ones(3))


def test_inductors_options_that_change_results_are_mapped():
    assert Options.parse(options={"align_random_eager": True}) == Options(fallback_random=True)
    assert Options.parse(options={"deterministic": True, "max_autotune": True}) == Options()
    assert Options.parse(options={"align_random_eager": False, "nan_asserts": False}) == Options()


def test_inductors_other_options_are_logged_once(caplog):
    inductor_options._log_once.cache_clear()
    options = {"epilogue-fusion": True, "trace.enabled": False, "compile_threads": 4, "emulate_precision_casts": True}
    assert Options.parse(options=options) == Options()
    assert_close(first_result(options=options), torch.ones(3))
    assert sum("has no effect" in record.getMessage() for record in caplog.records) == len(options)


def test_each_of_inductors_modes_means_what_its_options_mean():
    from torch._inductor import list_mode_options  # noqa: TID251

    for mode, options in list_mode_options().items():
        off = {"cudagraphs": False} if mode.endswith("no-cudagraphs") else {}  # which is Inductor's default
        assert Options.parse(mode) == Options.parse(options=options | off)


@pytest.mark.skipif(not torch.__version__.startswith("2.14."), reason="the list is that of torch 2.14")
def test_each_of_inductors_options_is_accepted_at_its_default():
    from torch._inductor import config  # noqa: TID251

    for name, default in config.get_config_copy().items():
        Options.parse(options={name: default})


def test_a_class_serves_as_a_target():
    compiled = []

    class Mine(InterpreterTarget):
        def compile(self, kernels):
            compiled.extend(kernels)
            return super().compile(kernels)

    assert_close(first_result(options={"target": Mine}), torch.ones(3))
    assert len(compiled) == 1


def test_a_missing_triton_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setitem(targets.installed(), "triton", SimpleNamespace(load=lambda: __import__("triton")))
    with pytest.raises(ModuleNotFoundError, match=r"pip install '\.\[gpu\]'"):
        targets.targets_for(["cuda:7"], Options())


@pytest.mark.parametrize(
    ("stage", "text"),
    [("graph", "aten.sin"), ("lowered", "sin("), ("scheduled", "free "), ("kernels", "def "), ("host", "def run")],
)
def test_logging_prints_a_stage_even_of_a_stored_graph(caplog, stage, text):
    first_result()
    torch._dynamo.reset()
    with caplog.at_level(logging.DEBUG, f"stridewise.{stage}"):
        first_result()
    assert text in caplog.text


def test_the_command_line_shows_the_installation_and_shows_and_clears_the_cache(monkeypatch, capsys, tmp_path):
    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["stridewise", *arguments])
        stridewise.__main__.main()
        return " ".join(capsys.readouterr().out.split())

    monkeypatch.setenv("STRIDEWISE_CACHE_DIR", str(tmp_path))
    shown = command()
    assert all(text in shown for text in ("torch 2.", "numba", "bit vectors", "eager's result", str(tmp_path)))
    first_result(options={"target": "interpreter"})
    assert "graphs 1 kernels 1 versions 0" in command("cache")
    assert "graphs 0 kernels 0" in command("cache", "clear")


def fail_to_load(*_):
    raise OSError("no executable memory")


@pytest.mark.parametrize(
    ("breakage", "message"),
    [
        (lambda patch: patch.setattr(launching, "Library", fail_to_load), "no executable memory"),
        (lambda patch: patch.setattr(launching, "load", lambda code: lambda *_: 0), "not close"),
        (lambda patch: patch.setenv("TORCHDYNAMO_DISABLE", "1"), "compiled nothing"),
    ],
    ids=["not loaded", "wrong", "disabled"],
)
def test_the_command_line_fails_if_no_kernel_works(monkeypatch, capsys, breakage, message):
    monkeypatch.setattr(sys, "argv", ["stridewise"])
    breakage(monkeypatch)
    with pytest.raises(SystemExit, match="1"):
        stridewise.__main__.main()
    assert message in capsys.readouterr().out.partition("FAILED")[2]


def test_a_rocm_build_of_torch_leaves_its_gpus_to_aten(monkeypatch):
    with FakeTensorMode():
        inputs = [torch.empty(8, device="cuda:0"), torch.empty(8)]
        graph = make_fx(lambda x, y: (x.sin(), y.cos()))(*inputs)
    monkeypatch.setattr(torch.version, "hip", "7.1")
    assert list(targets.targets_for(["cpu", "cuda:0"], Options())) == ["cpu"]
    source = compile_graph(graph, inputs, "inference", Options(cudagraphs=True), None)._state[0].source
    assert "aten_sin" in source and "aten_cos" not in source


@torch.no_grad()
def test_freezing_follows_new_weights_and_a_second_instance():
    def network():
        model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(64, 40))
        model[1].running_var.uniform_(1, 2)
        return model.eval()

    first, second, x = network(), network(), torch.randn(2, 3, 4, 4)
    compiled = torch.compile(lambda model, x: model(x), backend="stridewise", options={"freezing": True})
    assert_close(compiled(first, x), first(x))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(compiled(second, x), second(x))
        first.load_state_dict(network().state_dict())
        assert_close(compiled(first, x), first(x))
