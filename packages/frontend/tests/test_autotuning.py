"""Only `max-autotune` times kernels, never on a user's tensors, and only once."""

import pytest
import torch

from stridewise import caches

pytestmark = pytest.mark.gpu


def scale_rows(x):
    x.mul_(2)
    return x.softmax(1), x.sum(0)


@pytest.mark.parametrize("mode", ["default", "max-autotune", "max-autotune-no-cudagraphs"])
def test_winners_are_right_and_kept(mode, monkeypatch, tmp_path):
    from stridewise_codegen_triton import autotune

    def start_and_compare():
        torch._dynamo.reset()
        caches._caches.cache_clear()
        compiled = torch.compile(scale_rows, backend="stridewise", mode=mode)
        x = torch.randn(4099, 1031, device="cuda") / 8
        twin = x.clone()
        for _ in range(4):
            torch.testing.assert_close((compiled(x), x), (scale_rows(twin), twin), rtol=1e-3, atol=1e-3)

    timed, time_candidates = [], autotune.time_candidates
    monkeypatch.setattr(autotune, "time_candidates", lambda *args: (timed.append(args), time_candidates(*args))[1])
    monkeypatch.setenv("STRIDEWISE_CACHE_DIR", str(tmp_path))
    start_and_compare()
    assert bool(timed) == (mode != "default")
    timed.clear()
    start_and_compare()
    assert not timed
