"""Says how the calls of a compiled program differ from eager's.

Most results must have eager's very bits. Where a line may round differently, eager is run again with noise
of that size added to the line's result, and the effect of the noise on each output gives its tolerance.
Beyond that, an element passes only if it is no further than eager's from what those lines give in float64.
"""

import math
from collections.abc import Callable
from functools import cached_property

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from .exported import REFUSED
from .program import Program
from .running import Mishap, Observation, Setting, mismatch, observe, run_compiled

NOISY_RUNS = 3
MARGIN = 6
GRADIENT_TOLERANCE = 2e-4


def largest(tensor: torch.Tensor) -> float:
    return tensor.detach().double().nan_to_num(0, 0, 0).abs().max().item() if tensor.numel() else 0.0


def blur(ulps: int, result: torch.Tensor, *operands: torch.Tensor) -> None:
    if not result.numel():
        return
    terms = max(t.numel() for t in operands) / result.numel()
    scale = max(1e-3, largest(result), max(map(largest, operands)) * math.sqrt(max(terms, 1)))
    noise = ulps * torch.finfo(result.dtype).eps * scale
    result.data.add_(torch.empty_like(result).uniform_(noise, 2 * noise) * torch.randn_like(result).sign())


class InFloat64(TorchDispatchMode):
    """Computes each operator in float64, and rounds its results once to their own dtypes."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator.is_view:
            return operator(*args, **kwargs)
        wide_args, wide_kwargs = tree_map_only(torch.Tensor, _wide_copy, (args, kwargs))
        results = operator(*args, **kwargs)
        if "attention" in operator.name():  # a GPU's fused kernels have no float64
            return results
        for result, value in zip(tree_leaves(results), tree_leaves(operator(*wide_args, **wide_kwargs)), strict=True):
            if isinstance(result, torch.Tensor) and result.is_floating_point():
                result.copy_(value)
        return results


def _wide_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.double().clone() if tensor.is_floating_point() else tensor.clone()


class Reference:
    """What eager does with a program."""

    def __init__(self, program: Program, setting: Setting) -> None:
        self.program, self.setting = program, setting
        self.expected = self._eager(program.function())
        self.tolerances = [dict.fromkeys(seen.values, 0.0) for seen in self.expected]
        torch.manual_seed(0)
        for _ in range(NOISY_RUNS * any(line.ulps for line in program.lines)):
            for noisy, clean, tolerances in zip(self._eager(program.function(blur)), self.expected, self.tolerances):
                for what, value in noisy.values.items():
                    effect = largest(value.double() - clean.values[what].double())
                    tolerances[what] = max(tolerances[what], MARGIN * effect)
        for clean, tolerances in zip(self.expected, self.tolerances):
            for what, value in clean.values.items():
                if "gradient" in what:
                    tolerances[what] += GRADIENT_TOLERANCE * max(1, largest(value))

    def _eager(self, function: Callable, device: str | None = None) -> list[Observation]:
        calls = self.program.calls
        with self.setting.applied():
            seen = [observe(function, calls, n, device or self.setting.device) for n in range(len(calls))]
        for observation in seen if self.setting.target == "export" else ():  # arrays promise neither
            del observation.facts["aliases"], observation.facts["strides"]
        return seen

    @cached_property
    def precise(self) -> list[Observation]:
        """The lines that must be exact run as they are, so a compiler gains nothing by skipping their rounding."""
        return self._eager(self.program.function(refine=InFloat64))

    @cached_property
    def on_cpu(self) -> list[Observation]:
        return self._eager(self.program.function(), "cpu")

    def run(self, backend: str | Callable) -> list[Observation] | Mishap:
        program = self.program
        with self.setting.applied():
            return run_compiled(program.function(), program.calls, program.dynamic, self.setting, backend)

    def difference(self, actual: list[Observation] | Mishap) -> Mishap | None:
        """The first way in which a run departs from eager."""
        if isinstance(actual, Mishap):
            return actual
        return self._first_difference(actual, [self.expected[seen.call] for seen in actual])

    def is_excused(self, actual: list[Observation] | Mishap) -> bool:
        """Whether Dynamo, with no compiler behind it, goes wrong in the very same way."""
        if isinstance(actual, Mishap) and actual.symptom.endswith(REFUSED):
            return True
        dynamo = self.run("eager")
        if isinstance(actual, Mishap) or isinstance(dynamo, Mishap):
            return isinstance(actual, Mishap) and isinstance(dynamo, Mishap) and actual.symptom == dynamo.symptom
        return self._first_difference(actual, dynamo) is None

    def _first_difference(self, actual: list[Observation], expected: list[Observation]) -> Mishap | None:
        """Strides come last, so that they hide nothing worse."""
        pairs = [(f"in run {at}, of call {seen.call}", seen, expected[at]) for at, seen in enumerate(actual)]
        for place, seen, wanted in pairs:
            for what, fact in wanted.facts.items():
                if what != "strides" and seen.facts.get(what) != fact:
                    return Mishap(f"other {what}", f"{place}: {seen.facts.get(what)}, not {fact}")
            for what, value in wanted.values.items():
                if error := self._mismatch(seen.values[what], value, seen.call, what):
                    return Mishap(
                        "other gradients" if "gradient" in what else "other values", f"{place}, {what}: {error}"
                    )
        for place, seen, wanted in pairs:
            if "strides" in wanted.facts and seen.facts["strides"] != wanted.facts["strides"]:
                return Mishap("other strides", f"{place}: {seen.facts['strides']}, not {wanted.facts['strides']}")
        return None

    def _mismatch(self, actual: torch.Tensor, eager: torch.Tensor, call: int, what: str) -> str | None:
        tolerance = self.tolerances[call].get(what, 0)
        error = mismatch(actual, eager, tolerance)
        if not error or (actual.shape, actual.dtype) != (eager.shape, eager.dtype):
            return error
        # cuDNN may pick an algorithm that is not exact on whole numbers, and the CPU's answer is then the right one.
        may_transform = actual.is_cuda and "conv" in self.program.source()
        if may_transform and not mismatch(actual.cpu(), self.on_cpu[call].values[what], tolerance):
            return None
        if tolerance == 0 or "gradient" in what:  # the backward pass has no lines to refine
            return error
        precise = self.precise[call].values[what].double()
        is_as_near = (actual.double() - precise).abs() <= (eager.double() - precise).abs()
        is_as_near &= precise.isfinite() & eager.isfinite()
        return mismatch(torch.where(is_as_near, eager, actual), eager, tolerance)
