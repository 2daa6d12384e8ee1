"""Rounding to bfloat16 takes five instructions, which a value that only selects among bfloat16s can do without."""

from stridewise_ir import Apply, Const, DType, Expr, Op, Reduce, const

_SELECTIONS = Op.NEG, Op.ABS, Op.MINIMUM, Op.MAXIMUM


def needs_no_rounding(value: Expr) -> bool:
    """Whether this float32 is always a bfloat16."""
    pending, seen = [value], set()
    while pending:
        match node := pending.pop():
            case _ if node in seen:
                continue
            case Apply(Op.CAST, (source,)) if source.dtype is DType.BFLOAT16:
                pass
            case Const() if const(node.value, DType.BFLOAT16).to(node.dtype) is node:
                pass
            case Apply(Op.WHERE, (_, *choices)):
                pending += choices
            case Apply(op, operands) if op in _SELECTIONS:
                pending += operands
            case Reduce(op, _, body) if op in _SELECTIONS:
                pending.append(body)
            case _:
                return False
        seen.add(node)
    return True
