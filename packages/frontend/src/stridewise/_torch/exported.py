"""What `torch.export` keeps private, and a fresh set of symbols to trace its graph with."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import sympy
import torch
import torch.export._unlift
import torch.fx.experimental._config
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._guards import TracingContext, tracing
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils import _pytree
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.printers import PythonPrinter

UNBOUNDED = 1 << 62
SETS_GRAD_MODE = "wrap_with_set_grad_enabled"


def leaves(tree: Any) -> list[Any]:
    return _pytree.tree_leaves(tree)


def branches(spec: Any) -> tuple[str, Sequence[Any], Sequence[Any]] | None:
    """Whether a node of a tree is a list, a tuple or a dict to a caller without torch; its keys; and its children."""
    if spec.is_leaf():
        return None
    children, context = spec.children(), spec.context
    # A dataclass lists its fields that are set and those that are None, and a defaultdict its factory and its keys.
    candidates = [context, *context] if isinstance(context, list | tuple) else []
    for keys in candidates:
        if isinstance(keys, list) and len(keys) == len(children) and all(isinstance(x, str | int) for x in keys):
            return "dict", keys, children
    return "list" if spec.type is list else "tuple", range(len(children)), children


def expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def bounds(program: ExportedProgram, expr: Any) -> tuple[int, int]:
    found = program.range_constraints.get(expr)
    low, high = (found.lower, found.upper) if found else (0, None)
    return (
        int(low) if isinstance(low, int | sympy.Integer) else -UNBOUNDED,
        int(high) if isinstance(high, int | sympy.Integer) else UNBOUNDED,
    )


def name_of_dim(size: Any, symbol: Any) -> str | None:
    """What the user called it in `torch.export.Dim`. A program that was saved has forgotten."""
    environment = size.node.shape_env
    names = (environment.source_name_to_debug_name.get(x.name) for x in environment.var_to_sources.get(symbol, ()))
    return next((name for name in names if name and name.isidentifier()), None)


def input_guards(program: ExportedProgram) -> Callable[..., None]:
    """Raises AssertionError for flat arguments at which the module's Python would have taken another way."""
    if not program._guards_code:
        return lambda *_: None
    with patch.object(torch.export._unlift, "_ok_to_generate_guards_fn", lambda: True):
        guards = getattr(program.module(), "_guards_fn", None)
    if guards is None:
        raise ValueError("the exported program has guards, and lacks the example inputs that they refer to")
    return guards  # type: ignore[no-any-return]


class Symbols:
    """Export takes a dynamic size to be at least 2, and yet lets it be 1. These symbols assume only their ranges."""

    def __init__(self) -> None:
        self._environment = ShapeEnv(duck_shape=False)
        self.mode = FakeTensorMode(shape_env=self._environment, allow_non_fake_inputs=True)
        self._ranges: dict[Any, tuple[int, int]] = {}

    def new(self, typical: int, least: int, most: int) -> tuple[torch.SymInt, Any]:
        environment, source = self._environment, ConstantSource(f"size{len(self._ranges)}")
        symbol = environment.create_symbol(typical, source, DimDynamic.DYNAMIC, None, least > 0 or None, True)
        environment.constrain_symbol_range(symbol, *_as_sympy(least, most))
        self._ranges[symbol] = least, most
        return environment.create_symintnode(symbol, hint=typical, source=source), symbol  # type: ignore[return-value]

    @contextmanager
    def tracing(self, oblivious: bool) -> Iterator[None]:
        """If `oblivious`, where a size would only allow a shortcut, the general way is taken without a guard."""
        setting = torch.fx.experimental._config.patch(backed_size_oblivious=oblivious)  # type: ignore[attr-defined]
        with setting, tracing(TracingContext(self.mode)), torch.no_grad():
            yield

    @contextmanager
    def trying(self) -> Iterator[None]:
        """For a run on fake tensors whose sizes that depend on data are not needed again."""
        # Sizes at which the program does not run are tried on purpose, and torch would log a traceback for each.
        quiet = patch.object(logging.getLogger(FakeTensorMode.__module__), "disabled", True)
        with self.mode, enable_python_dispatcher(), quiet:
            yield
        self._environment.pending_fresh_unbacked_symbols.clear()

    def assumed(self) -> list[Any]:
        """All that tracing has taken for granted about these symbols."""
        environment = self._environment
        facts = [guard.expr for guard in environment.guards]
        facts += [check.expr for checks in environment.deferred_runtime_asserts.values() for check in checks]
        for symbol, declared in self._ranges.items():
            found, (least, most) = environment.var_to_range[symbol], _as_sympy(*declared)
            facts += [sympy.Ge(symbol, found.lower)] if found.lower > least else []
            facts += [sympy.Le(symbol, found.upper)] if found.upper < most else []
            if symbol in environment.replacements:
                facts.append(sympy.Eq(symbol, environment.replacements[symbol]))
        return [x for x in dict.fromkeys(facts) if x.free_symbols and x.free_symbols <= self._ranges.keys()]


def _as_sympy(least: int, most: int) -> tuple[Any, Any]:
    return least if least > -UNBOUNDED else -int_oo, most if most < UNBOUNDED else int_oo


def text_of(fact: Any, names: Mapping[Any, str]) -> str:
    named = fact.xreplace({x: sympy.Symbol(name, integer=True) for x, name in names.items()})
    return str(PythonPrinter().doprint(named))
