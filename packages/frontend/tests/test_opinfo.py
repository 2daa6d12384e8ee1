"""A fixed, quick part of PyTorch's operator database. `nox -s opinfo` runs all of it."""

import subprocess
import sys
from pathlib import Path

import pytest

NN = "nn.functional."
PARTS = {
    "--grad": [
        *(f"{NN}{name}" for name in ("batch_norm", "group_norm", "cross_entropy", "max_pool2d", "softplus")),
        *(f"{NN}{name}" for name in ("adaptive_avg_pool2d", "interpolate.bilinear", "pad.reflect", "grid_sample")),
        *("logcumsumexp", "scatter_reduce.amax", "index_add", "linalg.vector_norm", "erfinv", "unfold"),
    ],
    "--dynamic --noncontiguous": [
        "log_softmax",
        "cummax",
        "var_mean",
        "roll",
        "take_along_dim",
        "diag_embed",
    ],
    "--dtype bfloat16": [f"{NN}layer_norm", f"{NN}gelu", "addmv", "cumsum", "lerp", "remainder"],
    "--dtype int64": ["floor_divide", "square", "argmax", "cumprod", "bucketize", "bitwise_right_shift"],
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("flags", PARTS)
def test_entries_agree_with_eager_and_run_natively(flags, device):
    script = Path(__file__).with_name("operator_database.py")
    settings = ["--samples=1", "--native", f"--device={device}", '--options={"cudagraphs": false}']
    command = [sys.executable, script, *PARTS[flags], *flags.split(), *settings]
    result = subprocess.run(command, capture_output=True, text=True)
    assert f"{len(PARTS[flags])} native, 0 ATen, 0 failed" in result.stdout, result.stdout + result.stderr
