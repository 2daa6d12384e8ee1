"""What an exported model holds for a GPU: cubins, and as data the rules by which a launch picks one of them."""

import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from stridewise_ir import HostOp, Image, Index, Program, Symbol, Wiring, substitute

from . import driver
from .dispatch import Choice
from .nest import VECTOR_BYTES
from .source import Source


@dataclass(frozen=True)
class _Launch:
    dispatch: Program
    """From the arguments of a run to the number of its variant, and how many programs it takes."""
    variants: tuple[driver.Binary, ...]
    runs: int


def pack(plan: Sequence[Sequence[Choice]], built: Mapping[Source, driver.Binary]) -> bytes:
    """A kernel's launches, as `link` takes them."""

    def launch_of(choices: Sequence[Choice]) -> _Launch:
        return _Launch(_dispatch(choices), tuple(built[x.source] for x in choices), choices[0].source.runs)

    return pickle.dumps(list(map(launch_of, plan)))


def link(chains: Sequence[tuple[Sequence[bytes], Wiring]], processor: str) -> Image:
    image = bytearray()

    def variant(binary: driver.Binary) -> dict[str, Any]:
        image.extend(binary.cubin)
        described = {key: getattr(binary, key) for key in ("name", "threads", "shared", "words", "overlaps")}
        return described | {"cubin": (len(image) - len(binary.cubin), len(image))}

    def launch(each: _Launch) -> dict[str, Any]:
        variants = list(map(variant, each.variants))
        width = len(each.dispatch.inputs)
        return {"dispatch": each.dispatch, "variants": variants, "width": width, "runs": each.runs}

    numbers = {code: n for n, code in enumerate(dict.fromkeys(code for codes, _ in chains for code in codes))}
    layout = {
        "kernels": [list(map(launch, pickle.loads(code))) for code in numbers],
        "chains": [[(numbers[code], wires) for code, wires in zip(*chain)] for chain in chains],
    }
    return Image("cuda", [processor], bytes(image), layout, range(len(chains)))


def _dispatch(choices: Sequence[Choice]) -> Program:
    """What `write_dispatch` writes as Python."""
    kernel = choices[0].nest.kernel
    given = {x: Symbol(f"argument{at}", None, None, 0) for at, x in enumerate((*kernel.pointers, *kernel.numbers))}
    sizes = {x: Symbol(given[x].name, x.low, x.high, x.hint) for x in kernel.numbers if isinstance(x, Symbol)}
    given.update(sizes.items())

    def size(index: Index) -> Index:
        return substitute(index, sizes)  # type: ignore[no-any-return]

    number: Any = len(choices) - 1
    programs: Any = size(choices[-1].programs)
    for at, choice in reversed(list(enumerate(choices[:-1]))):
        variant = choice.variant
        tests = [HostOp.LE(size(index), limit) for index, limit in variant.limits]
        for values, unit in (variant.aligned, VECTOR_BYTES), (variant.multiples, choice.nest.vector):
            tests += [HostOp.NOT(HostOp.BIT_AND(given[x], unit - 1)) for x in values]
        holds = reduce(HostOp.AND, tests) if tests else True
        number, programs = HostOp.SELECT(holds, at, number), HostOp.SELECT(holds, size(choice.programs), programs)
    return Program(tuple(given.values()), (), (number, programs))
