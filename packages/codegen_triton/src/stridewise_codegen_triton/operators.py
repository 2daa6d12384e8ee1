"""How each scalar operator, constant and type is printed in Triton."""

import math

from stridewise_ir import Apply, Const, DType, Expr, Node, Op, Store, const

_INFIX = {
    Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.AND: "&", Op.OR: "|", Op.XOR: "^", Op.SHL: "<<", Op.SHR: ">>",
    Op.LT: "<", Op.LE: "<=", Op.EQ: "==", Op.NE: "!=", Op.DIV: "/", Op.APPROX_DIV: "/",
}  # fmt: skip
_FUNCTIONS = {
    Op.WHERE: "tl.where", Op.FMA: "tl.fma", Op.ABS: "tl.abs", Op.SQRT: "tl.sqrt", Op.ROUND: "libdevice.rint",
    Op.MINIMUM: "sw.minimum", Op.MAXIMUM: "sw.maximum", Op.LOGADDEXP: "sw.logaddexp",
    Op.TRUNC_DIV: "sw.trunc_div", Op.APPROX_SQRT: "tl.sqrt",
}  # fmt: skip
_ROUNDED_FLOAT32 = {Op.DIV: "tl.div_rn", Op.SQRT: "tl.sqrt_rn"}
_SHORT = (Op.EXP, Op.TANH, Op.ERF)
_BITWISE = {Op.MINIMUM: Op.AND, Op.MAXIMUM: Op.OR}
_SMALLEST_NORMAL = 2.0**-126


def type_name(dtype: DType) -> str:
    return "tl.int1" if dtype is DType.BOOL else f"tl.{dtype}"


def filled(value: float, dtype: DType, shape: str = "[]") -> str:
    """A constant with a type of its own."""
    if dtype.is_half:
        return f"{filled(value, DType.FLOAT32, shape)}.to({type_name(dtype)})"
    if value == 0 and math.copysign(1, value) < 0:  # Triton drops this sign
        bits = f"tl.full({shape}, {1 << dtype.bits - 1}, tl.uint{dtype.bits})"
        return f"{bits}.to({type_name(dtype)}, bitcast=True)"
    return f"tl.full({shape}, {_literal(value)}, {type_name(dtype)})"


def _literal(value: float) -> str:
    return repr(value) if math.isfinite(value) else f'float("{value}")'


def bare_number(node: Apply, operand: Expr) -> str | None:
    """The operand as a Python number, if Triton gives one in this place the right type and value."""
    if not isinstance(operand, Const) or (node.op in (Op.SHL, Op.SHR) and operand is node.args[0]):
        return None
    if operand.dtype is DType.FLOAT32:
        is_exact = operand.text == "0.0" or abs(operand.value) >= _SMALLEST_NORMAL
        fits = is_exact and (_is_infix(node) or node.op in (Op.WHERE, Op.FMA))
    else:
        fits = operand.dtype in (DType.INT32, DType.INT64) and _is_infix(node) and abs(operand.value) < 1 << 31
    return _literal(operand.value) if fits else None


def _is_infix(node: Apply) -> bool:
    return node.op in _INFIX and not (node.op is Op.DIV and node.dtype is DType.FLOAT32)


def template(node: Apply, short: bool) -> tuple[str, bool]:
    """A format for the operands, and whether it is made of operators, which bind loosely."""
    op, source = node.op, node.args[-1].dtype
    if node.dtype.is_float8:
        return f"sw.{node.dtype}({{}})", False
    if source.is_float8:  # a bitcast of the above, which is a uint8 already
        return "{}", False
    if op is Op.CAST:
        return ("{} != 0", True) if node.dtype is DType.BOOL else (f"{{}}.to({type_name(node.dtype)})", False)
    if op is Op.BITCAST:
        return f"{{}}.to({type_name(node.dtype)}, bitcast=True)", False
    if op is Op.NEG:
        return ("{} * -1.0" if source.is_float else "-{}"), True  # Triton's minus is `0 - x`
    if op is Op.NOT:
        return ("~{}" if source.is_signed or source is DType.BOOL else f"{{}} ^ {source.highest}"), True
    if source is DType.BOOL and op in _BITWISE:
        return f"{{}} {_INFIX[_BITWISE[op]]} {{}}", True
    if _is_infix(node) or (short and op is Op.DIV):
        return f"{{}} {_INFIX[op]} {{}}", True
    if op is Op.ATAN2 and node.args[1] is const(1, source):
        return "libdevice.atan({0})", False
    function = _FUNCTIONS.get(op, f"libdevice.{op.label}")
    if op is Op.FMOD and source.is_integer:
        function = "sw.trunc_mod"
    elif source is DType.FLOAT32:
        function = f"sw.short_{op.label}" if short else _ROUNDED_FLOAT32.get(op, function)
    return f"{function}({', '.join(['{}'] * op.arity)})", False


def short_nodes(nodes: list[Node], stores: tuple[Store, ...]) -> set[Node]:
    """The functions and divisions whose last bits are rounded away, so that a shorter formula will do."""
    precise = {root for store in stores for root in store.roots if isinstance(root, Node)}
    unrounded = set(precise)
    for node in reversed(nodes):
        dtype = node.dtype if isinstance(node, Expr) else DType.INT64
        if not dtype.is_half and (node in precise or dtype is not DType.FLOAT32):
            precise.update(node.children)
        if dtype is not DType.BFLOAT16:
            unrounded.update(node.children)
    applied = [node for node in nodes if isinstance(node, Apply)]
    # A quotient of two bfloat16 values is never so near to a tie that the quick division rounds another way.
    quotients = {x for x in applied if x.op is Op.DIV and x not in unrounded and all(map(_is_widened, x.args))}
    return {*quotients, *(x for x in applied if x.op in _SHORT and x not in precise)}


def _is_widened(value: Expr) -> bool:
    return isinstance(value, Apply) and value.op is Op.CAST and value.args[0].dtype is DType.BFLOAT16


def roundings(nodes: list[Node]) -> dict[Node, tuple[str, Expr]]:
    """For each float32 that is another rounded to bfloat16: the quickest format that does it, and that other.

    Left out are chains of sums and products of loaded values, which the GPU computes in bfloat16, two at a time.
    """
    paired: set[Node] = set()
    fits: set[Node] = {const(0, DType.FLOAT32), const(-math.inf, DType.FLOAT32)}
    found: dict[Node, tuple[str, Expr]] = {}
    for node in nodes:
        match node:
            case Apply(op=Op.CAST, dtype=DType.FLOAT32, args=(Expr(dtype=DType.BFLOAT16) as short,)):
                fits.add(node)
                match short:
                    case Apply(args=(Apply(op=Op.ADD | Op.SUB | Op.MUL) as exact,)) if paired.issuperset(exact.args):
                        paired.add(node)
                    case Apply(op=Op.CAST, args=(Expr(dtype=DType.FLOAT32) as exact,)):
                        found[node] = "{}" if exact in fits else "sw.rounded({})", exact
                    case _:
                        paired.add(node)
            case Apply(op=Op.WHERE | Op.MINIMUM | Op.MAXIMUM | Op.NEG | Op.ABS) if fits.issuperset(node.args[-2:]):
                fits.add(node)
    return found
