"""What the vector library calls each of the IR's types and operators."""

from stridewise_ir import DType, Op

INFIX = {
    Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.DIV: "/", Op.APPROX_DIV: "/",
    Op.AND: "&", Op.OR: "|", Op.XOR: "^", Op.LT: "<", Op.LE: "<=", Op.EQ: "==", Op.NE: "!=",
}  # fmt: skip
COMBINERS = {
    Op.ADD: "add",
    Op.MUL: "multiply",
    Op.MINIMUM: "minimum",
    Op.MAXIMUM: "maximum",
    Op.LOGADDEXP: "logaddexp",
}
_RENAMED = {
    Op.ABS: "absolute",
    Op.APPROX_SQRT: "sqrt",
    Op.ROUND: "rint",
    Op.POW: "power",
    Op.TRUNC_DIV: "quotient",
    Op.SHL: "shift_left",
    Op.SHR: "shift_right",
}


def function_name(op: Op, dtype: DType) -> str:
    return "remainder" if op is Op.FMOD and dtype.is_integer else _RENAMED.get(op, op.label)


def element(dtype: DType) -> str:
    return "boolean" if dtype is DType.BOOL else dtype.value


def literal(number: float, dtype: DType, typed: bool = False, lanes: int = 1) -> str:
    """A number that takes its partner's type, unless it is `typed`."""
    text = repr(float(number) if dtype.is_float else int(number))
    if typed or dtype.is_half or dtype is DType.BOOL:
        return f"full({text}, {element(dtype)}{f', {lanes}' if lanes > 1 else ''})"
    return text
