"""Finds the code generator for each device. A target's package is imported when it is first needed."""

from collections.abc import Collection, Mapping
from functools import cache
from importlib.metadata import EntryPoint, entry_points

import torch

from stridewise_ir import Attending, DType, Target

from ._torch import fakes
from .options import Options

_DEFAULTS = {"cpu": "numba", "cuda": "triton"}
_INSTALL_TRITON = (
    "stridewise needs Triton to compile for a GPU. Install stridewise with its `gpu` extra "
    "(in a clone, pip install '.[gpu]'), or install the `triton` release that matches your torch."
)


@cache
def installed() -> dict[str, EntryPoint]:
    return {point.name: point for point in entry_points(group="stridewise.targets")}


def targets_for(devices: Collection[str], options: Options) -> dict[str, Target]:
    """The targets for the devices of one graph, such as "cpu" and "cuda:0". A device with none runs in ATen.

    The option `target` is for the graph's accelerator, or for the CPU if it has none.
    """
    real = sorted(device for device in devices if device != "meta")
    main = [device for device in real if device != "cpu"] or real
    chosen = {device: (device in main and options.target) or default_target(device) for device in real}
    return {
        device: named_target(choice, device, options) if isinstance(choice, str) else choice(device, vars(options))
        for device, choice in chosen.items()
        if choice
    }


def default_target(device: str) -> str | None:
    """A ROCm build of torch calls AMD's GPUs "cuda" too, but they run no PTX."""
    return None if torch.version.hip and device != "cpu" else _DEFAULTS.get(device_type(device))


def device_type(device: str) -> str:
    return device.partition(":")[0]


@cache
def named_target(name: str, device: str, options: Options) -> Target:
    if name not in installed():
        if name == "triton":
            raise ModuleNotFoundError(_INSTALL_TRITON, name="triton")
        raise ValueError(f"stridewise has no target {name!r}. The targets are {', '.join(sorted(installed()))}.")
    try:
        return installed()[name].load()(device, vars(options))  # type: ignore[no-any-return]
    except ModuleNotFoundError as error:
        if error.name == "triton":
            raise ModuleNotFoundError(_INSTALL_TRITON, name="triton") from error
        raise


def fuses_scores(targets: Mapping[str, Target], scores: torch.Tensor, head: int) -> bool:
    """Whether attention with these traced scores would be fused, with its backward pass."""
    target = next((x for device, x in targets.items() if device_type(device) == scores.device.type), None)
    if not isinstance(target, Attending) or not scores.is_floating_point() or scores.itemsize == 1:
        return False
    dtype = DType[str(scores.dtype).removeprefix("torch.").upper()]
    return target.fuses_scores(dtype, fakes.example_of(scores.numel()) or 0, head, trains=True)
