"""Which products are generated: those whose time goes to reading their weight."""

from stridewise_ir import Matmul, Placement, Product, hint

from .. import tuning
from .contraction_plan import MOST_ROWS, is_streamable


def streamed_placement(product: Product) -> Placement | None:
    shapes, dtypes = [x.shape for x in product.operands], [x.dtype for x in product.operands]
    if not isinstance(product.form, Matmul) or not is_streamable(shapes[0][2], dtypes[0]) or len(set(dtypes)) > 1:
        return None
    _, rows, columns = product.result.shape
    weight_is_left = hint(rows) > max(hint(columns), MOST_ROWS)
    few, many = (columns, rows) if weight_is_left else (rows, columns)
    depth = hint(shapes[0][2])
    if depth < tuning.SHALLOWEST or depth * hint(many) < tuning.SMALLEST_WEIGHT:
        return None
    if product.computed and product.computed[0 if weight_is_left else 1]:
        fits = hint(few) <= tuning.MOST_ROWS_TO_UNPACK
    else:  # a count that varies may turn out large, and the library is not far behind
        fits = isinstance(few, int) and few <= MOST_ROWS
    if not fits:
        return None
    times = -(-hint(few) // MOST_ROWS)
    evaluations = (times, 0) if weight_is_left else (0, times)
    return Placement(generated=True, evaluations=evaluations, shares=not weight_is_left)
