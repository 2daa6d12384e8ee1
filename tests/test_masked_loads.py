"""Masked loads keep their masks through LLVM. The buffers lie between pages that may not be read."""

import subprocess
import sys

PROGRAM = """
import torch, torch.nn.functional as F
from fuzz.program import Call, Input
from fuzz.running import Mishap, Setting, run_compiled

def program(image, weight):
    rows = torch.arange(390).view(5, 3, 2, 13) % 3  # so that the gradient is a buffer of its own
    return [F.conv2d(image, weight, dilation=2, groups=3).gather(2, rows)]

image = Input((5, 3, 7, 17), (357, 119, 17, 1), 0, torch.float32, "coarse", 1, requires_grad=True)
weight = Input((3, 1, 3, 3), (9, 9, 3, 1), 0, torch.float32, "coarse", 2)
setting = Setting(device="cpu", target="numba", threads=2, restarts=False, vectors=False, miniature=True)
with setting.applied():
    assert not isinstance(run_compiled(program, [Call((image, weight))], False, setting, "stridewise"), Mishap)
"""


def test_the_gradient_of_a_dilated_window_reads_nothing_beyond_its_operand(pytestconfig):
    assert subprocess.run([sys.executable, "-c", PROGRAM], cwd=pytestconfig.rootpath).returncode == 0
