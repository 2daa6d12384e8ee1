"""A fixture for the tests of the cache."""

import logging

import pytest
import torch
from torch.testing import assert_close

from stridewise import caches


@pytest.fixture
def start(monkeypatch, tmp_path, caplog):
    """Compiles as a new process would, checks against eager, and says "hit", "miss" or "not stored"."""
    monkeypatch.setenv("STRIDEWISE_CACHE_DIR", str(tmp_path))
    caplog.set_level(logging.INFO, "stridewise.cache")

    def start(function, *calls, dynamic=None, **options):
        torch._dynamo.reset()
        caches._caches.cache_clear()
        caplog.clear()
        options = {"target": "interpreter"} | options
        compiled = torch.compile(function, backend="stridewise", fullgraph=True, dynamic=dynamic, options=options)
        for call in calls:
            actual, expected = compiled(*call), function(*call)
            assert_close(actual, expected, check_stride=True)
            if expected.requires_grad:
                assert_close(*(torch.autograd.grad(y.sum(), call[0]) for y in (actual, expected)))
        said = (record.getMessage() for record in caplog.records if record.name == "stridewise.cache")
        return ", ".join("not stored" if "not stored" in text else text.split()[0] for text in said)

    return start
