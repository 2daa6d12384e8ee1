"""stridewise in Inductor's place: `replace_inductor` and `python -m stridewise run`."""

import os
import subprocess
import sys
from unittest.mock import patch

import pytest
import torch
from torch.testing import assert_close

import stridewise
from stridewise import entry, launching
from stridewise.options import Options


@pytest.fixture
def seen(monkeypatch):
    """The options of each graph that reaches stridewise."""
    torch._dynamo.reset()
    seen = []
    monkeypatch.setattr(entry, "compile_traced", lambda graph, _, options: seen.append(options) or graph)
    return seen


def function(x):
    return x.sin() + 1


def backends():
    """The names of what `torch.compile` hands to Dynamo, and of what Dynamo finds under Inductor's name."""
    with patch("torch._dynamo.optimize") as optimize:
        torch.compile(function)
    return optimize.call_args.kwargs["backend"].compiler_name, torch._dynamo.lookup_backend("inductor").__name__


@pytest.mark.parametrize(
    ("compile", "options"),
    [
        (torch.compile, Options()),
        (lambda f: torch.compile(f, backend="inductor", mode="reduce-overhead"), Options(cudagraphs=True)),
        (torch.compile(mode="lite"), Options(fallback_random=True)),
        (torch.compile(options={"freezing": True, "shape_padding": True}), Options(freezing=True)),
        (lambda f: torch._dynamo.optimize("inductor")(f), Options()),
    ],
)
def test_every_way_to_ask_for_inductor_gets_stridewise(seen, compile, options):
    with stridewise.replace_inductor():
        compiled = compile(function)
    assert_close(compiled(torch.zeros(3)), torch.ones(3))
    assert seen == [options]


def test_a_backend_that_wraps_inductor_keeps_its_patches(seen):
    def wrapping(graph, inputs):
        return torch._dynamo.lookup_backend("inductor")(graph, inputs, config_patches={"freezing": True})

    with stridewise.replace_inductor():
        torch.compile(function, backend=wrapping)(torch.zeros(3))
    assert seen == [Options(freezing=True)]


def test_other_backends_are_left_alone(seen):
    with stridewise.replace_inductor():
        torch.compile(function, backend="eager")(torch.zeros(3))
    assert not seen


def test_nothing_is_replaced_before_it_is_asked_for_or_after_it_is_undone():
    assert backends() == ("inductor", "inductor")
    first, second = stridewise.replace_inductor(), stridewise.replace_inductor()
    first.undo()
    first.undo()
    assert backends() == ("stridewise", "stridewise")
    second.undo()
    assert backends() == ("inductor", "inductor")


def test_a_replaced_function_compiles_ahead_of_time(tmp_path):
    with stridewise.replace_inductor(), torch._dynamo.config.patch(enable_aot_compile=True):
        compiled = torch.compile(function, fullgraph=True, options={"target": "interpreter"})
        compiled.aot_compile(((torch.zeros(3),), {})).save_compiled_function(tmp_path / "saved")
    with (tmp_path / "saved").open("rb") as file:
        assert_close(torch.compiler.load_compiled_function(file)(torch.zeros(3)), torch.ones(3))


PROGRAM = """
import sys
assert "torch" not in sys.modules and sys.is_customised

def work():
    import torch
    assert "stridewise" not in sys.modules
    assert torch.compile(lambda x: x + 1, options={"target": "interpreter"})(torch.zeros(1)).item() == 1
    assert torch._dynamo.lookup_backend("inductor").__name__ == "stridewise"

if __name__ == "__main__":
    if "--spawn" in sys.argv:
        import multiprocessing
        child = multiprocessing.get_context("spawn").Process(target=work)
        child.start()
        child.join()
        assert child.exitcode == 0
    else:
        work()
    sys.stdout.write(f"ran with {' '.join(sys.argv[1:])} {sys.flags.utf8_mode}\\n")
    sys.exit(int(sys.argv[1]))
"""
RUN = "-m", "stridewise", "run"
TORCHRUN = "-m", "torch.distributed.run", "--nproc-per-node=2"


@pytest.mark.parametrize(
    ("command", "lines", "status"),
    [
        (("-X", "utf8", *RUN, "program.py", "7", "--spawn", "-h"), ["ran with 7 --spawn -h 1"], 7),
        pytest.param((*RUN, "-m", "program", "0"), ["ran with 0 0"], 0, marks=pytest.mark.slow),
        pytest.param((*TORCHRUN, *RUN, "program.py", "0"), ["ran with 0 0"] * 2, 0, marks=pytest.mark.slow),
        pytest.param((*RUN, *TORCHRUN, "program.py", "0"), ["ran with 0 0"] * 2, 0, marks=pytest.mark.slow),
    ],
    ids=["script", "module", "under torchrun", "of torchrun"],
)
def test_an_unchanged_program_and_its_children_run_with_stridewise(tmp_path, command, lines, status):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("import sys; sys.is_customised = True")
    path = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "PYTHONUTF8": "0"}
    done = subprocess.run([sys.executable, *command], cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True)
    assert (done.stdout.splitlines(), done.returncode) == (lines, status)


def test_the_launcher_imports_no_torch(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit(3)")  # `-m` looks in the working folder first
    done = subprocess.run([sys.executable, *RUN, "-c", "print('ran')"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.returncode) == ("ran\n", 0)


def command_of(monkeypatch, python, program):
    """What `python PYTHON run PROGRAM` gives to the next Python."""
    monkeypatch.setattr(sys, "orig_argv", ["python", *python.split(), "run", *program.split()])
    with patch("os.execve") as execute, patch("subprocess.call", execute), patch("sys.exit"):
        launching.run_program(program.split())
    return " ".join(execute.call_args_list[0].args[os.name != "nt"][1:])


@pytest.mark.parametrize(
    ("python", "kept"),
    [
        ("-Om stridewise", "-O"),
        ("-O -mstridewise", "-O"),
        ("-uOOmstridewise", "-u -O -O"),
        ("-BWignore::ImportWarning -X dev -m stridewise", "-B -W ignore::ImportWarning -X dev"),
        ("--check-hash-based-pycs never -m stridewise", "--check-hash-based-pycs never"),
    ],
)
@pytest.mark.parametrize("program", ["s.py -I", "-m s -E", "-mIES -S", "-c pass -I", "- -I", "-WI s.py"])
def test_run_keeps_pythons_options_and_leaves_the_programs_alone(monkeypatch, python, kept, program):
    assert command_of(monkeypatch, python, program) == f"{kept} {program}"


@pytest.mark.parametrize("flags", ["-I", "-E", "-S", "-uI", "-X dev -E", "-Werror -S"])
def test_run_refuses_options_that_would_leave_inductor_in_place(monkeypatch, flags):
    for python, program in (f"{flags} -m stridewise", "s.py"), ("-m stridewise", f"{flags} s.py"):
        with pytest.raises(ValueError, match="-E, -I or -S"):
            command_of(monkeypatch, python, program)


def test_run_needs_a_program(monkeypatch, capsys):
    from stridewise.__main__ import main

    monkeypatch.setattr(sys, "argv", ["stridewise", "run"])
    with pytest.raises(SystemExit):
        main()
    assert "name a script or a module" in capsys.readouterr().err
