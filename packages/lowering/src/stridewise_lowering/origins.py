"""Finds the user's line behind a node."""

import os
import re
from functools import lru_cache

import torch
from torch.fx import Node as GraphNode

from stridewise_ir import Origin

from ._torch import operator_name

_FRAME = re.compile(r'File "([^"\n]+)", line (\d+), in [^\n]*(?:\n(?!\s*File ")[ \t]*([^\n]*))?')
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep


def origin_of(node: GraphNode) -> Origin:
    """A node that autograd or a rewrite added, and that has no line, takes that of a neighbour."""
    traces = (x.meta.get("stack_trace") for x in (node, *node.all_input_nodes, *node.users))
    place = next(filter(None, map(_innermost_frame, traces)), ("", 0, ""))
    operator = node.meta.get("original_aten") or node.target  # as the user knows it, before decomposition
    return Origin(node.name, operator_name(operator).replace("::", "."), *place)


@lru_cache(maxsize=4096)
def _innermost_frame(trace: str | None) -> tuple[str, int, str] | None:
    frames = _FRAME.findall(trace or "")
    if not frames:
        return None
    file, line, code = ([frame for frame in frames if not frame[0].startswith(_TORCH_FOLDER)] or frames)[-1]
    return file, int(line), code
