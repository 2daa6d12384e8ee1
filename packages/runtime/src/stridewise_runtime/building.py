"""From a scheduled program to its artefact."""

from collections.abc import Collection, Mapping, Sequence

from stridewise_ir import (
    Assert,
    Buffer,
    Chaining,
    Free,
    Handle,
    HostOp,
    Launch,
    Program,
    Step,
    Target,
    Variable,
    bodies_in,
    hint,
    is_dense,
)

from . import _torch
from .artefact import Artefact
from .host import LOCALS, FunctionWriter
from .kernels import KernelCache
from .overlap import OverlapCheck
from .printing import Names
from .support import SUPPORT, device_number
from .workload import Workload, capturable_workload

_HOISTING_ALLOWANCE = 1 << 21
"""The bytes by which a chain may raise the peak of memory, as it allocates first and frees last."""


def build(
    program: Program,
    targets: Mapping[str, Target],
    cache: KernelCache | None = None,
    *,
    written_later: Collection[int] = (),
    unguarded: Collection[int] = (),
    donated: Collection[int] = (),
    gradients: Collection[int] = (),
    steady: Collection[int] = (),
) -> Artefact:
    """Compile the kernels of a scheduled program and write its host program. `targets` is keyed by device.

    A call raises `OverlapError` if a written input overlaps another input. `written_later` are the positions of inputs
    that the caller writes on the program's behalf. `donated` inputs are known to overlap nothing.

    Inputs must have their declared layouts, but those at `unguarded` positions are copied if their strides differ.
    `gradients` come from autograd, which may mark a tensor as zero, negated or conjugated instead of writing it.
    `steady` inputs are frozen: some setup may be watching them for writes, which reading them must not look like.
    """
    bodies = bodies_in(program)
    programs = program, *bodies
    steps = tuple(step for each in programs for step in each.setup + each.steps)
    codes = (cache or KernelCache()).compile(Program((), steps, ()), targets)
    names = Names([*SUPPORT, *LOCALS])
    names.bound.update({names.of(variable): value for each in programs for variable, value in each.constants.items()})
    gpu = _first_gpu(steps)
    lines = []
    for each, role in bodies.items():
        body = FunctionWriter(each, names, codes, gpu).write(_groups(each, targets), range(len(each.inputs)))
        lines += [*_function(names.of_body(each, role), gpu, body), "", ""]
    frozen: tuple[int, ...] = ()
    check = OverlapCheck.of(program, written_later, donated)
    if program.setup:
        setup, program = program.split_setup()
        frozen = tuple(at for at, x in enumerate(setup.inputs) if x is not None)
        body = FunctionWriter(setup, names, codes, gpu).write(_groups(setup, targets))
        lines += [*_function("setup", gpu, _entry("setup", gpu) + body), "", ""]
    overwritten = ((at, program.inputs[at]) for at in program.written_inputs if at in donated)
    padded = tuple(at for at, x in overwritten if isinstance(x, Buffer) and not is_dense(x.whole))
    restrided = [at for at in unguarded if isinstance(x := program.inputs[at], Buffer) and x.shape]
    body = FunctionWriter(program, names, codes, gpu).write(_groups(program, targets), restrided, padded)
    if check:
        body.insert(0, f"{names.bind('check_overlap', check)}(args)")
    lines += _function("run", gpu, _entry("run", gpu) + body)
    workload = capturable_workload(program, gpu, check, unguarded, padded)
    read = tuple(at for at in steady if program.inputs[at] is not None)
    replayed = {names.of_body(x, role): w for x, role in bodies_in(program).items() if (w := _body_workload(x, gpu))}
    return Artefact("\n".join(lines) + "\n", names.bound, gpu, frozen, workload, tuple(gradients), read, replayed)


def _entry(name: str, gpu: str | None) -> list[str]:
    """What a function does first if it is called from outside."""
    arguments = "args, allocate, draw" if gpu else "args"
    lines = [f"if {_torch.PROFILING} and profiled:", f"    return profiled({name!r})({arguments})"]
    if gpu:
        number = device_number(gpu)
        lines += [f"if current_device() != {number}:", f"    return on_device({number}, {name}, {arguments})"]
    return lines


def _function(name: str, gpu: str | None, body: list[str]) -> list[str]:
    parameters = "args, allocate=empty_cuda, draw=call" if gpu else "args"
    return [f"def {name}({parameters}):", *(f"    {x}" for x in body)]


def _first_gpu(steps: Sequence[Step]) -> str | None:
    buffers = (x for step in steps for x in step.defines if isinstance(x, Buffer))
    return next((buffer.device for buffer in buffers if buffer.device_type == "cuda"), None)


def _body_workload(body: Program, gpu: str | None) -> Workload | None:
    """A replay may copy an input, and the copy could not stand in for memory around it."""
    reaches_outside = any(isinstance(x, Assert) and x.condition.has(HostOp.STORAGE_LEFT) for x in body.steps)
    if reaches_outside or _first_gpu(body.steps) != gpu:
        return None
    return capturable_workload(body, gpu, None, range(len(body.inputs)), ())


def _groups(program: Program, targets: Mapping[str, Target]) -> list[list[Step]]:
    """The steps one by one, except that launches which can be chained come together, with the frees among them."""
    planned = {buffer for arena in program.arenas.values() for buffer in arena.offsets}
    existing: set[Variable | None] = {*program.inputs, *planned}
    chaining = {device for device, target in targets.items() if isinstance(target, Chaining)}

    def nbytes(values: Collection[Buffer | Handle]) -> int:
        return sum(hint(x.nbytes) for x in values if isinstance(x, Buffer) and x not in planned)

    groups: list[list[Step]] = []
    device = None  # of the last group, if it is a chain
    allocated = freed = peak = 0
    for step in program.steps:
        if device and isinstance(step, Free):
            freed += nbytes(step.values)
        elif isinstance(step, Launch) and step.device in chaining and not step.kernel.batched:
            fresh = nbytes([buffer for buffer in step.writes if buffer not in existing])
            raised = allocated + fresh - max(peak, allocated + fresh - freed)
            if step.device != device or raised > _HOISTING_ALLOWANCE:
                groups.append([])
                device, allocated, freed, peak = step.device, 0, 0, 0
            allocated += fresh
            peak = max(peak, allocated - freed)
        else:
            groups.append([])
            device = None
        groups[-1].append(step)
        existing.update(step.defines)
    return groups
