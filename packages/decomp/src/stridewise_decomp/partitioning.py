"""Splits AOTAutograd's joint graph into a forward and a backward graph."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule
from torch.utils.checkpoint import CheckpointPolicy

from stridewise_decomp._torch import aten, is_backward, min_cut, packet
from stridewise_decomp.cleanup import remove_repeats_and_dead_code, simplify
from stridewise_decomp.effects import is_barrier, keep_in_their_pass
from stridewise_decomp.gradients import (
    gate_by_what_is_read_anyway,
    narrow_positions_of_maxima,
    skip_sums_of_one_hot_rows,
)
from stridewise_decomp.operators import restride, uniform
from stridewise_decomp.saved_inputs import inputs_that_may_change, pin_vectors, save_copies, saved_as_they_are
from stridewise_decomp.seeds import seed_draws
from stridewise_decomp.written_out import recompute_scores

# Torch's partitioner knows the operators that Inductor's decompositions leave. Ours leave these too.
_VIEWS = (aten.transpose, aten._unsafe_view, aten.detach, aten.diagonal, aten.split_with_sizes, aten.unbind)
_RECOMPUTABLE = (
    *(aten.masked_fill, aten.copy, aten.fill, aten.tril, aten.flip, aten.constant_pad_nd),
    *(aten.ones_like, aten.new_ones, aten.new_full, aten.amin, aten.all),
    *(aten.leaky_relu, aten.elu, aten.hardtanh, aten.hardswish, aten.hardsigmoid, aten.mish),
    packet(restride),
)
# These fuse with their neighbours, but cost more to repeat than to save.
_FUSIBLE = (
    *(aten.embedding, aten.index_select, aten.slice_scatter, aten.select_scatter, aten.cumsum),
    *(aten.index_put, aten.index_add, aten.scatter_add),
    *(aten.leaky_relu_backward, aten.elu_backward, aten.hardtanh_backward, aten.softplus_backward),
    *(aten.hardswish_backward, aten.hardsigmoid_backward, aten.mish_backward, aten.silu_backward),
    packet(uniform),
)
_SUMS = aten.sum, aten.mean, aten.var, aten.std, aten.var_mean
_PRODUCTS = aten.mm, aten.addmm, aten.bmm, aten.convolution


def partition(
    joint: GraphModule,
    inputs: object,
    *,
    fallback_random: bool = False,
    recomputes: bool = True,
    fuses_scores: Callable[[torch.Tensor, int], bool] = lambda scores, head: False,
    **settings: Any,
) -> tuple[GraphModule, GraphModule]:
    """AOTAutograd's `partition_fn`: saves as few bytes as it can, given that cheap operators fuse.

    Without `recomputes`, or if the graph has an effect, it saves what eager saves.
    The scores of attention that is written out are not saved if `fuses_scores(traced_scores, head_size)` holds.
    Both graphs come back as `simplify` leaves them.
    """
    barriers = list(filter(is_barrier, joint.graph.nodes))
    if as_eager := bool(barriers) or not recomputes:
        keep_in_their_pass(joint.graph, settings["num_fwd_outputs"])
    if not fallback_random:
        # A draw that belongs to the backward pass gets a seed of its own, each time that pass runs.
        seed_draws(joint.graph, lambda node: not is_backward(node))
    skip_sums_of_one_hot_rows(joint.graph)
    remove_repeats_and_dead_code(joint.graph, joint=True)
    if not as_eager:
        gate_by_what_is_read_anyway(joint.graph)
        narrow_positions_of_maxima(joint.graph)
    _save_compared_sums(joint.graph)
    kinds = {"views": _VIEWS, "recomputable": _RECOMPUTABLE, "fusible": _FUSIBLE}
    changing = inputs_that_may_change(joint.graph, inputs, first_gradient=settings["num_fwd_outputs"])
    if not as_eager:
        recompute_scores(joint.graph, fuses_scores)
        pin_vectors(joint.graph, changing)
    in_order = any(map(is_backward, barriers))
    halves = min_cut(joint, inputs, eager_stream=fallback_random, in_order=in_order, **kinds, **settings)
    live = saved_as_they_are(halves[0]) if as_eager else set()
    forward, backward = (simplify(half, fallback_random=fallback_random) for half in halves)
    save_copies(forward, changing, live, first_saved=settings["num_fwd_outputs"])
    return forward, backward


def _save_compared_sums(graph: Graph) -> None:
    """The gradient of `amax` finds the maximum again by `==`, and a sum may round differently the second time."""
    tests = (node for node in graph.find_nodes(op="call_function", target=aten.eq.Tensor) if is_backward(node))
    pending = [operand for test in tests for operand in test.all_input_nodes]
    seen = set(pending)
    while pending:
        node = pending.pop()
        maker = node.all_input_nodes[0] if node.target is operator.getitem else node
        if packet(maker.target) in _SUMS and not is_backward(node):
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        elif packet(node.target) not in _PRODUCTS:
            pending += [source for source in node.all_input_nodes if source not in seen]
            seen.update(node.all_input_nodes)
