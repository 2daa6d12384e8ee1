"""Runs a function as an exported model, in place of `torch.compile`."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

import stridewise
import stridewise_deploy

REFUSED = "export refused it"


class Refusal(Exception):
    """A clear one, by torch or by us."""


class Module(torch.nn.Module):
    def __init__(self, function: Callable) -> None:
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        return self.function(*arguments)


class Exported:
    """It exports again if the arguments do not fit. Any backend but ours stands for the program's own module."""

    def __init__(self, function: Callable, dynamic: bool | None, backend: str | Callable) -> None:
        self._module, self._is_dynamic, self._is_ours = Module(function), dynamic is not False, backend == "stridewise"
        self._run = None

    def __call__(self, *arguments):
        if not self._is_ours:
            return self._program(arguments).module()(*arguments)
        try:
            return self._call(arguments)
        except stridewise_deploy.InputError:
            self._run = None
        try:
            return self._call(arguments)
        except stridewise_deploy.InputError as error:
            raise Refusal(REFUSED) if "share" in str(error) else error from None

    def _call(self, arguments):
        if self._run is None:
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                try:
                    stridewise.export(self._program(arguments), path := Path(folder, "model"))
                except stridewise.ExportError as error:
                    raise Refusal(REFUSED) from error
                self._run = stridewise_deploy.load(path, threads=torch.get_num_threads())
        return list(map(_tensor, self._run(*arguments)))

    def _program(self, arguments):
        """Export would take two arguments in one storage to be so always."""
        sizes = [[torch.export.Dim.AUTO] * x.ndim if isinstance(x, torch.Tensor) else None for x in arguments]
        examples = tuple(x.clone() if isinstance(x, torch.Tensor) else x for x in arguments)
        try:
            return torch.export.export(
                self._module, examples, dynamic_shapes=(tuple(sizes),) if self._is_dynamic else None
            )
        except Exception as error:
            raise Refusal(REFUSED) from error


def _tensor(array) -> torch.Tensor:
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
