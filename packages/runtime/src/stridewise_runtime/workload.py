"""Whether a program can be captured in a CUDA graph, and what running it costs the host and the GPU."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from stridewise_ir import (
    Bind,
    Buffer,
    Call,
    Free,
    Handle,
    HostOp,
    Index,
    Launch,
    Program,
    Routine,
    Symbol,
    hint,
    leaves,
    multiply_adds,
    substitute,
    total,
    variables,
)

from .overlap import OverlapCheck
from .support import device_number

_ATTENTION = Routine.ATTENTION, Routine.ATTENTION_GRADIENT
_CUBLAS = Routine.MATMUL, Routine.VECTOR_PRODUCT, Routine.CONVOLUTION


@dataclass(frozen=True)
class Workload:
    """What `replay` must know of a program."""

    device: int
    inputs: tuple[Any, ...]
    overlap: OverlapCheck | None
    written: frozenset[int]
    """The positions of the inputs that the program writes."""
    varying: tuple[int, ...]
    """The positions of the tensors whose shape or strides may change."""
    padded: tuple[int, ...]
    """The positions of the inputs that the program copies unless they own their last gap."""
    launches: int
    calls: int
    draws: int
    """The calls that draw random numbers. A replay makes them anew."""
    multiplies: bool
    """Whether it calls cuBLAS."""
    outputs: int
    traffic: Index
    """The bytes that the GPU moves."""
    operations: Index
    """The floating-point operations of products, counted double for each doubling of the element beyond 16 bits."""
    scratch: Index
    """The most bytes that are alive at once, other than inputs and the outputs that the program allocates."""
    copied: Index
    """The bytes of the outputs that calls allocate. A replay copies them out, however large."""

    def sized(self, args: Iterable[Any]) -> tuple[int, ...]:
        """Traffic, operations, scratch and copied bytes for these inputs."""
        known: dict[Any, Any] = {}
        for declared, value in zip(self.inputs, args):
            if isinstance(declared, Buffer):
                known.update(zip(declared.shape + declared.strides, (*value.shape, *value.stride())))
            else:
                known[declared] = value
        symbols = {symbol: value for symbol, value in known.items() if isinstance(symbol, Symbol)}
        sizes = self.traffic, self.operations, self.scratch, self.copied
        return tuple(hint(substitute(size, symbols)) for size in sizes)


def capturable_workload(
    program: Program, gpu: str | None, overlap: OverlapCheck | None, unguarded: Collection[int], padded: tuple[int, ...]
) -> Workload | None:
    """None unless a replay would do all that the program does.

    Work on the CPU is allowed if it only turns CPU inputs into numbers, as a replay is for one value of those.
    """
    if gpu is None:
        return None
    calls = [step for step in program.steps if isinstance(step, Call)]
    seeds = {x for call in calls if call.routine in _ATTENTION for x in (*call.uses, *call.defines)}
    if any(isinstance(x, Handle) and x not in seeds for x in (*program.inputs, *variables(program.outputs))):
        return None
    visible = [*variables(program.outputs), *(program.inputs[at] for at in program.written_inputs)]
    if any(isinstance(x, Buffer) and x.device != gpu for x in visible):
        return None
    buffers = [x for x in (*program.inputs, *program.defined) if isinstance(x, Buffer)]
    if any(x.device != gpu and (x.device != "cpu" or x.shape) for x in buffers):
        return None
    binds = [step for step in program.steps if isinstance(step, Bind)]
    if not (all(_reads_no_device(bind) for bind in binds) and all(_only_queues(call, gpu) for call in calls)):
        return None
    launches = [step for step in program.steps if isinstance(step, Launch) and step.device == gpu]
    touched = [x for call in calls for x in (*call.uses, *call.defines) if isinstance(x, Buffer)]
    results = {x for call in calls for x in leaves(call.results)}
    return Workload(
        device=device_number(gpu),
        inputs=program.inputs,
        overlap=overlap,
        written=frozenset(program.written_inputs),
        varying=tuple(
            at
            for at, x in enumerate(program.inputs)
            if isinstance(x, Buffer) and (at in unguarded or len(variables(x.whole)) > 1)
        ),
        padded=padded,
        launches=len(launches),
        calls=len(calls),
        draws=sum(call.draws for call in calls),
        multiplies=any(call.routine in _CUBLAS for call in calls),
        outputs=len(program.outputs),
        traffic=total([*(launch.nbytes for launch in launches), *(buffer.nbytes for buffer in touched)]),
        operations=total([*map(_operations, calls), *(_operations(x) for x in launches if x.kernel.attends)]),
        scratch=_scratch(program, gpu),
        copied=total(x.nbytes for x in variables(program.outputs) if isinstance(x, Buffer) and x in results),
    )


def _reads_no_device(bind: Bind) -> bool:
    if bind.value.has(HostOp.STORAGE_OFFSET):
        return False
    on_device = any(isinstance(x, Handle) or (isinstance(x, Buffer) and x.device != "cpu") for x in bind.uses)
    return not on_device or bind.value.operation in (HostOp.SIZE, HostOp.STRIDE)


def _only_queues(call: Call, gpu: str) -> bool:
    kinds = Buffer if call.routine in _ATTENTION else (Buffer, Handle)
    tensors = [x for x in (*call.uses, *call.defines) if isinstance(x, kinds)]
    return call.only_queues and all(isinstance(x, Buffer) and x.device == gpu for x in tensors)


def _operations(step: Launch | Call) -> Index:
    if (found := multiply_adds(step)) is None:
        return 0
    count, dtype = found
    return count * (dtype.itemsize // 2 if isinstance(step, Launch) else dtype.itemsize)  # as if a mask hid half


def _scratch(program: Program, gpu: str) -> Index:
    arena = program.arenas.get(gpu)
    results = {x for step in program.steps if isinstance(step, Call) for x in leaves(step.results)}
    others = {*program.inputs, *(arena.offsets if arena else ()), *(set(variables(program.outputs)) - results)}
    alive: dict[Any, Index] = {}
    peak: list[Index] = []
    now = most = 0
    for step in program.steps:
        for buffer in step.defines:
            if isinstance(buffer, Buffer) and buffer not in others and buffer not in alive:
                alive[buffer] = buffer.nbytes
                now += hint(buffer.nbytes)
        if now > most:
            most, peak = now, list(alive.values())
        if isinstance(step, Free):
            now -= sum(hint(alive.pop(x, 0)) for x in step.values)
    return total([*peak, arena.size if arena else 0])
