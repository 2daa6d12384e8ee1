"""The target: what the scheduler asks of the GPU, and kernels to bytes to launchers."""

import logging
import math
import os
import pickle
import re
from collections.abc import Mapping, Sequence
from contextvars import Context
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from importlib import metadata, util
from typing import Any

from stridewise_ir import (
    Attend,
    Convolution,
    DType,
    Fault,
    Image,
    Index,
    Kernel,
    Launcher,
    Linking,
    Placement,
    Product,
    Traits,
    Wiring,
    hint,
    map_on_threads,
    progress_listener,
)

from . import autotune, driver, standalone, tuning
from .attention.passes import attends, fuses_scores
from .dispatch import Choice, batched_launcher, in_turn, launcher, write_dispatch
from .launches import choice_of, launches_of, workspace_bytes
from .nest import VECTOR_BYTES
from .products.placement import streamed_placement
from .source import Source
from .tiling import neighbours
from .values import Setting

_log = logging.getLogger("stridewise.triton")
_EMULATED = driver.Gpu("Triton's interpreter", capability=90, multiprocessors=2)
_FIRST_TO_OVERLAP_KERNELS = 90
_LEAST_SHARED_BYTES = 1 << 10
_NOISE = 0.99
_COMPILER_VARIABLES = re.compile(r"(TRITON_|LLVM_|PTXAS_|DISABLE_(LLVM|PTXAS|MMA)_).*(?<!_DIR)(?<!_HOME)")


@dataclass(frozen=True)
class _Code:
    dispatch: str
    variants: tuple[driver.Binary | Source, ...]
    width: int
    runs: int


class TritonTarget:
    """Generates Triton for "cuda:N". For "cpu" the same source runs in Triton's interpreter, slowly.

    The one option that it reads is `max_autotune`.
    """

    def __init__(self, device: str = "cuda", options: Mapping[str, Any] | None = None) -> None:
        kind, _, index = device.partition(":")
        if kind not in ("cpu", "cuda"):
            raise ValueError(f"the Triton target runs on cuda, or interpreted on cpu, not on {device}")
        if util.find_spec("triton") is None:
            raise ModuleNotFoundError("the Triton target needs Triton: pip install 'stridewise[gpu]'", name="triton")
        self._index = int(index or 0) if kind == "cuda" else None
        self._tunes = kind == "cuda" and bool((options or {}).get("max_autotune"))
        # As in eager, a GPU divides an integer by zero without complaint.
        self._faults = ~Fault.ZERO_DIVISION if kind == "cuda" else ~Fault(0)

    @cached_property
    def _gpu(self) -> driver.Gpu:
        return _EMULATED if self._index is None else driver.describe(self._index)

    @cached_property
    def _setting(self) -> Setting:
        overlaps = self._gpu.capability >= _FIRST_TO_OVERLAP_KERNELS
        return Setting(self._faults, overlaps, has_bfloat16=self._gpu.has_tensor_cores)

    @cached_property
    def traits(self) -> Traits:
        count = self._gpu.multiprocessors
        return Traits(
            rows_to_fill=tuning.ROWS_PER_MULTIPROCESSOR * count,
            columns_to_fill=tuning.COLUMNS_PER_MULTIPROCESSOR * count,
            least_block=tuning.LEAST_BLOCK,
            longest_cached_row=tuning.LONGEST_HELD_ROW,
            carried_blocks=tuning.CARRIED_BLOCKS_PER_MULTIPROCESSOR * count,
            work_per_byte=tuning.WORK_PER_BYTE,
            launch_bytes=tuning.LAUNCH_BYTES,
            row_alignment=16,
            shortest_stretch=tuning.SHORTEST_STRETCH,
            longest_cached_column=0,
            carried_in_registers=tuning.CARRIED_IN_REGISTERS,
            joined_points=tuning.JOINED_POINTS,
        )

    @cached_property
    def fingerprint(self) -> str:
        names = ("triton", "pytorch_triton", "triton_windows")
        versions = [found.version for name in names for found in metadata.distributions(name=name)]
        settings = sorted(item for item in os.environ.items() if _COMPILER_VARIABLES.fullmatch(item[0]))
        return f"triton {' '.join(versions)}, {self._gpu}, tuned={self._tunes}, {settings}"

    def place(self, product: Product, frozen: bool) -> Placement:
        """The library runs whatever tensor cores can speed up. Those want channels last, and rows of whole vectors."""
        if self._gpu.has_tensor_cores and (streamed := streamed_placement(product)):
            return streamed
        dtype = product.result.dtype
        if not dtype.is_float:
            return Placement()
        if isinstance(product.form, Convolution):
            if product.form.kind == "forward" and product.operands[1].shape[1:] == (1, 1, 1):
                return Placement(as_sum=True)  # torch keeps one cuDNN plan for both layouts of such a result
            weights: Index = math.prod(product.operands[1].shape)
            is_tiny = isinstance(weights, int) and weights <= tuning.MOST_DIRECT_PRODUCTS
            if product.form.kind == "forward" and product.form.groups == 1 and is_tiny:
                return Placement(as_sum=True)
            # Without tensor cores, cuDNN may transform a channels-last image in a way that spreads an outlier.
            uses_tf32 = dtype is DType.FLOAT32 and product.allows_tf32 and product.form.groups == 1
            uses_tf32 = uses_tf32 and self._gpu.has_tensor_cores
            return Placement(channels_last=(dtype.is_half or uses_tf32) and self._index is not None)
        batch, *sizes = *product.operands[0].shape, product.result.shape[2]
        if 1 in sizes:
            return Placement(as_sum=True)
        is_static = all(isinstance(n, int) for view in product.operands for n in (*view.shape, *view.strides))
        work = math.prod(map(hint, [batch, *sizes]))
        is_large = min(map(hint, sizes)) >= tuning.NARROWEST_PADDED and work >= tuning.LEAST_PADDED_WORK
        return Placement(multiple=VECTOR_BYTES // dtype.itemsize if dtype.is_half and is_static and is_large else 1)

    def fuses_scores(self, dtype: DType, count: int, head: int, trains: bool) -> bool:
        return fuses_scores(dtype, count, head, trains, self._gpu)

    def attends(self, step: Attend) -> bool:
        return attends(step, self._gpu)

    def workspace(self, kernel: Kernel) -> Index:
        return workspace_bytes(kernel, self._gpu)

    def source(self, kernel: Kernel) -> str:
        """The variant that typical calls run, before any autotuning."""
        sources = (choices[0].source for choices in self._launches(kernel))
        return "\n".join(f"{source.text}# warps: {source.warps}\n" for source in sources)

    def assembly(self, kernel: Kernel) -> list[str]:
        """The PTX of each variant, fastest first. It needs no GPU: on "cpu" it is for sm_90."""
        from ._triton import compile_stages

        sources = [choice.source for choices in self._launches(kernel) for choice in choices]
        return [compile_stages(source, self._gpu.capability)["ptx"] for source in sources]

    def shared_memory(self, kernel: Kernel) -> int:
        """The most bytes that any of its launches takes. This needs no GPU either."""
        plans = [self._launches(kernel)]
        built = self._build_to_fit([kernel], plans)
        return max(built[choice.source].shared for choices in plans[0] for choice in choices)

    def compile(self, kernels: Sequence[Kernel]) -> list[bytes]:
        plans = [self._launches(kernel) for kernel in kernels]
        if self._tunes:
            if listener := progress_listener.get():
                listener("")  # tuning has a bar of its own, and no listener in a new context
            plain = [plan[0] for kernel, plan in zip(kernels, plans) if not kernel.contractions and not kernel.head]
            Context().run(self._tune, plain)
        built = {} if self._index is None else self._build_to_fit(kernels, plans)

        def code_of(choices: Sequence[Choice]) -> _Code:
            forms = tuple(built.get(choice.source, choice.source) for choice in choices)
            width = len(choices[0].nest.kernel.parameter_types)
            return _Code(write_dispatch(choices), forms, width, choices[0].source.runs)

        return [pickle.dumps(list(map(code_of, plan))) for plan in plans]

    def load(self, code: bytes) -> Launcher:
        return reduce(in_turn, map(self._load, pickle.loads(code)))

    def standalone_targets(self, processors: Sequence[str] | None) -> Mapping[str, Linking]:
        name = f"sm_{self._gpu.capability}"
        if processors is not None and list(processors) != [name]:
            raise ValueError(f"a program on this GPU is exported for {name}, and not for {list(processors)}")
        return {name: StandaloneTarget("cpu" if self._index is None else f"cuda:{self._index}")}

    def _load(self, code: _Code) -> Launcher:
        runs = []
        for variant in code.variants:
            if isinstance(variant, Source):
                from .emulation import emulated

                runs.append(emulated(variant))
            else:
                runs.append(driver.load(variant, self._index))
        if code.runs:
            return batched_launcher(code.dispatch, runs, code.width, code.runs)
        return launcher(code.dispatch, runs)

    def _launches(self, kernel: Kernel) -> list[list[Choice]]:
        return launches_of(kernel, self._gpu, self._setting)

    def _build_to_fit(self, kernels: Sequence[Kernel], plans: list[list[list[Choice]]]) -> dict[Source, driver.Binary]:
        """A plan that turns out to need more shared memory than the card has is replaced by one for a smaller card."""
        built = self._build([choice.source for plan in plans for choices in plan for choice in choices])
        for at, kernel in enumerate(kernels):
            gpu = self._gpu
            while (
                most := max(built[x.source].shared for choices in plans[at] for x in choices)
            ) > self._gpu.shared_bytes:
                if gpu.shared_bytes < _LEAST_SHARED_BYTES:
                    raise RuntimeError(f"{kernel.name} needs {most} bytes of shared memory, which the GPU lacks")
                gpu = replace(gpu, shared_bytes=gpu.shared_bytes * 2 // 3)
                plans[at] = launches_of(kernel, gpu, self._setting)
                built |= self._build([x.source for choices in plans[at] for x in choices if x.source not in built])
        return built

    def _build(self, sources: Sequence[Source]) -> dict[Source, driver.Binary]:
        """Threads suffice: most of the time goes to LLVM and ptxas, outside Python's lock."""
        from ._triton import compile_stages

        def build(source: Source) -> driver.Binary:
            stages = compile_stages(source, self._gpu.capability)
            words = "".join("d" if kind == "fp64" else "q" for kind in source.types) * max(source.runs, 1)
            threads = 32 * source.warps
            return driver.Binary(stages["name"], stages["cubin"], threads, stages["shared"], words, source.overlaps)

        distinct = list(dict.fromkeys(sources))
        return dict(zip(distinct, map_on_threads(build, distinct, min(os.cpu_count() or 1, 16))))

    def _tune(self, launches: Sequence[list[Choice]]) -> None:
        """Replace the first choice of each launch by the quickest of its neighbours."""
        from tqdm.auto import tqdm

        assert self._index is not None
        jobs = [(choices, sizes) for choices in launches if (sizes := autotune.scratch_bytes(choices[0].nest))]
        for choices, sizes in tqdm(jobs, "stridewise: autotuning", unit="kernel", leave=False, disable=not jobs):
            nest, variant = choices[0].nest, choices[0].variant
            tilings = neighbours(nest, variant.tiling)
            candidates = [choice_of(nest, replace(variant, tiling=tiling), self._setting) for tiling in tilings]
            built = self._build([candidate.source for candidate in candidates])
            binaries = [(built[candidate.source], hint(candidate.programs)) for candidate in candidates]
            times = autotune.time_candidates(nest, binaries, sizes, self._index)
            for candidate, time in zip(candidates, times):
                _log.debug("%s: %.1f us with %s", nest.kernel.name, time, candidate.variant.tiling)
            if min(times) < _NOISE * times[0]:
                choices[0] = candidates[times.index(min(times))]


class StandaloneTarget(TritonTarget):
    """For an exported model."""

    has_torch = True

    def compile(self, kernels: Sequence[Kernel]) -> list[bytes]:
        plans = [self._launches(kernel) for kernel in kernels]
        built = self._build_to_fit(kernels, plans)
        return [standalone.pack(plan, built) for plan in plans]

    def link(self, chains: Sequence[tuple[Sequence[bytes], Wiring]]) -> Image:
        return standalone.link(chains, f"sm_{self._gpu.capability}")
