"""Writes the files that packages/deploy's tests load. Run it for a new version of the format, and keep the old ones."""

from pathlib import Path

import torch
from torch import nn
from torch._higher_order_ops import scan
from torch.export import Dim

import stridewise
from stridewise_deploy import FORMAT_VERSION

FOLDER = Path(__file__).parent.parent / "packages/deploy/tests/files"


class Scorer(nn.Module):
    """A lookup, a product with packed weights, and a call of the C library."""

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.arange(20 * 48.0).view(20, 48) % 7 - 3)
        self.weight = nn.Parameter(torch.arange(40 * 48.0).view(40, 48) % 5 - 2)

    def forward(self, ids, scale):
        scores = nn.functional.linear(nn.functional.embedding(ids, self.table), self.weight)
        return {"scores": scores, "wave": (scores.amax(2) * scale.float()).sin(), "count": ids.shape[1]}


class Counter(nn.Module):
    """State, an argument that is written, and a size that depends on data."""

    def __init__(self):
        super().__init__()
        self.total = nn.Buffer(torch.zeros(4))
        self.calls = nn.Buffer(torch.tensor(1))

    def forward(self, x):
        self.total += x
        self.calls += 1
        x.neg_()
        count = self.calls.item()
        torch._check(count >= 0)
        torch._check(count <= 4)
        return self.total[:count], torch.rand(3)


class Halver(nn.Module):
    """Loops and a branch."""

    def forward(self, x):
        def turn(n, x):
            return n + 1, torch.cond(n % 2 == 0, lambda x: x / 2, lambda x: x - 1, (x,))

        turns, x = torch.while_loop(lambda n, x: x.max() > 1, turn, (torch.tensor(0), x))
        return [turns, scan(lambda total, row: (total + row, total + row + 0), x[0] * 0, x)[1]]


def main():
    sizes = {0: Dim("batch", max=5000), 1: Dim("length", max=100)}
    scale = torch.tensor(1, dtype=torch.bfloat16)
    programs = {
        "scorer": torch.export.export(
            Scorer(), (torch.zeros(8, 9, dtype=torch.int64), scale), None, dynamic_shapes=(sizes, None)
        ),
        "counter": torch.export.export(Counter(), (torch.ones(4),)),
        "halver": torch.export.export(Halver(), (torch.ones(3, 2),)),
    }
    for name, program in programs.items():
        stridewise.export(program, FOLDER / f"{name}-{FORMAT_VERSION}.stridewise", processors=["avx2", "avx512", "arm"])


if __name__ == "__main__":
    main()
