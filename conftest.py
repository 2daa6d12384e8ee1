"""Settings for the tests of every package."""

import importlib.util
import logging
import os
import subprocess
import sys
import tempfile

import pytest
from hypothesis import HealthCheck, settings

# The quick profile draws the same examples on every run. `--hypothesis-profile=long` draws new ones.
untimed = settings(deadline=None, database=None, print_blob=True, suppress_health_check=list(HealthCheck))
settings.register_profile("quick", untimed, derandomize=True)
settings.register_profile("long", untimed, derandomize=False, max_examples=5000)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--one-case", action="store_true", help="run only the last case of each parametrised test")


def pytest_configure(config):
    """Keep the user's own cache out of the tests, and the tests out of it."""
    folder = tempfile.TemporaryDirectory(prefix="stridewise-tests-", ignore_cleanup_errors=True)
    config.add_cleanup(folder.cleanup)
    os.environ["STRIDEWISE_CACHE_DIR"] = folder.name


def pytest_collection_finish():
    """pytest listens to each logger that does not propagate, and torch then prints every graph for this one."""
    logging.getLogger("torch.__trace").propagate = True


def has_gpu():
    if importlib.util.find_spec("torch") is None:
        return False
    import torch

    return torch.cuda.is_available()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("--one-case"):
        last = list({item.nodeid.partition("[")[0]: item for item in items}.values())
        config.hook.pytest_deselected(items=[item for item in items if item not in last])
        items[:] = last
    marked = [item for item in items if item.get_closest_marker("gpu")]
    if marked and not has_gpu():
        for item in marked:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


class Examples(pytest.Item):
    """The examples in one Markdown page, run in a process of their own."""

    def runtest(self):
        command = [sys.executable, self.config.rootpath / "tools/run_markdown.py", self.path]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            pytest.fail(result.stderr, pytrace=False)


class Page(pytest.File):
    def collect(self):
        yield Examples.from_parent(self, name="examples")


def pytest_collect_file(file_path, parent):
    if file_path.suffix == ".md" and "```python\n" in file_path.read_text(encoding="utf-8"):
        return Page.from_parent(parent, path=file_path)
    return None
