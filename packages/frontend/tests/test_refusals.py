"""What eager refuses, the compiled function refuses when it runs."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import randn

CALLS = {
    "wide-addend": (torch.addmv, (randn(1), randn(1, 8), randn(8)), (randn(30), randn(1, 8), randn(8))),
    "two-dtypes": (torch.mv, (randn(5, 8), randn(8)), (randn(5, 8), randn(8).double())),
    "integers": (lambda x: x.softmax(0), (randn(40),), (torch.arange(40),)),
    "pooled-integers": (lambda x: F.max_pool1d(x, 2), (randn(2, 8),), (torch.arange(16).view(2, 8),)),
    "negative": (lambda x, beta: F.smooth_l1_loss(x, -x, beta=beta), (randn(9), 1.0), (randn(9), -1.0)),
    "negative-power": (torch.pow, (torch.arange(9), 3), (torch.arange(9), -2)),
    "wider-target": (
        lambda x, y: F.binary_cross_entropy(x, y),
        (torch.rand(6),) * 2,
        (torch.rand(6), torch.rand(6).double()),
    ),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("case", CALLS)
def test_a_bad_call_after_a_good_one(check, case, dynamic):
    operator, good, bad = CALLS[case]
    check(lambda *arguments: operator(*arguments), good, refused=(RuntimeError, bad), dynamic=dynamic, native=False)


def test_the_error_inputs_of_the_operator_database():
    result = subprocess.run(
        [sys.executable, Path(__file__).with_name("error_inputs.py")], capture_output=True, text=True
    )
    assert result.stdout.endswith(" 0 failed\n"), result.stdout + result.stderr[-2000:]
