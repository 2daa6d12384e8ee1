"""Runs scheduled programs on tensors: the host program, memory, CUDA graphs and the disk store."""

from .artefact import Artefact
from .building import build
from .kernels import KernelCache
from .loading import load
from .memory import release_memory
from .store import Store

__all__ = ["Artefact", "KernelCache", "Store", "build", "load", "release_memory"]
