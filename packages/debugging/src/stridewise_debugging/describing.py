"""Turns the steps of a measured program into rows."""

from collections.abc import Collection, Mapping
from typing import Literal

import torch

from stridewise_ir import (
    Attend,
    Buffer,
    Call,
    Compute,
    Control,
    Launch,
    Load,
    Origin,
    Product,
    Program,
    Step,
    bodies_in,
    hint,
    multiply_adds,
    variables,
    walk,
)

from .findings import Access, Graph, Line, Row, work_of
from .observing import Stages
from .probes import name_of
from .timing import Measured, bandwidth, bytes_moved, device_of, peak_rate


def describe_graph(stages: Stages, measured: Mapping[Step, Measured], parameters: Collection[int]) -> Graph:
    """`parameters` are positions among the inputs."""
    program, device, threads = stages.scheduled, device_of(stages), torch.get_num_threads()
    lowered = [x for step in stages.lowered.steps for x in (step.decomposition if isinstance(step, Call) else [step])]
    products = {origin.node for step in lowered if isinstance(step, Product | Attend) for origin in step.origins}
    freezable, scores = _freezable(stages, lowered, parameters), stages.stored_scores()
    returned, copy_rate = set(variables(program.outputs)), bandwidth(device, threads)
    writers: dict[Buffer, Row] = {}
    texts: dict[object, tuple[str, str]] = {}
    rows: list[Row] = []
    for step in program.setup + program.steps:
        if not isinstance(step, Launch | Call):
            continue
        reads, writes = ([x for x in group if isinstance(x, Buffer)] for group in (step.uses, step.defines))
        nodes = [origin.node for origin in step.origins]
        costliest_first = sorted(step.origins, key=lambda origin: origin.node not in products)
        kind: Literal["kernel", "library", "aten"]
        if isinstance(step, Launch):
            if step.kernel not in texts:
                texts[step.kernel] = str(step.kernel), stages.targets[step.device].source(step.kernel)
            kind, reason, (ir, source) = "kernel", "", texts[step.kernel]
        else:
            is_product = not products.isdisjoint(nodes)
            kind, reason = ("library", "the target leaves this product to it") if is_product else ("aten", step.reason)
            ir, source = _listings(step, stages) if isinstance(step, Control) else ("", "")
        taken, nbytes, operations = measured.get(step, (None, hint(bytes_moved(step)), 0))
        dtype = found[1] if (found := multiply_adds(step)) else None
        peak = peak_rate(device, dtype, threads) if dtype and dtype.is_float and dtype.bits >= 16 else None
        # Freezing spares a product its packing, and spares other steps altogether or not at all.
        is_spared = not freezable.isdisjoint(products.intersection(nodes)) or (bool(nodes) and freezable >= set(nodes))
        row = Row(
            number=len(rows),
            kind=kind,
            name=name_of(step),
            seconds=taken,
            lines=tuple(dict.fromkeys(filter(None, map(line_of, costliest_first)))),
            operators=tuple(dict.fromkeys(origin.operator for origin in step.origins)),
            work=tuple(dict.fromkeys(work_of(line_of(origin), origin.operator) for origin in step.origins)),
            reads=tuple(_read(step, x, writers.get(x)) for x in reads),
            writes=tuple(_access(x, None, "returned" if x in returned else "") for x in writes),
            nbytes=nbytes,
            bandwidth_share=nbytes / taken / copy_rate if taken else None,
            operations=operations,
            operand_type=str(dtype or ""),
            peak_share=operations / taken / peak if taken and peak else None,
            reason=reason,
            stored_scores=next((scores[node] for node in nodes if node in scores), ""),
            unfrozen=is_spared and taken is not None,
            ir=ir,
            source=source,
        )
        rows.append(row)
        writers.update(dict.fromkeys(writes, row))
    return Graph(stages.role, device, tuple(rows), copy_rate, stages.host_program)


def line_of(origin: Origin) -> Line | None:
    return Line(origin.file, origin.line, origin.code) if origin.file else None


def _freezable(stages: Stages, steps: list[Step], parameters: Collection[int]) -> set[str]:
    """The nodes that work on unfrozen parameters alone, and the products whose target would pack such an operand."""
    if stages.role != "inference" or set(stages.targets) != {"cpu"} or stages.scheduled.written_inputs:
        return set()
    steady = {stages.lowered.inputs[at] for at in parameters if at not in stages.frozen}
    found: list[Step] = []
    for step in steps:
        if isinstance(step, Compute) and step.uses and steady.issuperset(step.uses):
            steady.add(step.buffer)
            found.append(step)
        elif isinstance(step, Product) and step.operands[1].buffer in steady:
            found += [step] if stages.targets["cpu"].place(step, True).layout else []
    return {origin.node for step in found for origin in step.origins}


def _listings(step: Control, stages: Stages) -> tuple[str, str]:
    """The bodies as IR, and the code of their kernels."""
    bodies = bodies_in(Program((), (step,), ()))
    kernels = {x.kernel: x.device for body in bodies for x in body.steps if isinstance(x, Launch)}
    sources = (stages.targets[device].source(kernel) for kernel, device in kernels.items())
    return "\n\n".join(map(str, step.bodies)), "\n\n".join(sources)


def _access(buffer: Buffer, writer: int | None, note: str) -> Access:
    return Access(buffer.name, f"{buffer.dtype}{list(buffer.shape)}", hint(buffer.nbytes), writer, note)


def _read(step: Launch | Call, buffer: Buffer, writer: Row | None) -> Access:
    if writer is None:
        return _access(buffer, None, "")
    if isinstance(step, Call) or writer.kind != "kernel":
        why = f"{name_of(step) if isinstance(step, Call) else writer.name} is not a generated kernel"
    elif writer.seconds is None:
        why = "it depends on frozen inputs alone, so it is computed once"
    elif buffer in _operands(step):
        why = "a product reads each element of an operand many times, so the operand is stored first"
    else:
        why = dict(step.boundaries).get(buffer.name, "all of it must be written before this kernel can start")
    return _access(buffer, writer.number, why)


def _operands(launch: Launch) -> list[Buffer]:
    """What the kernel's products read."""
    kernel = launch.kernel
    pointers = [tile.pointer for tile in kernel.head.operands] if kernel.head else []
    loaded = {node.source for node in walk(kernel.contractions) if isinstance(node, Load)}
    return [view.buffer for p, view in zip(kernel.pointers, launch.rows[0]) if p in pointers or p in loaded]
