"""From a lowered program to its function: schedule it, build it and load it."""

import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from torch.fx import GraphModule

from stridewise_ir import Handle, Program, Target, View
from stridewise_runtime import Artefact, build, load
from stridewise_schedule import schedule, stored_scores

from ._torch import aot, fakes
from .boundary import Boundary, Role, report_strides
from .caches import kernel_cache
from .compiled import Boxed, CompiledGraph, fingerprints_of, matching_targets
from .options import Options
from .replanning import with_replanning
from .targets import device_type

if TYPE_CHECKING:
    from stridewise_debugging import Stages

Observer: TypeAlias = Callable[["Stages", Boxed], Boxed]
"""Is shown each graph and its compiled function, and returns the function to use in its place."""


@dataclass
class Finishing:
    """All that the later stages need besides the program. It pickles, without its observer."""

    role: Role
    boundary: Boundary
    targets: Mapping[str, Target]
    options: Options
    observed: tuple[Observer, GraphModule] | None = None

    def __call__(self, lowered: Program, missing: Collection[int] = (), absent: Collection[str] = ()) -> Boxed:
        """`missing` are the positions of gradients that the program does without."""
        first = partial(self._finish, lowered, missing, absent)
        if set(self.targets) != {"cpu"}:  # a later call on a GPU may be part of the user's own capture
            return first()
        later = replace(self, boundary=replace(self.boundary, saved=()))  # strides are reported only once
        finish = partial(later._finish, missing=missing, absent=absent)
        return with_replanning(first, self.for_later(lowered), finish, self.targets["cpu"].traits)

    def for_later(self, lowered: Program) -> Program:
        """Without what only an observer needs, since it may be pickled."""
        return lowered if self.observed else replace(lowered, sources={})

    def _finish(self, lowered: Program, missing: Collection[int], absent: Collection[str]) -> Boxed:
        boundary = replace(self.boundary, gradients=[at for at in self.boundary.gradients if at not in missing])
        log_stage("lowered", self.role, lowered)
        by_type = {device_type(device): target for device, target in self.targets.items()}
        scheduled = schedule(
            lowered,
            by_type,
            pad_strides=self.options.pad_strides,
            frozen=boundary.frozen,
            donated=boundary.donated,
            saved=boundary.saved,
            input_strides=boundary.input_strides,
        )
        log_stage("scheduled", self.role, scheduled)
        artefact = _build(scheduled, boundary, self.targets)
        report_strides(scheduled, boundary)
        overwritten = [at for at in scheduled.written_inputs if at in boundary.donated]
        compiled = CompiledGraph(artefact, self.targets, self.options, overwritten, _repeated(scheduled, boundary))
        if self.observed is None:
            return compiled
        from stridewise_debugging import Stages  # only an observer needs that package

        def load_variant(program: Program) -> Boxed:
            variant = _build(program, boundary, self.targets)
            with fakes.real_tensors():
                return load(variant, self.targets, kernel_cache(), capture="never")

        observer, graph = self.observed
        stages = Stages(
            role=self.role,
            graph=graph,
            lowered=lowered,
            scheduled=scheduled,
            host_program=artefact.source,
            targets=self.targets,
            frozen=boundary.frozen,
            absent=absent,
            load=load_variant,
            stored_scores=partial(stored_scores, lowered, by_type),
        )
        return aot.boxed(observer(stages, compiled))

    def __getstate__(self) -> tuple[Any, ...]:
        return self.role, self.boundary, fingerprints_of(self.targets), self.options

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.role, self.boundary, fingerprints, self.options = state
        self.targets = matching_targets(fingerprints, self.options)


def _build(scheduled: Program, boundary: Boundary, targets: Mapping[str, Target]) -> Artefact:
    with fakes.real_tensors():
        return build(
            scheduled,
            targets,
            kernel_cache(),
            written_later=boundary.written_later,
            unguarded=boundary.unguarded,
            donated=boundary.donated,
            gradients=boundary.gradients,
            steady=boundary.frozen,
        )


def _repeated(program: Program, boundary: Boundary) -> list[int]:
    """The results that would be an earlier one's very object, as `y.detach()` would be `y`."""
    first: dict[View | Handle, int] = {}
    outputs = ((at, program.outputs[at]) for at in boundary.visible)
    return [at for at, x in outputs if isinstance(x, View | Handle) and first.setdefault(x, at) != at]


def is_logging() -> bool:
    """Whether someone asks to see a stage that a stored graph would skip."""
    stages = "graph", "lowered", "scheduled", "kernels"
    return any(logging.getLogger(f"stridewise.{stage}").isEnabledFor(logging.DEBUG) for stage in stages)


def log_stage(stage: str, role: Role, subject: GraphModule | Program) -> None:
    log = logging.getLogger(f"stridewise.{stage}")
    if log.isEnabledFor(logging.DEBUG):
        text = subject.print_readable(False, include_stride=True) if isinstance(subject, GraphModule) else subject
        log.debug("%s:\n%s", role, text)
