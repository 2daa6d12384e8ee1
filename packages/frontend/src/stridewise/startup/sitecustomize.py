"""Python runs this first in each process under `python -m stridewise run`.

It imports nothing of torch's, since a program may set variables that torch reads when it is imported.
"""

import os
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec, spec_from_file_location
from typing import Any

_FOLDER = os.path.dirname(__file__)
_STEPS = {"torch": "take_in_compile", "torch._dynamo.backends.inductor": "take_in_registry"}
"""What to do after which import."""


def _take_step(name: str) -> None:
    spec: Any = spec_from_file_location("inductors_place", f"{_FOLDER}/../_torch/inductors_place.py")
    spec.loader.exec_module(places := module_from_spec(spec))
    getattr(places, _STEPS[name])()


class _Finder:
    def find_spec(self, name: str, *where: Any) -> ModuleSpec | None:
        if name not in _STEPS:
            return None
        others = (finder.find_spec(name, *where) for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, others), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_step(module: Any) -> None:
                execute(module)
                _take_step(name)

            spec.loader.exec_module = execute_and_step
        return spec  # type: ignore[no-any-return]


def _run_hidden_sitecustomize() -> None:
    sys.path[:] = [folder for folder in sys.path if folder != _FOLDER]
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ModuleNotFoundError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


if __name__ == "sitecustomize":
    for imported in _STEPS.keys() & sys.modules.keys():  # by a .pth file
        _take_step(imported)
    sys.meta_path.insert(0, _Finder())
    _run_hidden_sitecustomize()
