"""Runs a model that `stridewise.export` has written, without torch or a compiler."""

from .archive import FORMAT_VERSION, FileError, Writer, writing
from .device import InputError
from .interpreter import IndexFault
from .model import Model, load
from .processors import ProcessorError

__all__ = [
    "FORMAT_VERSION",
    "FileError",
    "IndexFault",
    "InputError",
    "Model",
    "ProcessorError",
    "Writer",
    "load",
    "writing",
]
