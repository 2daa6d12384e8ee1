"""From an exported program to its file: trace, schedule for each processor, pack the weights, compile and link."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.metadata import distributions
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from stridewise_decomp import fold_frozen, is_refused
from stridewise_deploy import Writer, writing
from stridewise_ir import Compute, Exporting, Linking, Program, Target, bodies_in, map_leaves, variables
from stridewise_lowering import lower_graph
from stridewise_runtime import build, load, overlapping_tensors
from stridewise_schedule import schedule

from ..caches import kernel_cache
from ..denormals import keeping_denormals
from ..options import Options
from ..targets import device_type, targets_for
from .errors import ExportError, check_calls
from .host import Functions
from .signature import Signature, dtype_name
from .tracing import Tracer, Version

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def export(
    program: ExportedProgram,
    path: str | os.PathLike[str],
    *,
    processors: Sequence[str] | None = None,
    examples: Sequence[tuple[Any, ...] | Mapping[str, Any]] = (),
) -> None:
    """Write what `torch.export.export` gave as one file, which `stridewise_deploy.load` runs without torch.

    `processors` names the code to include: "avx2", "avx512", "avx512-vnni" or "arm". The default is the best that this
    machine runs. Each of the `examples` is further arguments, whose sizes get code that is planned for them.
    """
    if not isinstance(program, ExportedProgram):
        raise TypeError(f"export takes what torch.export.export returns, not a {type(program).__name__}")
    signature = Signature(program)
    device = signature.device
    if not isinstance(host := targets_for([device], Options()).get(device), Exporting):
        raise ExportError(f"a program on {device} cannot be exported")
    targets = host.standalone_targets([processors] if isinstance(processors, str) else processors)
    with (
        writing(path) as file,
        torch.inference_mode(False),
        torch.autocast(device_type(device), enabled=False),
        keeping_denormals(),
    ):
        results, wanted = signature.results(), list(map(signature.sizes_in, examples))
        tracer = Tracer(program, signature, standalone=not any(target.has_torch for target in targets.values()))
        versions = tracer.versions(wanted)
        contents = _Contents(file, signature, tracer.tensors, versions, host)
        sizes = [
            {"name": size.name, "range": (min(size.least, *(x.typical[at] for x in versions)), size.most)}
            for at, size in enumerate(signature.sizes)
        ]
        file.add_manifest(
            {
                "writer": f"stridewise {_release()}",
                "signature": {
                    "sizes": sizes,
                    "parameters": signature.parameters,
                    "positional": signature.positional,
                    "results": results,
                },
                "code": [contents.code(name, target) for name, target in targets.items()],
                "state": contents.state(),
            }
        )


class _Contents:
    """Inputs are numbered as in `Version`."""

    def __init__(
        self,
        file: Writer,
        signature: Signature,
        weights: Sequence[tuple[str, Tensor]],
        versions: Sequence[Version],
        host: Target,
    ) -> None:
        self._file, self._versions, self._host, self._device = file, versions, host, signature.device
        arrays = dict(enumerate((x for x in signature.arguments if x["kind"] == "array"), len(signature.sizes)))
        self._given = len(signature.sizes) + len(arrays)
        written = {number for version in versions for number in version.written}
        for number, node in arrays.items():
            node["written"] = number in written
        numbered = dict(enumerate(weights, self._given))
        self._state = {number: named for number, named in numbered.items() if number in written}
        self._frozen = {number: tensor for number, (_, tensor) in numbered.items() if number not in written}
        for at in overlapping_tensors([tensor for _, tensor in weights]) if self._state else ():
            if at + self._given in written:
                raise ExportError(f"the program writes to {weights[at][0]}, which shares memory with another buffer")
        for name, tensor in self._state.values():
            if str(tensor.device) != self._device:
                raise ExportError(f"the program runs on {self._device}, but writes to {name} on {tensor.device}")

    def _lower(self, version: Version, has_torch: bool) -> Program:
        kind = device_type(self._device)
        fold_frozen(version.graph, [version.positions[number] for number in self._frozen])
        lowered = lower_graph(version.graph, devices=[kind], standalone=not has_torch, is_refused=is_refused)
        for step in (step for each in (*bodies_in(lowered), lowered) for step in each.steps):
            if isinstance(step, Compute) and step.buffer.device != self._device:
                raise ExportError(f"the program runs on {self._device}, but not {step.origins[-1]}")
        return replace(lowered, inputs=tuple(lowered.inputs[at] for at in version.positions))

    def state(self) -> list[tuple[str, dict[str, Any]]]:
        return [(name, self._store(tensor, may_omit=True)) for name, tensor in self._state.values()]

    def code(self, processor: str, target: Linking) -> dict[str, Any]:
        device, frozen = self._device, () if target.has_torch else self._frozen.keys()  # as under torch.compile
        lowered = (self._lower(version, target.has_torch) for version in self._versions)
        # Weights stay apart, so that versions and processors can share them.
        programs = [schedule(x, {device_type(device): target}, frozen=frozen, join_setup=False) for x in lowered]
        running = [replace(program, setup=()) for program in programs]
        steps = tuple(step for main in running for each in (*bodies_in(main), main) for step in each.steps)
        check_calls(steps, target.has_torch)
        codes = kernel_cache().compile(Program((), steps, ()), {device: target})
        functions, versions = Functions(device, target.has_torch), []
        constants: dict[str, Any] = {}
        for traced, program, main in zip(self._versions, programs, running):
            for buffer, tensor in self._constants(program).items():
                name = functions.constants[buffer] = f"c{len(constants)}"
                constants[name] = self._store(tensor)
            main = replace(main, inputs=tuple(main.inputs[number] for number in (*range(self._given), *self._state)))
            guard = functions.number_of(Program(traced.symbols, (), tuple(traced.conditions.values())))
            described = {"typical": traced.typical, "conditions": list(traced.conditions)}
            versions.append(described | {"guard": guard, "main": functions.number_of(main)})
        image = target.link([([codes[device, x] for x in kernels], wiring) for kernels, wiring in functions.chains])
        functions.place_chains(image.chains)
        layout = map_leaves(lambda x: functions.number_of(x) if isinstance(x, Program) else x, image.layout)
        whole = {"image": layout, "constants": constants, "functions": functions.functions, "versions": versions}
        return {
            "processor": processor,
            "architecture": image.architecture,
            "features": image.features,
            "image": self._file.add(f"{processor}/image", image.code),
            "program": self._file.add_json(f"{processor}/program.json", whole),
        }

    def _constants(self, program: Program) -> dict[Any, Tensor]:
        """What the steps read of the weights, after the setup has run here, whatever processor they are for."""
        setup, main = program.split_setup()
        weights, targets = list(map(self._frozen.get, range(len(program.inputs)))), {self._device: self._host}
        with torch.no_grad():
            weights += load(build(setup, targets, kernel_cache()), targets)(weights.copy())
        known: dict[Any, Any] = {x: value for x, value in zip(main.inputs, weights) if value is not None}
        programs = *bodies_in(main), main
        known.update(item for each in programs for item in each.constants.items())
        used = (x for each in programs for x in variables([[step.uses for step in each.steps], each.outputs]))
        return {x: known[x] for x in used if x in known}

    def _store(self, tensor: Tensor, may_omit: bool = False) -> dict[str, Any]:
        """Equal bytes are stored once. Gaps hold zeros, and not whatever was in this process's memory."""
        shape, strides = tensor.shape, tensor.stride()
        span = 1 + sum((n - 1) * stride for n, stride in zip(shape, strides)) if tensor.numel() else 0
        memory = torch.zeros(span, dtype=_INTEGERS[tensor.itemsize], device="cpu")
        memory.as_strided(shape, strides).numpy()[...] = tensor.resolve_neg().view(memory.dtype).numpy(force=True)
        data = memory.numpy().data
        name = f"weights/{hashlib.sha256(data).hexdigest()[:32]}"
        stored = None if may_omit and not memory.any() else self._file.add(name, data)
        described = {"data": stored, "dtype": dtype_name(tensor), "shape": shape, "strides": strides}
        return described if str(tensor.device) == self._device else described | {"on_host": True}


def _release() -> str:
    """Of the bundle, or of the frontend where the packages are installed one by one."""
    return next(x.version for name in ("stridewise", "stridewise-frontend") for x in distributions(name=name))
