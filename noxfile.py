"""The project's checks. `nox` runs those that CI runs, and `nox --list` shows them all.

torch is several gigabytes, so it is installed once, by the session `torch`. Every other session has a small
environment of its own, which sees that one only if what it installs depends on torch.
"""

import shutil
import sysconfig
import tempfile
from pathlib import Path

import nox
from packaging.requirements import Requirement

nox.needs_version = ">=2026.10.20"
nox.options.reuse_venv = "yes"
nox.options.allow_parallel = True
nox.options.parallel = "auto"

ROOT = Path(__file__).parent
BUNDLE = nox.project.load_toml(ROOT / "pyproject.toml")
# The longest sessions come first, so that the short ones fill the gaps.
FOLDERS = ["frontend", "codegen_numba", "codegen_triton", "lowering", "decomp", "runtime", "schedule", "ir"]
FOLDERS += ["debugging", "deploy"]
PROJECTS = {name: nox.project.load_toml(ROOT / "packages" / name / "pyproject.toml")["project"] for name in FOLDERS}
FOLDER_OF = {project["name"]: name for name, project in PROJECTS.items()}
WORKERS = ["--numprocesses=auto", "--maxprocesses=8"]  # each holds torch and a compiler in memory
NEWEST_PYTHON = "3.14"


def requirements(project: dict, extras: bool = False) -> list[Requirement]:
    optional = project.get("optional-dependencies", {}).values() if extras else []
    return [Requirement(text) for group in (project["dependencies"], *optional) for text in group]


def with_siblings(name: str, extras: bool = False) -> list[str]:
    """A package, and the packages of this checkout that it needs."""
    found = [name]
    for member in found:
        needed = [FOLDER_OF.get(r.name) for r in requirements(PROJECTS[member], extras)]
        found += [sibling for sibling in needed if sibling and sibling not in found]
    return found


def needs_torch(name: str) -> bool:
    return any(r.name == "torch" for r in requirements(PROJECTS[name]))


def groups(*names: str) -> list[str]:
    return list(nox.project.dependency_groups(BUNDLE, *names))


def site_packages(environment: Path) -> Path:
    return Path(sysconfig.get_path("purelib", "venv", {"base": str(environment)}))


def lend_torch(session: nox.Session, environment: Path) -> None:
    """Put the one installed torch on an environment's path, where pip too will find it."""
    lender = Path(session.virtualenv.location).with_name("torch")
    (site_packages(environment) / "shared_torch.pth").write_text(f"{site_packages(lender)}\n")


def install(session: nox.Session, *arguments: str) -> None:
    # Only a little of what is installed is ever imported, so byte code is written on first use.
    session.env["PYTHONDONTWRITEBYTECODE"] = None
    session.install("--no-compile", *arguments)


def install_editable(session: nox.Session, paths: list[str], *more: str, torch: bool = True) -> None:
    if torch:
        lend_torch(session, Path(session.virtualenv.location))
    install(session, *groups("build"))
    install(session, "--no-build-isolation", *(f"--editable={path}" for path in paths), *more)


def install_bundle(session: nox.Session, *group_names: str) -> None:
    install_editable(session, [".[gpu]"], *groups("test", *group_names))


def pytest(session: nox.Session, *arguments: str) -> None:
    # Sessions and workers share the cores, so threads that wait must not spin.
    session.run("pytest", "-q", *arguments, *session.posargs, env={"OMP_WAIT_POLICY": "passive"})


@nox.session(default=False)
def torch(session: nox.Session) -> None:
    """Install torch for the other sessions to share."""
    install(session, *(str(r) for r in requirements(BUNDLE["project"]) if r.name == "torch"))


def add_package_session(name: str) -> None:
    def test(session: nox.Session) -> None:
        paths = [f"packages/{member}" for member in with_siblings(name, extras=True)]
        end_to_end = name == "frontend"
        tools = groups("test", "opinfo") if needs_torch(name) else groups("test")
        install_editable(session, paths, *tools, torch=needs_torch(name))
        pytest(session, f"packages/{name}", *WORKERS * end_to_end)

    test.__doc__ = f"Test packages/{name}, with only the dependencies that it declares."
    nox.session(test, name=name, requires=["torch"] if needs_torch(name) else [])


for folder in FOLDERS:
    add_package_session(folder)


@nox.session(requires=["torch"])
def bundle(session: nox.Session) -> None:
    """Test the manual, the examples and the benchmarks, and run a few random programs."""
    install_bundle(session, "bench")
    pytest(session, "tests", "docs", "README.md", *WORKERS)


@nox.session(requires=["torch"])
def packaging(session: nox.Session) -> None:
    """Build each sdist and wheel, install it outside the checkout, and run its README's example."""
    install(session, "pip>=24", *groups("build"))
    with tempfile.TemporaryDirectory() as temporary, session.chdir(temporary):

        def build(source: Path) -> Path:
            output = Path(temporary, "dist", source.name)
            # The wheel is built from the sdist, which shows that the sdist is whole.
            session.run("python", "-m", "build", "--no-isolation", "--outdir", output, source, silent=True)
            return next(output.glob("*.whl"))

        def try_out(source: Path, what: list[Path | str], torch: bool) -> None:
            environment = Path(temporary, "environment")
            python = Path(sysconfig.get_path("scripts", "venv", {"base": str(environment)}), "python")
            session.run("python", "-m", "venv", "--without-pip", environment)
            if torch:
                lend_torch(session, environment)
            session.run("pip", "--python", python, "install", "--no-compile", *what, silent=True)
            cache = {"STRIDEWISE_CACHE_DIR": str(environment / "cache")}
            session.run(python, ROOT / "tools/run_markdown.py", source / "README.md", env=cache, external=True)
            shutil.rmtree(environment)

        wheels = {name: build(ROOT / "packages" / name) for name in FOLDERS}
        for name in FOLDERS:
            needed = [wheels[member] for member in with_siblings(name)]
            try_out(ROOT / "packages" / name, [*needed], needs_torch(name))
        try_out(ROOT, [build(ROOT)], torch=True)
        try_out(ROOT, [f"git+{ROOT.as_uri()}"], torch=True)


@nox.session(requires=["torch"])
def types(session: nox.Session) -> None:
    """Check the packages' types, strictly."""
    install_bundle(session, "types")
    session.run("mypy", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """Check style and formatting."""
    install(session, *groups("lint"))
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")


@nox.session
def imports(session: nox.Session) -> None:
    """Check that each package imports only what it may."""
    install(session, *groups("imports"))
    paths = "\n".join(str(ROOT / "packages" / name / "src") for name in FOLDERS)
    (site_packages(Path(session.virtualenv.location)) / "checkout.pth").write_text(paths)
    session.run("lint-imports")


@nox.session(venv_backend="none")
def versions(session: nox.Session) -> None:
    """Check that version ranges admit the siblings in this checkout, and that the bundle is their sum."""
    problems, third_party = [], set()
    for project in PROJECTS.values():
        for requirement in requirements(project, extras=True):
            if requirement.name not in FOLDER_OF:
                third_party.add(requirement)
            elif (version := PROJECTS[FOLDER_OF[requirement.name]]["version"]) not in requirement.specifier:
                problems.append(f"{project['name']} asks for {requirement}, but the checkout has {version}")
        for group, entries in project.get("entry-points", {}).items():
            if not entries.items() <= BUNDLE["project"]["entry-points"].get(group, {}).items():
                problems.append(f"the bundle lacks an entry point of {project['name']} in {group}")
    for requirement in third_party ^ set(requirements(BUNDLE["project"], extras=True)):
        problems.append(f"the bundle and the packages disagree on {requirement}")
    if problems:
        session.error("\n".join(problems))


@nox.session(default=False, requires=["torch"])
def deployed(session: nox.Session) -> None:
    """Export the example's language model, and run it in an environment that holds only stridewise-deploy."""
    install_bundle(session, "bench")
    with tempfile.TemporaryDirectory() as temporary:
        environment = Path(temporary, "environment")
        python = Path(sysconfig.get_path("scripts", "venv", {"base": str(environment)}), "python")
        session.run("python", "examples/export/write.py", temporary)
        session.run("python", "-m", "venv", "--without-pip", environment)
        session.run("pip", "--python", python, "install", "--no-compile", "packages/deploy/", silent=True)
        size = sum(path.stat().st_size for path in site_packages(environment).rglob("*"))
        session.log(f"the environment has {size / 1e6:.0f} MB")
        session.run(python, "examples/export/generate.py", temporary, external=True)


@nox.session(default=False)
def oldest_torch(session: nox.Session) -> None:
    """Run every test on torch 2.11 and its Triton."""
    # That Triton's interpreter does not work with later NumPy.
    pins = ["torch==2.11.*", "numpy<2.4"]
    install_editable(session, [".[gpu]"], *pins, *groups("test", "opinfo", "bench"), torch=False)
    pytest(session, *WORKERS)


@nox.session(default=False, python=BUNDLE["project"]["requires-python"].removeprefix(">="))
def lowest(session: nox.Session) -> None:
    """Run every test on the lowest declared versions of Python and of each dependency."""
    declared = requirements(BUNDLE["project"], extras=True)
    pins = [f"{r.name}=={bound.version}" for r in declared for bound in r.specifier if bound.operator == ">="]
    install_editable(session, [".[gpu]"], *pins, *groups("test", "opinfo", "bench"), torch=False)
    pytest(session, *WORKERS)


@nox.session(default=False, python=NEWEST_PYTHON, venv_backend="micromamba")
def newest_python(session: nox.Session) -> None:
    """Run every test on the newest Python that `torch.compile` supports. It needs micromamba."""
    install_editable(session, [".[gpu]"], *groups("test", "opinfo", "bench"), torch=False)
    pytest(session, *WORKERS)


@nox.session(default=False, requires=["torch"])
def without_triton(session: nox.Session) -> None:
    """Test the README, the platform's quirks and export from end to end, on a system that has no Triton."""
    install_editable(session, ["."], *groups("test"))
    pytest(session, "README.md", *(f"packages/frontend/tests/test_{name}.py" for name in ("platforms", "export")))


def emulated(session: nox.Session, guest: str, *tests: str) -> None:
    """The guest's Python is kept in the session's environment. Arguments replace the selection of tests."""
    common = "README.md", "packages/frontend/tests/test_platforms.py", "packages/runtime/tests", "packages/deploy/tests"
    install(session, *groups("emulate"))
    # Any nearer to the environment's top, that Python would take itself for the environment's own.
    folder = Path(session.virtualenv.location, "guest", guest)
    session.run_install("python", "tools/emulated_python.py", guest, folder, "--editable=.", *groups("test"))
    arguments = "-m", "pytest", "-q", *(session.posargs or ["--one-case", *common, *tests])
    session.run(folder / "python", *arguments, env={"OMP_WAIT_POLICY": "passive"}, external=True)


@nox.session(default=False)
def windows(session: nox.Session) -> None:
    """Test the CPU target, the runtime, the README and exported models on Windows, under Wine."""
    emulated(session, "windows", "packages/frontend/tests/test_export.py", "packages/codegen_numba/tests")


@nox.session(default=False)
def arm(session: nox.Session) -> None:
    """The same on Arm, under qemu. That is slower, so there are fewer tests."""
    exports = "convolutions_that_the_library_would_get", "quantised_weights_stay_small"
    kernels = "generated_products", "numba_loops", "numba_operators", "numba_sorting", "numba_target"
    emulated(
        session,
        "arm",
        *(f"packages/frontend/tests/test_export.py::test_{name}" for name in exports),
        *(f"packages/codegen_numba/tests/test_{name}.py" for name in kernels),
        "-k=not other_processors and not long_chain",
    )


@nox.session(default=False, requires=["torch"])
def gpu(session: nox.Session) -> None:
    """Run the tests that need a CUDA device."""
    install_bundle(session, "opinfo", "bench")
    session.run("python", "-c", "import torch; torch.cuda.init()")  # fail, rather than skip them all
    pytest(session, "-m", "gpu and not libraries")


@nox.session(default=False, requires=["torch"])
def libraries(session: nox.Session) -> None:
    """Run the manual's recipes for other libraries, on a GPU too if there is one."""
    install_bundle(session, "libraries")
    pytest(session, "tests/test_libraries.py", "-m", "libraries")


@nox.session(default=False, requires=["torch"])
def fuzz(session: nox.Session) -> None:
    """Run the property tests at length, on new seeds. With arguments, run only `python -m fuzz` on them."""
    install_bundle(session)
    if not session.posargs:
        properties = "packages/ir", "tests/test_scalar_operators.py"
        pytest(session, *properties, "-m", "slow or not slow", "--hypothesis-profile=long", *WORKERS)
    session.run("python", "-m", "fuzz", *session.posargs)


@nox.session(default=False, requires=["torch"])
def opinfo(session: nox.Session) -> None:
    """Run PyTorch's operator database. See `-- --help`."""
    install_bundle(session, "opinfo")
    session.run("python", "packages/frontend/tests/operator_database.py", *session.posargs)


@nox.session(default=False, requires=["torch"], allow_parallel=False)
def bench(session: nox.Session) -> None:
    """Time eager, Inductor and stridewise, and write the manual's tables. See `-- --help`."""
    install_bundle(session, "bench")
    session.run("python", "-m", "benchmarks", *session.posargs)


@nox.session(default=False, requires=["torch"], allow_parallel=False)
def cliffs(session: nox.Session) -> None:
    """Time every generated operator against eager, and list the slow ones. See `-- --help`."""
    install_bundle(session, "bench")
    session.run("python", "-m", "benchmarks.operators", *session.posargs)
