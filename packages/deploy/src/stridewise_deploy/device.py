"""What a model asks of the processor or GPU that it runs on."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeAlias

from .tensors import Tensor

Function: TypeAlias = Callable[..., Sequence[Any]]
Launch: TypeAlias = Callable[[list[Any]], int]
"""Runs a chain of kernels on a frame, and gives their faults."""


class InputError(ValueError):
    """An argument that the exported model cannot take."""


class Device(Protocol):
    """An array is what its callers have: NumPy's on a CPU, and torch's tensor on a GPU."""

    operations: Mapping[str, Callable[..., Any]]
    """Those of the host program that differ between devices."""

    def entered(self) -> AbstractContextManager[None]:
        """All else happens inside this."""

    def queue_after(self, queue: Any) -> Any:
        """This thread's queue of work, which now waits for what is in another one, unless that is None."""

    def stored(self, declared: Mapping[str, Any]) -> Tensor:
        """A tensor in the file, to be read."""

    def constant(self, declared: Mapping[str, Any]) -> Tensor:
        """The same, for as long as the model lives."""

    def is_constant(self, tensor: Tensor) -> bool:
        """Whether it lies in such memory."""

    def chain(self, number: int, formats: str, function: Callable[[int], Function]) -> Launch:
        """`function` gives the host program's functions."""

    def as_array(self, value: Any) -> Any: ...

    def dtype_of(self, array: Any) -> str: ...

    def laid_out(self, name: str, array: Any, order: Sequence[int], is_written: bool) -> tuple[Tensor, bool]:
        """An argument, dense in that order of dimensions, and whether that took a copy."""

    def shares_memory(self, first: Any, second: Any) -> bool: ...
