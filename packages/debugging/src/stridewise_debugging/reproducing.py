"""Writes the operators of one kernel, and their real inputs, as a script that stands alone."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.fx import Node

from .reference import Reference

_SCRIPT = '''\
"""A kernel of stridewise differs from eager on these operators, with torch {version}."""

import operator
import pkgutil
from math import inf, nan
from pathlib import Path

import torch
from torch import device

import stridewise


def function({parameters}):
{body}


inputs = torch.load(Path(__file__).with_name("inputs.pt"))
options = {{{options}}}
torch.compile(function, backend=stridewise.backend, dynamic={dynamic}, options=options)(*inputs)
print("No difference this time.")
'''


def write_script(reference: Reference, results: Sequence[Node], options: Mapping[str, Any], dynamic: bool) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="stridewise-verify-"))
    torch.save(
        [x.detach() if isinstance(x, torch.Tensor) else x for x in reference.given.values()], folder / "inputs.pt"
    )
    script = _SCRIPT.format(
        version=torch.__version__,
        parameters=", ".join(node.name for node in reference.given),
        body="\n".join(f"    {line}" for line in [*map(_statement, reference.nodes), f"return {list(results)}"]),
        options=", ".join(f"{name!r}: {_printed(value)}" for name, value in options.items()),
        dynamic=dynamic,
    )
    (folder / "reproduce.py").write_text(script, encoding="utf-8")
    return folder / "reproduce.py"


def _statement(node: Node) -> str:
    target: Any = node.target
    function = f"torch.ops.{target}" if hasattr(target, "namespace") else _printed(target)
    arguments = [*map(repr, node.args), *(f"{key}={value!r}" for key, value in node.kwargs.items())]
    return f"{node.name} = {function}({', '.join(arguments)})"


def _printed(value: Any) -> str:
    if not hasattr(value, "__qualname__"):
        return repr(value)
    if value.__module__ in ("_operator", "torch"):
        return f"{value.__module__.lstrip('_')}.{value.__name__}"
    return f"pkgutil.resolve_name({f'{value.__module__}:{value.__qualname__}'!r})"
