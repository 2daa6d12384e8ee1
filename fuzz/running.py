"""Calls a function as a user would, eager or compiled, and notes all that the user could see."""

import contextlib
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from unittest import mock

import torch

from stridewise_codegen_triton import tuning

from .exported import Exported
from .guards import guarded_allocations, verified_programs
from .miniatures import MINIATURES, shrunken_tuning
from .program import Call, Input

GPU_ROUNDS = 4
"""Enough for a CUDA graph to be captured and replayed."""


@dataclass(frozen=True)
class Setting:
    device: str = "cpu"
    target: str = "numba"
    threads: int = 2
    restarts: bool = False
    """Afterwards Dynamo is reset and the calls are made again, last first, so that they meet the graph cache."""
    vectors: bool = False
    """Triton's fast variants are written for small tensors too."""
    miniature: bool = False
    """The target takes small tensors for large ones."""

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        before = torch.get_num_threads()
        torch.set_num_threads(self.threads)
        with (
            mock.patch.multiple(tuning, FEWEST_FOR_VECTORS=0, FEWEST_TO_UNROLL=0)
            if self.vectors
            else contextlib.nullcontext(),
            shrunken_tuning() if self.miniature else contextlib.nullcontext(),
            torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
        ):
            try:
                yield
            finally:
                torch.set_num_threads(before)

    def sessions(self, calls: int) -> list[list[int]]:
        """The numbers of the calls that are made after each reset of Dynamo."""
        first = list(range(calls)) * (1 if self.device == "cpu" else GPU_ROUNDS)
        return [first, first[::-1]] if self.restarts and self.target != "export" else [first]


@dataclass
class Observation:
    """All that a caller can see of one call."""

    call: int
    values: dict[str, torch.Tensor]
    facts: dict[str, object]


@dataclass(frozen=True)
class Mishap:
    """Something went wrong: a line for the symptom, and the details."""

    symptom: str
    details: str = ""

    def __str__(self) -> str:
        return f"{self.symptom}\n{self.details}"


def observe(function: Callable, calls: Sequence[Call], number: int, device: str) -> Observation:
    call = calls[number]
    arguments = call.make(device)
    outputs = function(*arguments)
    inputs = {at: x for at, x in enumerate(arguments) if isinstance(call.arguments[at], Input)}
    values = {f"result {at}": x.detach() for at, x in enumerate(outputs)}
    for at, x in inputs.items():
        values[f"the memory in and around argument {at}"] = x.new_empty(0).set_(x.untyped_storage())
    tensors = [*inputs.values(), *outputs]
    storages = [x.untyped_storage().data_ptr() for x in tensors if x.numel()]
    facts = {
        "shapes and dtypes": [(tuple(x.shape), x.dtype) for x in outputs],
        "aliases": [storages.index(storage) for storage in storages],
        "needs of a gradient": [x.requires_grad for x in tensors],
        "strides": [[s for n, s in zip(x.shape, x.stride()) if n > 1] for x in outputs if x.numel()],
    }
    starts = {at: x for at, x in inputs.items() if call.arguments[at].requires_grad}
    ends = [x for at, x in enumerate(outputs) if x.requires_grad and at not in call.ignored]
    ends += [x for at, x in inputs.items() if x.requires_grad and at not in starts and not call.ignored]
    if ends and starts:
        tangents = [(torch.arange(x.numel()) * 7 % 5 - 2).view(x.shape).to(x.device, x.dtype) for x in ends]
        gradients = dict(zip(starts, torch.autograd.grad(ends, [*starts.values()], tangents, allow_unused=True)))
        facts["gradients that are None"] = [at for at, gradient in gradients.items() if gradient is None]
        values |= {f"the gradient of argument {at}": x for at, x in gradients.items() if x is not None}
    return Observation(number, values, facts)


def run_compiled(
    function: Callable, calls: Sequence[Call], dynamic: bool | None, setting: Setting, backend: str | Callable
) -> list[Observation] | Mishap:
    target = MINIATURES[setting.target] if setting.miniature else setting.target
    options = {"target": target} if backend == "stridewise" else None
    seen = []
    try:
        with guarded_allocations() as guards_are_intact, verified_programs():
            for session in setting.sessions(len(calls)):
                torch._dynamo.reset()
                compiled = (
                    Exported(function, dynamic, backend)
                    if setting.target == "export"
                    else torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic, options=options)
                )
                seen += [observe(compiled, calls, number, setting.device) for number in session]
    except Exception as error:
        cause = getattr(error, "inner_exception", error)
        headline = str(cause).strip().partition("\n")[0]
        places = "".join(traceback.format_tb(cause.__traceback__, limit=-3))
        return Mishap(f"{type(cause).__name__}: {headline}", f"{places}{str(cause)[:600]}")
    return seen if guards_are_intact() else Mishap("a write outside a buffer")


def show(function: Callable, calls: Sequence[Call], dynamic: bool | None, setting: Setting) -> None:
    """Print all that is not eager's to the bit. The fuzzer's scripts end with this."""
    with setting.applied():
        actual = run_compiled(function, calls, dynamic, setting, "stridewise")
        if isinstance(actual, Mishap):
            print(actual)
            return
        for seen in actual:
            eager = observe(function, calls, seen.call, setting.device)
            for what, fact in eager.facts.items():
                if seen.facts.get(what) != fact:
                    print(f"call {seen.call}, {what}: {seen.facts.get(what)}, not {fact}")
            for what in eager.values.keys() & seen.values.keys():
                if error := mismatch(seen.values[what], eager.values[what], 0):
                    print(f"call {seen.call}, {what}: {error}")


def mismatch(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> str | None:
    if (actual.dtype, actual.device) == (expected.dtype, expected.device) and torch.equal(actual, expected):
        return None
    try:
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance, equal_nan=True)
    except AssertionError as error:
        return str(error).replace("\n\n", "\n")
    return None
