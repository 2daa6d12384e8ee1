"""The CPU target."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from typing import Any

from stridewise_codegen_numba import few_rows, launching, products, sorting, tuning, workers
from stridewise_codegen_numba.generator import generate
from stridewise_codegen_numba.machine import Machine
from stridewise_codegen_numba.standalone import image
from stridewise_codegen_numba.workers import Compilation
from stridewise_ir import (
    Attend,
    Convolution,
    DType,
    Image,
    Index,
    Kernel,
    Launcher,
    Linking,
    Placement,
    Product,
    Sort,
    Traits,
    Wiring,
    without_float8,
)

_OPERATORS_PER_KERNEL = 10
_MOST_REMEMBERED = 4096
_STANDALONE_CORES = 16
"""Work is cut for this many, so that a file does not depend on the machine that wrote it."""
_objects: dict[Compilation, bytes] = {}
"""Code that this process has compiled. Kernels with an anchor share most of theirs."""


@functools.lru_cache(maxsize=256)
def _as_few_rows(kernel: Kernel, machine: Machine, cores: int) -> few_rows.FewRows | None:
    kernel = without_float8(kernel)
    most = few_rows.most_rows(kernel, machine) if products.accepts(kernel) else None
    return None if most == 0 else few_rows.FewRows(kernel, machine, cores, most)


class NumbaTarget:
    """Compiles kernels for this processor, or for another `machine`, whose code can be kept but not loaded."""

    def __init__(
        self,
        device: str = "cpu",
        options: Mapping[str, Any] | None = None,
        *,
        machine: Machine | None = None,
        cores: int = 0,
    ) -> None:
        if device != "cpu":
            raise ValueError(f"the Numba target runs on the CPU, not on {device}")
        self.machine = machine or Machine.host()
        # In powers of two, so that like machines share their caches.
        self._cores = cores = cores or max(8, 1 << (workers.cores() - 1).bit_length())
        self.traits = Traits(
            rows_to_fill=tuning.ROWS_PER_CORE * cores,
            columns_to_fill=tuning.COLUMNS_PER_CORE * cores,
            carried_blocks=max(16, cores),
            block_steps=64,
            carried_in_registers=0,
            shortest_run=self.machine.vector_bytes // 2,
            cached_arena=tuning.CACHED_ARENA_BYTES,
        )

    @functools.cached_property
    def fingerprint(self) -> str:
        return f"numba {version('numba')}, llvmlite {version('llvmlite')}, {self.machine}, up to {self._cores} cores"

    def prepare(self, operators: int) -> None:
        """Start loading the compiler in the background, for a graph of that many operators."""
        workers.start_early(operators // _OPERATORS_PER_KERNEL)

    def place(self, product: Product, frozen: bool) -> Placement:
        return few_rows.place(product, self.machine, products.place(product, frozen, self.machine))

    def fuses_scores(self, dtype: DType, count: int, head: int, trains: bool) -> bool:
        return products.fuses_scores(dtype, count, self.machine)

    def attends(self, step: Attend) -> bool:
        return products.attends(step, self.machine)

    def sorts(self, step: Sort) -> bool:
        return self.machine.standalone or sorting.is_faster_than_library(step)

    def workspace(self, kernel: Kernel) -> Index:
        if kernel.sorts:
            return sorting.workspace(kernel, self._cores)
        few = self._few_rows(kernel)
        return few.workspace if few else products.workspace(kernel, self._cores)

    def _few_rows(self, kernel: Kernel) -> few_rows.FewRows | None:
        return _as_few_rows(kernel, self.machine, self._cores) if kernel.contractions and not kernel.attends else None

    def _for_many_rows(self, kernel: Kernel) -> Kernel | None:
        """What runs in place of a kernel of few rows, when their dynamic count turns out large."""
        few = None if kernel.workspace is None else self._few_rows(kernel)
        return replace(kernel, workspace=None) if few and few.limit else None

    def _jobs(self, kernel: Kernel) -> tuple[Compilation, dict[str, tuple[Compilation, str]]]:
        """The kernel's entry, and for each name that it leaves free, a source and the function in it."""
        if kernel.workspace is not None and (few := self._few_rows(kernel)):
            entry, sources = few.sources()
            linked = {name: (Compilation(text, self.machine), function) for name, (text, function) in sources.items()}
            return Compilation(entry, self.machine, (*linked, few_rows.MANY_ROWS)), linked
        kernel = without_float8(kernel)
        if kernel.head is None and not kernel.contractions and not kernel.sorts:
            return Compilation(generate(kernel, self.machine), self.machine), {}
        parts = (sorting.split if kernel.sorts else products.split)(kernel, self.machine, self._cores)
        linked = {name: (Compilation(text, self.machine), function) for name, (text, function) in parts.linked.items()}
        for name, generated in parts.generated.items():
            linked[name] = Compilation(generate(generated, self.machine), self.machine), "launch"
        return Compilation(parts.entry, self.machine, tuple(linked)), linked

    def source(self, kernel: Kernel) -> str:
        entry, linked = self._jobs(kernel)
        shown = ("launch", "tasks")  # the routines that all products share are left out
        own = [f"# {name}\n{job.source}" for name, (job, function) in linked.items() if function in shown]
        return "\n\n".join([entry.source, *own])

    def compile(self, kernels: Sequence[Kernel]) -> list[bytes]:
        others = {kernel: other for kernel in kernels if (other := self._for_many_rows(kernel))}
        parts = {kernel: self._jobs(kernel) for kernel in (*kernels, *others.values())}
        jobs = {job for entry, linked in parts.values() for job in (entry, *(job for job, _ in linked.values()))}
        objects = {job: code for job in jobs if (code := _objects.get(job))}
        missing = list(jobs - objects.keys())
        objects.update(zip(missing, workers.compile_all(missing), strict=True))
        if len(_objects) > _MOST_REMEMBERED:
            _objects.clear()
        _objects.update(objects)

        def compiled(kernel: Kernel) -> bytes:
            entry, linked = parts[kernel]
            return launching.Compiled(
                objects[entry],
                "".join("d" if dtype is DType.FLOAT64 else "q" for dtype in kernel.parameter_types),
                kernel.batched,
                {name: (objects[job], function) for name, (job, function) in linked.items()},
                {few_rows.MANY_ROWS: compiled(others[kernel])} if kernel in others else {},
            ).to_bytes()

        return list(map(compiled, kernels))

    def load(self, code: bytes) -> Launcher:
        return launching.load(code)

    def chain(self, codes: Sequence[bytes], wiring: Wiring) -> Launcher:
        return launching.chain(codes, wiring)

    def standalone_targets(self, processors: Sequence[str] | None) -> Mapping[str, Linking]:
        return {name: StandaloneTarget(name) for name in image.choose_processors(processors, self.machine)}


class StandaloneTarget(NumbaTarget):
    """For an exported model, which has no library to leave work to, and runs on other machines."""

    has_torch = False

    def __init__(self, processor: str) -> None:
        self._processor = image.PROCESSORS[processor]
        super().__init__(machine=replace(self._processor.machine, standalone=True), cores=_STANDALONE_CORES)
        self.traits = replace(self.traits, largest_planned=1 << 62)  # outside the arena, pages are new on every call
        self._first_placements: dict[object, Placement] = {}

    def place(self, product: Product, frozen: bool) -> Placement:
        """A weight keeps the layout that its first product wanted, so that plans for other sizes add no copy of it."""
        placement, form, weight = super().place(product, frozen), product.form, product.operands[1]
        if frozen and placement.generated:
            key = form, weight.buffer.name, weight.dtype, weight.shape, weight.strides
            first = self._first_placements.setdefault(key, placement)
            if first.layout != placement.layout:
                placement = first if first.layout else super().place(product, False)
        is_plain = not isinstance(form, Convolution) or form.kind != "weight_gradient"
        return Placement(as_sum=True) if is_plain and not placement.generated else placement

    def link(self, chains: Sequence[tuple[Sequence[bytes], Wiring]]) -> Image:
        return image.link(chains, self.machine, self._processor.features)
