"""A random program: lines of Python, and how to make the inputs of each call."""

import re
from dataclasses import dataclass, replace

import torch

GUARD = 24
"""Elements after an input that nothing may touch. Its offset and its gaps are watched too."""


@dataclass(frozen=True)
class Input:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    values: str
    """coarse (quarters, which add up exactly), fine, special, or within `bounds`: indices or distinct."""
    seed: int
    bounds: tuple[int, int] = (0, 0)
    requires_grad: bool = False

    def make(self, device: str = "cpu") -> torch.Tensor:
        length = self.offset + sum((n - 1) * s for n, s in zip(self.shape, self.strides) if n) + 1 + GUARD
        generator = torch.Generator().manual_seed(self.seed)
        if self.values in ("indices", "distinct"):
            memory = torch.randint(*self.bounds, (length,), generator=generator)
        elif self.dtype == torch.bool:
            memory = torch.randint(2, (length,), generator=generator)
        elif not self.dtype.is_floating_point:
            most = 2**62 if self.values == "special" else 9
            memory = torch.randint(-most, most, (length,), generator=generator)
        elif self.values == "fine":
            memory = torch.randn(length, generator=generator, dtype=torch.float64)
        else:
            memory = torch.randint(-12, 13, (length,), generator=generator) / 4
            if self.values == "special":
                for special in "nan", "inf", "-inf":
                    memory[torch.rand(length, generator=generator) < 0.03] = float(special)
        tensor = memory.to(device, self.dtype).as_strided(self.shape, self.strides, self.offset)
        if self.values == "distinct":
            low, high = self.bounds
            tensor.copy_(low + torch.randperm(high - low, generator=generator)[: len(tensor)])
        return tensor.detach().requires_grad_() if self.requires_grad else tensor


@dataclass(frozen=True)
class Line:
    text: str
    target: str
    """The name that the line defines or writes through."""
    rounds: bool = False
    """The line's result may differ in its last bits from one correct compiler to the next."""


def names_in(text: str) -> list[str]:
    return re.findall(r"\b[xv]\d+\b", text)


@dataclass(frozen=True)
class Program:
    inputs: dict[str, tuple[Input, ...]]
    """For each parameter, its argument in each call."""
    lines: tuple[Line, ...]
    outputs: tuple[str, ...]
    dynamic: bool

    @property
    def calls(self) -> list[tuple[Input, ...]]:
        return list(zip(*self.inputs.values()))

    @property
    def trains(self) -> bool:
        return any(specs[0].requires_grad for specs in self.inputs.values())

    def source(self, blurred: bool = False, refined: bool = False) -> str:
        """The function `program`.

        Blurred, it passes each rounded result and its operands to `blur`. Refined, it runs those lines under `refine`.
        """
        body = []
        for line in self.lines:
            body.append(f"with refine(): {line.text}" if refined and line.rounds else line.text)
            if blurred and line.rounds:
                body.append(f"blur({', '.join([line.target, *names_in(line.text)])})")
        body.append(f"return [{', '.join(self.outputs)}]")
        return "\n    ".join([f"def program({', '.join(self.inputs)}):", *body])

    def function(self, blur=None, refine=None):
        namespace = {"__name__": __name__, "torch": torch, "F": torch.nn.functional, "blur": blur, "refine": refine}
        exec(self.source(blurred=blur is not None, refined=refine is not None), namespace)
        return namespace["program"]

    def without_unused_inputs(self) -> "Program":
        used = {*self.outputs, *(name for line in self.lines for name in names_in(line.text))}
        return replace(self, inputs={name: specs for name, specs in self.inputs.items() if name in used})

    def script(self, device: str, target: str) -> str:
        """A script that shows this program's results beside eager's."""
        calls = "".join("    [\n" + "".join(f"        {x},\n" for x in call) + "    ],\n" for call in self.calls)
        return f"""\
import torch
import torch.nn.functional as F
from fuzz.program import Input

{self.source()}

options = {{"target": "{target}"}}
compiled = torch.compile(program, backend="stridewise", dynamic={self.dynamic}, options=options)
for call in [
{calls}]:
    for function in program, compiled:
        print(function(*[x.make("{device}") for x in call]))
"""
