"""Runs a program in eager and compiled, and says how they differ.

Most results must have eager's very bits. Where a line may round differently, eager is run again with noise
of that size added to the line's result, and the effect of the noise on each output gives its tolerance.
Beyond that, an element passes only if it is no further than eager's from what those lines give in float64.
"""

import math
import traceback
from dataclasses import dataclass
from functools import cached_property

import torch
from torch.testing import assert_close

from .guards import guarded_allocations
from .program import Program
from .referees import InFloat64, traced_layouts

NOISY_RUNS = 3
MARGIN = 6
GRADIENT_TOLERANCE = 2e-4
OTHER_STRIDES = "other strides"


@dataclass
class Observation:
    """All that a caller can see of one call."""

    values: dict[str, torch.Tensor]
    facts: dict[str, object]
    strides: list[list[int]]


def strides_of(tensors: list[torch.Tensor]) -> list[list[int]]:
    return [[s for n, s in zip(t.shape, t.stride()) if n > 1] for t in tensors if t.numel()]


def observe(program: Program, function, call, device: str) -> Observation:
    inputs = [spec.make(device) for spec in call]
    outputs = function(*inputs)
    values = {name: t.detach() for name, t in zip(program.outputs, outputs)}
    for name, t in zip(program.inputs, inputs):
        values[f"the memory in and around {name}"] = t.new_empty(0).set_(t.untyped_storage())
    ends, starts = ([t for t in group if t.requires_grad] for group in (outputs, inputs))
    if ends and starts:
        tangents = [(torch.arange(t.numel()) * 7 % 5 - 2).view(t.shape).to(t) for t in ends]
        gradients = torch.autograd.grad(ends, starts, tangents, allow_unused=True, materialize_grads=True)
        names = [name for name, t in zip(program.inputs, inputs) if t.requires_grad]
        values |= {f"the gradient of {name}": gradient for name, gradient in zip(names, gradients)}
    storages = [t.untyped_storage().data_ptr() for t in inputs + outputs if t.numel()]
    facts = {
        "shapes and dtypes": [(t.shape, t.dtype) for t in outputs],
        "aliases": [storages.index(storage) for storage in storages],
    }
    return Observation(values, facts, strides_of(outputs))


def largest(tensor: torch.Tensor) -> float:
    return tensor.detach().double().nan_to_num(0, 0, 0).abs().max().item() if tensor.numel() else 0.0


def blur(result: torch.Tensor, *operands: torch.Tensor) -> None:
    if not result.numel():
        return
    terms = max(t.numel() for t in operands) / result.numel()
    scale = max(1e-3, largest(result), max(map(largest, operands)) * math.sqrt(max(terms, 1)))
    noise = torch.finfo(result.dtype).eps * scale
    result.data.add_(torch.empty_like(result).uniform_(noise, 2 * noise) * torch.randn_like(result).sign())


class Reference:
    """What eager does with a program."""

    def __init__(self, program: Program, device: str) -> None:
        self.program, self.device = program, device
        self.expected = [observe(program, program.function(), call, device) for call in program.calls]
        self.tolerances = [dict.fromkeys(seen.values, 0.0) for seen in self.expected]
        torch.manual_seed(0)
        for call, clean, tolerances in zip(program.calls, self.expected, self.tolerances):
            for _ in range(NOISY_RUNS * any(line.rounds for line in program.lines)):
                for what, noisy in observe(program, program.function(blur), call, device).values.items():
                    effect = largest(noisy.double() - clean.values[what].double())
                    tolerances[what] = max(tolerances[what], MARGIN * effect)
            for what, value in clean.values.items():
                if "gradient" in what:
                    tolerances[what] += GRADIENT_TOLERANCE * max(1, largest(value))

    @cached_property
    def precise(self) -> list[Observation]:
        """The lines that must be exact run as they are, so a compiler gains nothing by skipping their rounding."""
        function = self.program.function(refine=InFloat64)
        return [observe(self.program, function, call, self.device) for call in self.program.calls]

    def traced_strides(self) -> list[list[list[int]]]:
        """For each call, the strides that torch's tracing gives the outputs. Nothing of stridewise takes part."""
        function = self.compile(traced_layouts)
        return [strides_of(function(*[spec.make(self.device) for spec in call])) for call in self.program.calls]

    def compile(self, backend, options: dict | None = None):
        torch._dynamo.reset()
        function, dynamic = self.program.function(), self.program.dynamic
        return torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic, options=options)

    def difference(self, compiled, traced_strides: list[list[list[int]]] | None = None) -> str | None:
        """The first way in which a function departs from eager: a line for the symptom, and then the details.

        With `traced_strides`, an output may have those in place of eager's.
        """
        rounds = 1 if self.device == "cpu" else 4  # enough for a CUDA graph to be captured and replayed
        try:
            with guarded_allocations() as guards_are_intact:
                actual = [observe(self.program, compiled, call, self.device) for call in self.program.calls * rounds]
        except Exception as error:
            return f"{type(error).__name__}\n{''.join(traceback.format_exception(error, limit=-3))[-2500:]}"
        if not guards_are_intact():
            return "a write outside a buffer"
        for number, seen in enumerate(actual):
            call = number % len(self.expected)
            wanted = self.expected[call]
            for what, fact in wanted.facts.items():
                if seen.facts[what] != fact:
                    return f"other {what}\nin call {number}: {seen.facts[what]}, not {fact}"
            allowed = zip(wanted.strides, traced_strides[call] if traced_strides else wanted.strides, strict=True)
            if any(strides not in either for strides, either in zip(seen.strides, allowed, strict=True)):
                return f"{OTHER_STRIDES}\nin call {number}: {seen.strides}, not {wanted.strides}"
            for what in wanted.values:
                if error := self.mismatch(seen.values.get(what), call, what):
                    return f"other values\nin call {number}, {what}: {error}"
        return None

    def mismatch(self, actual: torch.Tensor | None, call: int, what: str) -> str | None:
        eager, tolerance = self.expected[call].values[what], self.tolerances[call][what]
        error = _mismatch(actual, eager, tolerance)
        may_round = tolerance > 0 and "gradient" not in what  # the backward pass has no lines to refine
        if error and may_round and (actual.shape, actual.dtype) == (eager.shape, eager.dtype):
            precise = self.precise[call].values[what].double()
            is_as_near = (actual.double() - precise).abs() <= (eager.double() - precise).abs()
            is_as_near &= precise.isfinite() & eager.isfinite()
            return _mismatch(torch.where(is_as_near, eager, actual), eager, tolerance)
        return error


def _mismatch(actual: torch.Tensor | None, expected: torch.Tensor, tolerance: float) -> str | None:
    try:
        assert_close(actual, expected, rtol=0, atol=tolerance, equal_nan=True)
    except (AssertionError, TypeError) as error:
        return str(error)
    return None
