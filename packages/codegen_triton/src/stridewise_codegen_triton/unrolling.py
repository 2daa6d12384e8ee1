"""Gives a thread several channels of one pixel, where they share their gathers' positions or their loads."""

from stridewise_ir import Axis, Indirect, Kernel, Load, hint, stride_along, unrolled_and_jammed, volume

from . import tuning


def unrolled(kernel: Kernel) -> Kernel:
    """A pointwise kernel with its stores written out for a few neighbours along one axis, if that saves much work.

    A second axis of the tile would do the same, but Triton moves gathered tiles between layouts.
    """
    if kernel.inner or kernel.batched or any(store.scatters or store.combine for store in kernel.stores):
        return kernel
    lanes = next((axis for axis in kernel.outer if stride_along(kernel.stores[0].address, axis) == 1), None)
    work = [node for node in kernel.nodes if lanes in node.axes]
    gathers, loads = [node for node in work if isinstance(node, Indirect)], sum(isinstance(x, Load) for x in work)
    if any(hint(volume(node.axes)) > tuning.LONGEST_SHARED_TABLE for node in gathers):
        return kernel
    if hint(volume(kernel.outer)) < tuning.FEWEST_TO_UNROLL or not (gathers or loads >= tuning.MANY_WINDOW_LOADS):
        return kernel

    def shared(axis: Axis) -> int:
        return sum(axis not in node.axes for node in work)

    axis = max(kernel.outer, key=shared)
    if not isinstance(axis.extent, int) or shared(axis) < tuning.LEAST_SHARED_WORK * len(work):
        return kernel
    most = min(tuning.MOST_UNROLLED_CHANNELS, tuning.MOST_UNROLLED_NODES // len(work))
    count = next((n for n in range(most, 1, -1) if axis.extent % n == 0), 1)
    return unrolled_and_jammed(kernel, axis, count)
