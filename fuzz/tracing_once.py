"""Tracing costs more than compiling, so one trace is shared by all the targets."""

from collections.abc import Sequence

from stridewise import _torch
from stridewise.options import Options
from stridewise.pipeline import compile_graph
from stridewise_decomp import decomposition_table, partition


class EveryTarget:
    """A backend that compiles for several targets, and runs the one that is `chosen` at the time of a call.

    It is for inference: in training each target chooses strides for the saved tensors, and a trace records one choice.
    """

    def __init__(self, targets: Sequence[str]) -> None:
        self.targets, self.chosen = targets, targets[0]

    def __call__(self, graph, examples):
        return _torch.aot_autograd(graph, examples, self.compile, partition, decomposition_table())

    def compile(self, graph, examples, role):
        wanted, runs = self.chosen, {}
        for target in self.targets:
            self.chosen = target  # so that an error is put down to this one
            runs[target] = compile_graph(graph, examples, role, Options(target=target), None)
        self.chosen = wanted
        return _torch.boxed(lambda arguments: runs[self.chosen](arguments))
