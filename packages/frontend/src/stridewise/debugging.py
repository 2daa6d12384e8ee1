"""Hands the compiler to the tools of `stridewise_debugging`."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import stridewise_debugging
from stridewise_debugging import Compiler, Report, VerificationError
from stridewise_lowering import origin_of

from .entry import compile_traced
from .options import Options

__all__ = ["Report", "VerificationError", "explain"]


def explain(
    function: Callable[..., Any], /, *args: Any, options: Mapping[str, Any] | None = None, **kwargs: Any
) -> Report:
    """Report the kernels of `function(*args, **kwargs)`, and of its backward pass if a result requires a gradient.

    `options` are the backend's. Tensors, parameters, gradients and random state are left as they were.
    """
    parsed = Options.parse(None, options)
    compiler = Compiler(
        compile=lambda graph, inputs, observer: compile_traced(graph, inputs, parsed, observer),
        options=vars(parsed),
        origin_of=origin_of,
        folder=os.path.dirname(__file__),
    )
    return stridewise_debugging.explain(compiler, function, args, kwargs)
