"""A random program: lines of Python, and how to make the arguments of each call."""

import re
from dataclasses import dataclass, fields, replace

import torch

from .fences import fenced_copy
from .flex import flex

GUARD = 24
"""Elements after an input that nothing may touch. Its offset and its gaps are watched too."""
OUTLIER = -1e9


def span(shape, strides) -> int:
    return sum((n - 1) * s for n, s in zip(shape, strides) if n) + 1


@dataclass(frozen=True, repr=False)
class Input:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    values: str
    """coarse (quarters, which add up exactly), fine, special, whole, outlier (whole, but for one element), or within
    `bounds`: indices or distinct."""
    seed: int
    bounds: tuple[int, int] = (0, 0)
    requires_grad: bool = False
    storage: int = 0
    """If not 0, the length of its storage, which it shares with the inputs of the same length, dtype and seed."""

    def __repr__(self) -> str:
        named = [f"{f.name}={getattr(self, f.name)}" for f in fields(self)[6:] if getattr(self, f.name) != f.default]
        return f"Input({', '.join([*(repr(getattr(self, f.name)) for f in fields(self)[:6]), *named])})"

    def _memory(self, generator: torch.Generator) -> torch.Tensor:
        size = [self.storage or self.offset + span(self.shape, self.strides) + GUARD]
        if self.values in ("indices", "distinct"):
            return torch.randint(*self.bounds, size, generator=generator)
        if self.dtype == torch.bool:
            return torch.randint(2, size, generator=generator)
        if self.values in ("whole", "outlier"):
            return torch.randint(-3, 4, size, generator=generator)
        if not self.dtype.is_floating_point:
            most = 2**62 if self.values == "special" else 9
            return torch.randint(-most, most, size, generator=generator)
        if self.values == "fine":
            return torch.randn(size, generator=generator).double()
        memory = torch.randint(-12, 13, size, generator=generator) / 4
        if self.values == "special":
            for special in "nan", "inf", "-inf":
                memory[torch.rand(size, generator=generator) < 0.03] = float(special)
        return memory

    def make(self, device: str = "cpu", storages: dict | None = None) -> torch.Tensor:
        """`storages` holds the shared memory of the other arguments of this call."""
        generator = torch.Generator().manual_seed(self.seed)
        memory = self._memory(generator).to(device, self.dtype)
        memory = fenced_copy(memory, at_end=self.seed % 2 == 1) if device == "cpu" else memory
        if self.storage and storages is not None:
            memory = storages.setdefault((self.storage, self.dtype, self.seed), memory)
        tensor = memory.as_strided(self.shape, self.strides, self.offset)
        if self.values == "distinct":
            low, high = self.bounds
            tensor.copy_(low + torch.randperm(high - low, generator=generator)[: len(tensor)])
        elif self.values == "outlier":
            tensor[tuple(int(torch.randint(n, (), generator=generator)) for n in self.shape)] = OUTLIER
        return tensor.detach().requires_grad_() if self.requires_grad else tensor


@dataclass(frozen=True)
class Call:
    arguments: tuple[Input | float, ...]
    ignored: tuple[int, ...] = ()
    """The positions of the results that are left out of the backward pass."""

    def make(self, device: str) -> list:
        storages: dict = {}
        return [x.make(device, storages) if isinstance(x, Input) else x for x in self.arguments]


@dataclass(frozen=True)
class Line:
    text: str
    target: str
    """The name that the line defines or writes through."""
    ulps: int = 0
    """By about how many units in the last place its result may differ from one correct compiler to the next."""


def names_in(text: str) -> list[str]:
    """The tensors that a line mentions. Inputs are called x0, x1, ..., and what lines define v0, v1, ..."""
    return re.findall(r"\b[xv]\d+\b", text)


@dataclass(frozen=True)
class Program:
    inputs: dict[str, tuple[Input | float, ...]]
    """For each parameter, its argument in each call."""
    lines: tuple[Line, ...]
    outputs: tuple[str, ...]
    dynamic: bool | None
    ignored: frozenset[tuple[int, str]] = frozenset()
    """Pairs of a call's number and an output that it does not differentiate."""

    @property
    def calls(self) -> list[Call]:
        return [
            Call(arguments, tuple(at for at, name in enumerate(self.outputs) if (number, name) in self.ignored))
            for number, arguments in enumerate(zip(*self.inputs.values()))
        ]

    @property
    def tensors(self) -> list[Input]:
        return [x for specs in self.inputs.values() for x in specs if isinstance(x, Input)]

    def source(self, blurred: bool = False, refined: bool = False) -> str:
        """The function `program`.

        Blurred, it passes each rounded result and its operands to `blur`. Refined, it runs those lines under `refine`.
        """
        body = []
        for line in self.lines:
            body.append(f"with refine(): {line.text}" if refined and line.ulps else line.text)
            if blurred and line.ulps:
                body.append(f"blur({line.ulps}, {', '.join([line.target, *names_in(line.text)])})")
        body.append(f"return [{', '.join(self.outputs)}]")
        return "\n    ".join([f"def program({', '.join(self.inputs)}):", *body])

    def function(self, blur=None, refine=None):
        namespace = {
            "__name__": __name__,
            "torch": torch,
            "F": torch.nn.functional,
            "flex": flex,
            "blur": blur,
            "refine": refine,
        }
        exec(self.source(blurred=blur is not None, refined=refine is not None), namespace)
        return namespace["program"]

    def without_unused_inputs(self) -> "Program":
        used = {*self.outputs, *(word for line in self.lines for word in re.findall(r"\w+", line.text))}
        return replace(self, inputs={name: specs for name, specs in self.inputs.items() if name in used})
