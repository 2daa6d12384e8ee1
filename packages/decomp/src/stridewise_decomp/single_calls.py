"""Rewrites the calls that tracing would give another meaning than they have in eager, in a graph of Dynamo's."""

import operator
from typing import Any

import torch
from torch import SymFloat, Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import guard_or_false
from torch.fx.node import map_arg

from stridewise_decomp._torch import is_known_contiguous, is_plain_fake
from stridewise_decomp.calls import is_torchs_own, name_of, pass_through, storages_of, tensors_of, told
from stridewise_decomp.rules.common import require

_ACCUMULATIONS = {"sum", "nansum", "prod", "mean", "nanmean", "cumsum", "cumprod"}
_SPREADS = {"var", "std"}
_KEEP_THE_INPUTS_DTYPE = {"huber_loss", "soft_margin_loss", "binary_cross_entropy", "normal"}
_READ_ANYWHERE = {"take", "gather", "index_select", "cat", "concat", "concatenate", "stack"}
_FUSED = {torch.mul: "addcmul_", torch.div: "addcdiv_"}


def repair_calls(module: GraphModule) -> None:
    """Keep the dtypes that eager computes in, its refusals, and the gradients of custom functions and regions."""
    for part in module.modules():
        if isinstance(part, GraphModule):
            calls = [node for node in part.graph.nodes if is_torchs_own(node)]
            repairs = (
                _reduce_into_out,
                _keep_the_inputs_dtype,
                _rejoin_multiply_add,
                _refuse_overlapping_out,
                _refuse_other_dtype,
                _refuse_pooled_integers,
                _open_region,
            )
            for call in part.graph.nodes:
                if name_of(call) == "autograd_function_apply":
                    _separate_results(call, part.get_submodule(call.args[0].target))
            if [call for call in calls for repair in repairs if repair(call)]:
                part.recompile()


def _input_of(call: Node) -> object:
    return call.args[0] if call.args else call.kwargs.get("input")


def _reduce_into_out(call: Node) -> bool:
    """Functionalisation would reduce in the input's dtype, and convert the result."""
    source = _input_of(call)
    x, out = told(source), told(call.kwargs.get("out"))
    if not (isinstance(x, Tensor) and isinstance(out, Tensor)) or x.dtype == out.dtype:
        return False
    if name_of(call) in _ACCUMULATIONS and call.kwargs.get("dtype") is None:
        call.update_kwarg("dtype", out.dtype)
        return True
    if name_of(call) in _SPREADS and isinstance(source, Node) and x.is_floating_point() and out.is_floating_point():
        with call.graph.inserting_before(call):
            call.replace_input_with(source, call.graph.call_method("to", (source, out.dtype)))
        return True
    return False


def _refuse_overlapping_out(call: Node) -> bool:
    """Functionalisation would read all before it writes."""
    out = call.kwargs.get("out")
    if name_of(call) not in _READ_ANYWHERE or not is_plain_fake(told(out)):
        return False
    operands: list[Node] = []
    map_arg((call.args, [x for name, x in call.kwargs.items() if name != "out"]), operands.append)
    if not any(_overlap(told(out), x) for x in map(told, operands) if is_plain_fake(x)):
        return False
    return _refuse(call, "unsupported operation: an input and the written-to tensor refer to a single memory location")


def _refuse_other_dtype(call: Node) -> bool:
    """The fake kernel of 2.11 converts these results."""
    x, outs = told(_input_of(call)), call.kwargs.get("out")
    if name_of(call) != "aminmax" or not isinstance(outs, list | tuple):
        return False
    return any(told(out).dtype != x.dtype for out in outs) and _refuse(call, f"expected out of dtype {x.dtype}")


def _refuse_pooled_integers(call: Node) -> bool:
    """Tracing takes the way of `return_indices`, which has kernels for them."""
    result = told(call)
    if name_of(call) != "max_pool1d" or not is_plain_fake(result) or result.is_floating_point():
        return False
    return result.is_cpu and _refuse(call, f"max_pool1d is not implemented for {result.dtype}")


def _refuse(call: Node, message: str) -> bool:
    with call.graph.inserting_before(call):
        call.graph.call_function(_fail, (message,))
    return True


def _overlap(a: Tensor, b: Tensor) -> bool:
    """As far as eager looks for it: between tensors without gaps."""
    if a.untyped_storage() is not b.untyped_storage() or not (is_known_contiguous(a) and is_known_contiguous(b)):
        return False
    starts = [x.storage_offset() * x.itemsize for x in (a, b)]
    ends = [start + x.numel() * x.itemsize for start, x in zip(starts, (a, b))]
    return all(guard_or_false(start < end) for start in starts for end in ends)


def _fail(message: str) -> None:
    require(torch.zeros((), dtype=torch.bool, device="cpu"), message)


def _keep_the_inputs_dtype(call: Node) -> bool:
    """The fake kernels of these promote their operands."""
    x, result = told(_input_of(call)), told(call)
    if name_of(call) not in _KEEP_THE_INPUTS_DTYPE or "out" in call.kwargs or not is_plain_fake(x):
        return False
    weight = told(call.kwargs.get("weight")) if name_of(call) == "huber_loss" else None  # applied afterwards
    dtype = x.dtype if weight is None else torch.result_type(x, weight)
    is_autocast = name_of(call) != "normal" and x.dtype.itemsize == 2 and _may_autocast(call, x)
    if not is_plain_fake(result) or result.dtype == dtype or is_autocast:
        return False
    pass_through(call, Tensor.to, dtype)
    return True


def _may_autocast(call: Node, x: Tensor) -> bool:
    return torch.is_autocast_enabled(x.device.type) or any("autocast" in name_of(node) for node in call.graph.nodes)


def _rejoin_multiply_add(call: Node) -> bool:
    """Dynamo splits `addcmul_` and `addcdiv_` into steps, each rounded and promoted in its own way."""
    if str(call.target) != "prims.fma.default" or len(call.users) != 1:
        return False
    (product, value, target), (write,) = call.args, call.users
    if not isinstance(product, Node) or product.target not in _FUSED or write.target != "copy_":
        return False
    # A factor that varies stays an input of the graph as it is, which only integers cannot afford.
    is_truncated = isinstance(told(value), SymFloat) and not told(target).is_floating_point()
    if not (isinstance(value, int | float) or is_truncated):
        return False
    write.target, write.args, write.kwargs = _FUSED[product.target], (target, *product.args), {"value": value}
    call.graph.erase_node(call)
    call.graph.erase_node(product)
    return True


def _open_region(call: Node) -> bool:
    """The backward graph of a `nested_compile_region` would take zeros for a result that gets no gradient."""
    if name_of(call) != "invoke_subgraph" or sum(x.requires_grad for x in tensors_of(call)) < 2:
        return False
    body, _, *operands = call.args
    assert isinstance(body, Node)
    call.op, call.target, call.args = "call_module", body.target, tuple(operands)
    return True


def _separate_results(call: Node, forward: Any) -> None:
    """Dynamo 2.11 returns a tensor that `forward` has written twice, and the unused twin then takes its gradient."""
    output = forward.graph.output_node()
    results, *saved = output.args[0]
    taken = {user.args[1] for user in call.users if user.target is operator.getitem and user.users}
    if not isinstance(results, list | tuple) or any(user.target is not operator.getitem for user in call.users):
        return
    used = {storage for at, x in enumerate(results) if at in taken for storage in storages_of(x)}
    if twins := [at for at, x in enumerate(results) if at not in taken and storages_of(x) & used]:
        with forward.graph.inserting_before(output):
            apart = [forward.graph.call_method("detach", (x,)) if at in twins else x for at, x in enumerate(results)]
        output.args = ((tuple(apart), *saved),)
        forward.recompile()
