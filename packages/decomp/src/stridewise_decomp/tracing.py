"""Undoes what torch does to an operator before a table of decompositions is consulted."""

from collections.abc import Iterator
from contextlib import contextmanager

from stridewise_decomp._torch import aten, never_dead, not_expanded_early


@contextmanager
def faithful_tracing() -> Iterator[None]:
    """Trace inside this, so that the margin losses reach our table and `torch.linalg` keeps its checks.

    Torch's own margin losses do not skip a NaN, and in 2.11 they count the padding of the labels.
    The check that raises on a singular matrix has no result, so 2.11 drops it, and later versions do in a `cond`.
    """
    with (
        not_expanded_early(aten.multi_margin_loss.default),
        not_expanded_early(aten.multilabel_margin_loss_forward.default),
        never_dead(aten._linalg_check_errors.default),
    ):
        yield
