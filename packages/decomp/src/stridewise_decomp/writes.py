"""Finds the writes in a graph of Dynamo's that functionalisation would get wrong."""

import math
import operator
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true
from torch.fx.node import map_arg

from stridewise_decomp._torch import example_of, is_expanded, is_higher_order, real_tensors
from stridewise_decomp.aliases import ASSIGNMENTS, REPLACE_THE_STORAGE, Aliases
from stridewise_decomp.calls import is_pointwise, is_torchs_own, name_of, storages_of, tensors_of, told
from stridewise_decomp.orders import is_ordered_by_data
from stridewise_decomp.views import (
    owners_that_leave_their_views,
    owners_whose_views_miss_a_write,
    views_without_history,
)

_ADDRESS_THE_STORAGE = ("as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter", "fill_diagonal_")
_DEPEND_ON_GAPS = {
    *("contiguous", "reshape", "reshape_as", "flatten", "ravel", "view", "view_as", "view_as_complex"),
    *("stride", "sym_stride", "is_contiguous", "storage_offset", "sym_storage_offset"),
}
_MOST_CANDIDATES = 1000


def untraceable_nodes(module: GraphModule, overlapping: Collection[int] = ()) -> set[Node]:
    """The nodes that touch a tensor whose writes, views or layout AOTAutograd would get wrong. Most graphs have none.

    `overlapping` are the positions of inputs that share memory, which AOTAutograd takes to be apart.
    """
    aliases, inputs = Aliases(module), module.graph.find_nodes(op="placeholder")
    owners = _untraceable_owners(module, aliases) | {inputs[at] for at in overlapping}
    owners |= owners_that_leave_their_views(module, aliases) | owners_whose_views_miss_a_write(module, aliases)
    for result in module.graph.output_node().all_input_nodes:
        # AOTAutograd may take the view again by `as_strided`, whose gradient is spread over elements that overlap.
        is_view_of_input = result.op != "placeholder" and (owner := aliases.owner(result)).op == "placeholder"
        if is_view_of_input and any(x.requires_grad and may_overlap_itself(x) for x in tensors_of(owner)):
            owners.add(owner)
    for node in module.graph.find_nodes(op="get_attr"):
        if isinstance(body := getattr(module, str(node.target), None), GraphModule) and untraceable_nodes(body):
            owners.add(node)
    calls = (node for node in module.graph.nodes if node.op != "output")
    touching = {node for node in calls if any(aliases.owner(x) in owners for x in node.all_input_nodes)}
    mistraced = {node for node in module.graph.nodes if _has_another_shape(node) or is_ordered_by_data(node)}
    return touching | views_without_history(module, aliases) | mistraced


def _has_another_shape(node: Node) -> bool:
    """On a CPU, `pixel_unshuffle` gives an empty tensor back in its own shape, unlike its fake kernel."""
    if name_of(node) != "pixel_unshuffle" or not isinstance(result := told(node), Tensor):
        return False
    return not guard_or_false(torch.func.debug_unwrap(result).numel() != 0)  # the batch of a `vmap` counts


def _untraceable_owners(module: GraphModule, aliases: Aliases) -> set[Node]:
    written = aliases.written_owners()
    if not written:
        return set()
    found = _owners_whose_gaps_matter(module, aliases)
    for node, targets in aliases.writes.items():
        for target in targets:
            if any(map(_cannot_be_inverted, aliases.lineage(target))) or _meets_an_operand(node, target, aliases):
                found.add(aliases.owner(target))
            # A detached input that is given a history would come back without it.
            is_detached = any(name_of(x) in ("detach", "_get_data_attr") for x in aliases.lineage(target))
            gains_history = is_detached and any(x.requires_grad for x in tensors_of(target))
            if gains_history and aliases.owner(target).op == "placeholder":
                found.add(aliases.owner(target))
    # AOTAutograd refuses to both replace an input's memory, as assigning to `.data` does, and write to it.
    counts = Counter(aliases.owner(x) for targets in aliases.writes.values() for x in targets)
    replaced = (targets[0] for node, targets in aliases.writes.items() if name_of(node) in REPLACE_THE_STORAGE)
    found.update(x for x in replaced if x.op == "placeholder" and counts[x] > 1)
    writes_inputs = any(owner.op == "placeholder" for owner in written)
    for node in module.graph.nodes:
        if name_of(node) in _ADDRESS_THE_STORAGE and node.all_input_nodes and not is_plain_diagonal_fill(node):
            owner = aliases.owner(node.all_input_nodes[0])
            if owner in written or (writes_inputs and owner.op == "placeholder"):  # it may reach another input
                found.add(owner)
        if aliases.owner(node) in written and any(x.is_conj() or x.is_neg() for x in tensors_of(node)):
            found.add(aliases.owner(node))
    for result in module.graph.output_node().all_input_nodes:
        if (owner := aliases.owner(result)) in written and owner.op == "placeholder":
            # AOTAutograd takes the view again after the write, which gives it another history than it has in eager.
            [whole] = tensors_of(owner)
            if whole.grad_fn is not None and any(x is not whole for x in tensors_of(result)):
                found.add(owner)
    return found


def _owners_whose_gaps_matter(module: GraphModule, aliases: Aliases) -> set[Node]:
    """A traced write closes its tensor's gaps. That changes strides, and whether a reshape is a view or a copy."""
    gapped = {owner for owner in aliases.written_owners() if any(map(_has_gaps, tensors_of(owner)))}
    closed: set[Node] = set()
    found: set[Node] = set()
    for node in module.graph.nodes if gapped else ():
        owners = gapped & set(map(aliases.owner, node.all_input_nodes))
        if node.op == "output":
            found |= {owner for owner in owners if owner.op != "placeholder"}
        elif _may_notice_gaps(node):
            is_view = node not in aliases.writes and aliases.owner(node) in owners  # taken again after each write
            found |= owners if is_view else owners & closed
        closed.update(map(aliases.owner, aliases.writes.get(node, ())))
    return found


def _may_notice_gaps(call: Node) -> bool:
    is_opaque = is_higher_order(call.target) or not is_torchs_own(call)
    return is_opaque or name_of(call) in _DEPEND_ON_GAPS or "memory_format" in call.kwargs


def is_elementwise_write(node: Node) -> bool:
    name = name_of(node)
    return name in ASSIGNMENTS - {"setitem"} or is_pointwise(name.removeprefix("_foreach_").removesuffix("_"))


def is_plain_diagonal_fill(node: Node) -> bool:
    """Whether this is a `fill_diagonal_` that `diagonal` can spell."""
    is_fill = name_of(node) == "fill_diagonal_" and len(node.args) == 2 and not node.kwargs
    return is_fill and [x.ndim for x in tensors_of(node)] == [2]


def has_whole_steps(length: Any, size: Any, step: Any) -> bool:
    """Whether the windows of `unfold` are apart, and each has its gap, so that other views can spell them."""
    count = (length - size) // step + 1
    return statically_known_true(count == 1) or statically_known_true((step >= size) & (count * step <= length))


def may_overlap_itself(tensor: Tensor) -> bool:
    """At the sizes that were traced."""
    if (dims := _strides_and_sizes(tensor)) is None:
        return True
    reach = 0
    for stride, size in sorted(dim for dim in dims if dim[1] > 1):
        if stride <= reach:
            return True
        reach += (size - 1) * stride
    return False


def _has_gaps(tensor: Tensor) -> bool:
    """At the sizes that were traced."""
    dims = _strides_and_sizes(tensor) or []
    return 1 + sum((size - 1) * stride for stride, size in dims) > math.prod(size for _, size in dims)


def _strides_and_sizes(tensor: Tensor) -> list[tuple[int, int]] | None:
    """None if one depends on data."""
    dims = [(example_of(stride), example_of(size)) for stride, size in zip(tensor.stride(), tensor.shape)]
    return None if any(None in dim for dim in dims) else dims


def _cannot_be_inverted(view: Node) -> bool:
    """Functionalisation passes a write back through a view by the view's gradient, which sums and zeroes."""
    if name_of(view) == "unfold":
        settings = view.args[1:]
        if len(settings) != 3 or not all(type(n) is int for n in settings):
            return True
        [source], (dim, size, step) = tensors_of(view.all_input_nodes[0]), settings
        return source.ndim > 0 and not has_whole_steps(source.shape[dim], size, step)  # type: ignore[index]
    return any(may_overlap_itself(x) for x in tensors_of(view) if view.op == "placeholder" or is_expanded(x))


def _meets_an_operand(node: Node, target: Node, aliases: Aliases) -> bool:
    """Eager refuses such a write, or reads what it has just written."""
    operands: list[Node] = []
    map_arg((node.args, node.kwargs), operands.append)
    operands.remove(target)
    others = [x for x in operands if aliases.owner(x) is aliases.owner(target) and storages_of(x) & storages_of(target)]
    if not others:
        return False
    name, written = name_of(node), tensors_of(target)[0]
    is_elementwise = name == "copy_" or is_elementwise_write(node)
    if name == "setitem":
        selected = _selected(written, node.args[1])
        written, is_elementwise = (written, False) if selected is None else (selected, True)
    read = (x for other in others for x in tensors_of(other))
    return any(not (is_elementwise and _same_elements(written, x)) and _may_meet(written, x) for x in read)


def _selected(tensor: Any, index: Any) -> Tensor | None:
    """`tensor[index]`, if that is a view."""
    parts = map_arg(index if isinstance(index, tuple) else (index,), lambda x: x.meta["example_value"])
    if not all(x is None or x is ... or isinstance(x, slice | torch.SymInt) or type(x) is int for x in parts):
        return None
    with real_tensors(), tensor.fake_mode, tensor.fake_mode.shape_env.ignore_fresh_unbacked_symbols():
        return operator.getitem(tensor, parts)  # type: ignore[no-any-return]


def _same_elements(a: Tensor, b: Tensor) -> bool:
    first, second = ((*x.shape, *x.stride(), x.storage_offset()) for x in (a, b))
    same_kind = a.dtype is b.dtype and a.ndim == b.ndim
    return same_kind and all(statically_known_true(m == n) for m, n in zip(first, second))


def _may_meet(a: Tensor, b: Tensor) -> bool:
    """Whether two views of one storage may have an element in common."""
    numbers = [n for x in (a, b) for n in (*x.shape, *x.stride(), x.storage_offset())]
    if a.itemsize != b.itemsize or not all(type(n) is int for n in numbers):
        return True
    if 0 in (a.numel(), b.numel()):
        return False
    # Counting `b` from its last element, they meet if some multiples of the strides add up to the distance.
    counts: dict[int, int] = {}
    for stride, size in (*zip(a.stride(), a.shape), *zip(b.stride(), b.shape)):
        counts[stride] = counts.get(stride, 0) + size - 1
    last = b.storage_offset() + sum((size - 1) * stride for size, stride in zip(b.shape, b.stride()))
    return _may_add_up(int(last - a.storage_offset()), sorted(pair for pair in counts.items() if all(pair)))


def _may_add_up(distance: int, steps: Sequence[tuple[int, int]]) -> bool:
    """`steps` are strides, the smallest first, each with the most times that it may be taken."""
    left = {distance}
    reach = sum(stride * most for stride, most in steps)
    for stride, most in reversed(steps):
        reach -= stride * most
        takings = [(rest, range(max(-((reach - rest) // stride), 0), min(rest // stride, most) + 1)) for rest in left]
        if sum(len(times) for _, times in takings) > _MOST_CANDIDATES:
            return True
        left = {rest - n * stride for rest, times in takings for n in times}
    return 0 in left
