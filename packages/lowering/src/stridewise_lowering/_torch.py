"""Every private name of torch that this package uses, and the differences between its versions."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, reduce
from typing import Any, Literal

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._library import simple_registry
from torch._library.utils import get_layout_constraint_tag
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import SequenceKey
from torch.utils._sympy import functions
from torch.utils._sympy.numbers import int_oo

from stridewise_ir import Formula, HostOp, leaves

aten: Any = torch.ops.aten
prims: Any = torch.ops.prims

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
FLOOR_DIVISIONS = (functions.FloorDiv, functions.CleanDiv)
REMAINDERS = (functions.Mod, functions.PythonMod, sympy.Mod)
MINIMA = (functions.Min, sympy.Min)
MAXIMA = (functions.Max, sympy.Max)

_UNMARKED_VIEWS = {"aten::_unsafe_view", "aten::unsafe_split", "aten::unsafe_split_with_sizes"}


# Operators


def is_operator(target: Any) -> bool:
    return isinstance(target, OpOverload)


def is_higher_order(target: Any) -> bool:
    return isinstance(target, HigherOrderOperator)


def operator_name(target: Any) -> str:
    """Such as "aten::add.Tensor", "aten::add" for a packet, "higher_order::cond", or a function's own name.

    It is not cached, since each node holds a copy of its own of the operator that it came from.
    """
    if isinstance(target, OpOverload):
        return f"{target._schema.name}.{target._overloadname}"
    if isinstance(target, OpOverloadPacket):
        return str(target._qualified_op_name)
    if isinstance(target, HigherOrderOperator):
        return f"higher_order::{target.name()}"
    return str(getattr(target, "__name__", target))


@cache
def is_view(target: Any) -> bool:
    """Whether the results always lie in the memory of the first argument."""
    if not isinstance(target, OpOverload):
        return False
    may_copy = target.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    built_in = target.namespace in ("aten", "prims")
    return target._schema.name in _UNMARKED_VIEWS or (target.is_view and built_in and not may_copy)


def may_alias(target: Any) -> bool:
    """Whether a result may share memory with an argument."""
    if not isinstance(target, OpOverload):
        return True
    return is_view(target) or any(result.alias_info for result in target._schema.returns)


@cache
def mutates(target: Any) -> bool:
    return isinstance(target, OpOverload) and bool(target._schema.is_mutable)


def is_called_for_effect(target: OpOverload) -> bool:
    """Whether it was registered as having one, or could serve no other purpose."""
    marked = not torch.fx.node._side_effectful_functions.isdisjoint((target, target.overloadpacket))
    is_ordered = simple_registry.singleton.find(target.name()).effect.effect is not None
    return marked or is_ordered or not (target._schema.returns or target._schema.is_mutable)


@cache
def _parameters(target: Any) -> list[Any]:
    return list(target._schema.arguments)


def named_arguments(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument of the schema, in its order."""
    return {
        p.name: args[n] if n < len(args) else kwargs.get(p.name, p.default_value)
        for n, p in enumerate(_parameters(target))
    }


@cache
def positional_count(target: Any) -> int:
    return sum(not p.kwarg_only for p in _parameters(target))


@cache
def written_parameters(target: Any) -> list[str]:
    return [p.name for p in _parameters(target) if p.alias_info and p.alias_info.is_write]


@cache
def operand_flags(target: Any) -> list[bool]:
    """For each argument of the schema, whether it is a Tensor or a Scalar."""
    kinds = "Tensor", "number", "Optional[Tensor]", "Optional[number]"
    return [str(p.type) in kinds for p in _parameters(target)]


def layout_need(target: Any) -> Any:
    """The tag that says which strides an operator needs."""
    return get_layout_constraint_tag(target)


def convolutions_allow_tf32() -> bool:
    """As cuDNN is told. The public switches raise once the old and the new ones have both been set."""
    return bool(torch._C._get_fp32_precision_getter("cuda", "conv") == "tf32")


# Tracing


def trace(function: Callable[..., Any], examples: Sequence[Any], dynamic: bool) -> GraphModule:
    """A functional ATen graph of `function`, which ends with a `copy_` for each input that it changes."""

    def with_updates(*inputs: Any) -> Any:
        def run(*wrapped: Any) -> Any:
            results = function(*wrapped)
            written = [n for n, x in enumerate(wrapped) if _was_written(x)]
            return results, {n: wrapped[n] for n in written}

        results, updates = dispatch_functionalize(run, FunctionalTensorMode())(*inputs)
        for n, value in updates.items():
            inputs[n].copy_(value)
        return list(leaves(results))

    mode: Literal["symbolic", "fake"] = "symbolic" if dynamic else "fake"
    with enable_python_dispatcher(), torch.no_grad():
        graph: GraphModule = make_fx(with_updates, tracing_mode=mode, _allow_non_fake_inputs=True)(*examples)
    graph.graph.eliminate_dead_code()
    return graph


def retraced(module: GraphModule, like: Any, dtypes: Sequence[torch.dtype], others: Sequence[Any]) -> GraphModule:
    """A copy with the values that it has for 0-d tensors of `dtypes`, followed by `others`."""
    graph = Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    with like.fake_mode, enable_python_dispatcher(), torch.no_grad():
        examples = iter([*(like.new_empty((), dtype=dtype) for dtype in dtypes), *others])
        for node in list(graph.nodes):
            args, kwargs = map_arg((node.args, node.kwargs), lambda x: x.meta["val"])
            if node.op == "placeholder":
                node.meta["val"] = next(examples)
            elif node.op == "get_attr":
                node.meta["val"] = like.fake_mode.from_tensor(getattr(module, node.target), static_shapes=True)
            elif node.target is aten._assert_tensor_metadata.default:
                graph.erase_node(node)
            elif node.op == "call_function":
                node.meta["val"] = node.target(*args, **kwargs)
    return GraphModule(module, graph)


def _was_written(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and bool(torch._functionalize_has_data_mutation(x.elem))  # type: ignore[attr-defined]


def real_item(tensor: torch.Tensor) -> Any:
    """The value of a real tensor of one element, even while fake tensors are being traced."""
    with _disable_current_modes():
        return tensor.item()


@cache
def float8_saturates() -> bool:
    """Whether a cast to e4m3fn gives its largest number for one that is too large. Older versions give NaN."""
    with _disable_current_modes():
        return not torch.full((), 1e4, device="cpu").to(torch.float8_e4m3fn).float().isnan().item()


# Symbols


def expression(value: Any) -> Any:
    """The sympy expression of a SymInt, SymFloat or SymBool."""
    return value.node.expr if isinstance(value, SYMBOLIC) else sympy.sympify(value)


def is_nested_int(value: Any) -> bool:
    return isinstance(value, torch.SymInt) and bool(value.node.is_nested_int())


_UNARY_FUNCTIONS = "sqrt exp log log2 sin cos tan asin acos atan sinh cosh tanh asinh".split()  # noqa: SIM905
_CLASSES = {
    HostOp.VALUE: "Identity", HostOp.SELECT: "Where ITE", HostOp.OR: "Or", HostOp.AND: "And", HostOp.NOT: "Not",
    HostOp.EQ: "Equality", HostOp.NE: "Unequality", HostOp.LT: "StrictLessThan", HostOp.LE: "LessThan",
    HostOp.GT: "StrictGreaterThan", HostOp.GE: "GreaterThan", HostOp.BIT_OR: "BitwiseFn_bitwise_or",
    HostOp.BIT_XOR: "BitwiseFn_bitwise_xor", HostOp.BIT_AND: "BitwiseFn_bitwise_and", HostOp.ADD: "Add",
    HostOp.MUL: "Mul", HostOp.DIV: "FloatTrueDiv IntTrueDiv", HostOp.FLOOR_DIV: "FloorDiv CleanDiv",
    HostOp.MOD: "Mod PythonMod", HostOp.POW: "Pow FloatPow PowByNatural", HostOp.INT: "TruncToInt",
    HostOp.FLOAT: "ToFloat", HostOp.ABS: "Abs", HostOp.MIN: "Min", HostOp.MAX: "Max", HostOp.ROUND: "RoundToInt",
    HostOp.ROUND_TO: "RoundDecimal", HostOp.FLOOR: "floor FloorToInt", HostOp.CEIL: "ceiling CeilToInt",
    **{HostOp[name.upper()]: f"OpaqueUnaryFn_{name}" for name in _UNARY_FUNCTIONS},
}  # fmt: skip
_OPERATIONS = {name: operation for operation, names in _CLASSES.items() for name in names.split()}


def translate(expr: Any, value_of: Callable[[Any], Any]) -> Any:
    """A sympy expression as a formula, or as the operand that it is. `value_of` is asked about its symbols."""
    if expr.is_Symbol:
        return value_of(expr)
    if expr in (int_oo, -int_oo):
        return math.inf if expr is int_oo else -math.inf
    if not expr.args:
        return int(expr) if expr.is_Integer else bool(expr) if expr.is_Boolean else float(expr)
    if isinstance(expr, sympy.Piecewise):
        *cases, (otherwise, _) = ([translate(x, value_of) for x in case.args] for case in expr.args)
        return reduce(lambda rest, case: HostOp.SELECT(case[1], case[0], rest), reversed(cases), otherwise)
    name, operands = type(expr).__name__, [translate(x, value_of) for x in expr.args]
    if name == "ModularIndexing":
        return HostOp.MOD(HostOp.FLOOR_DIV(*operands[:2]), operands[2])
    if name == "TruncToFloat":
        return HostOp.FLOAT(HostOp.INT(*operands))
    if name == "Pow" and expr.exp.is_Integer and expr.exp > 0:  # sympy's way to write a product, which cannot raise
        name, operands = "Mul", operands[:1] * int(expr.exp)
    if name not in _OPERATIONS:
        raise TypeError(f"the host cannot compute {expr}")
    operation = _OPERATIONS[name]
    return operation(*operands) if len(operands) == 1 or operation is HostOp.SELECT else reduce(operation, operands)


class ShapeFacts:
    """What tracing learnt about a graph's symbols. Asking adds no guard."""

    def __init__(self, graph: GraphModule) -> None:
        traced = (x for node in graph.graph.nodes for x in leaves(node.meta.get("val")))
        self._env: Any = next(filter(None, map(_environment, traced)), None)

    def limits(self, expr: Any) -> tuple[int | None, int | None]:
        found = self._env.var_to_range.get(expr) or self._env.bound_sympy(expr)
        low, high = (int(x) if isinstance(x, sympy.Integer) else None for x in (found.lower, found.upper))
        return low, high

    def example(self, expr: Any) -> int | None:
        known = getattr(self._env, "backed_var_to_val", None)
        value = expr.xreplace(self._env.var_to_val if known is None else known)
        return int(value) if isinstance(value, int | sympy.Integer) else None

    def replacement(self, symbol: Any) -> Any:
        return self._env.replacements.get(symbol, symbol)

    def assumptions(self) -> list[Any]:
        """Relations that tracing took for granted, and that must be checked at run time."""
        return [check.expr for checks in self._env.deferred_runtime_asserts.values() for check in checks]

    def new_symbols(self, node: Node, result: Any) -> Iterator[tuple[Any, Formula, Any]]:
        """Each symbol that `node` binds, a formula that finds it in `result`, and a divisor of that."""
        for symbol, path in (node.meta.get("unbacked_bindings") or {}).items():
            found, divisor, keys = result, 1, iter(path)
            for key in keys:
                if isinstance(key, symbolic_shapes.CallMethodKey) and key.name in ("size", "stride"):
                    found = HostOp[key.name.upper()](found, next(keys).idx)
                elif isinstance(key, symbolic_shapes.CallMethodKey) and key.name == "storage_offset":
                    found = HostOp.STORAGE_OFFSET(found)
                elif isinstance(key, SequenceKey):
                    found = HostOp.ELEMENT(found, key.idx)
                elif isinstance(key, symbolic_shapes.DivideByKey):
                    divisor = key.divisor  # type: ignore[assignment]
                elif isinstance(key, symbolic_shapes.ConvertIntKey):
                    found = HostOp.INT(found)
                else:
                    raise TypeError(f"cannot follow {key} to the value of {symbol}")
            formula = HostOp.VALUE(result) if found is result else found
            yield self._env.unbacked_renamings.get(symbol, symbol), formula, divisor


def _environment(traced: Any) -> Any:
    if isinstance(traced, FakeTensor):
        return traced.fake_mode.shape_env
    return getattr(traced.node, "shape_env", None) if isinstance(traced, SYMBOLIC) else None
