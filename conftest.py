"""Settings for the tests of every package."""

import importlib.util
import os
import tempfile

import pytest
from hypothesis import HealthCheck, settings

# The quick profile draws the same examples on every run. `--hypothesis-profile=long` draws new ones.
untimed = settings(deadline=None, database=None, print_blob=True, suppress_health_check=list(HealthCheck))
settings.register_profile("quick", untimed, derandomize=True)
settings.register_profile("long", untimed, derandomize=False, max_examples=5000)
settings.load_profile("quick")


def pytest_configure(config):
    """Keep the user's own cache out of the tests, and the tests out of it."""
    folder = tempfile.TemporaryDirectory(prefix="stridewise-tests-", ignore_cleanup_errors=True)
    config.add_cleanup(folder.cleanup)
    os.environ["STRIDEWISE_CACHE_DIR"] = folder.name


def has_gpu():
    if importlib.util.find_spec("torch") is None:
        return False
    import torch

    return torch.cuda.is_available()


def pytest_collection_modifyitems(items):
    marked = [item for item in items if item.get_closest_marker("gpu")]
    if marked and not has_gpu():
        for item in marked:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
