"""Settles the layout of results that torch traces with other strides than eager's, in a graph of Dynamo's.

Dynamo puts the traced answers of `stride()` and its like into the program. So a program with such a departure is traced
again through `corrected`, and is then told the truth. One that cannot be traced again has been misled.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate, map_arg

from stridewise_decomp._torch import is_higher_order, is_in_transform, is_plain_fake
from stridewise_decomp.aliases import RESHAPE_IN_PLACE, written_by
from stridewise_decomp.calls import bodies_of, is_torchs_own, name_of, pass_through, storages_of, told
from stridewise_decomp.layouts import Order
from stridewise_decomp.orders import NORMS_WITH_STATISTICS, EagerOrder, eager_order_of, fits, in_order, order_of
from stridewise_decomp.transforms import has_transform, in_eager_layouts, run_in_eager_layouts

_CHANGE_STRIDES_IN_PLACE = {*RESHAPE_IN_PLACE, "as_strided_", "set_", "resize_"}
_NEVER_COPY = {"view", "view_as", "_unsafe_view", "view_as_complex"}
_NEED_ONE_LAYOUT = {"cond", "while_loop", "scan"}

# Keys of a node's `meta`
_DEPARTS = "departs_from_eager"
_CORRECTION = "corrected_order"
_CORRECTED_BENEATH = "corrected_beneath_a_transform"


def has_departure(module: GraphModule) -> bool:
    return any(_departs(maker) for part in _parts(module) for maker in _makers(part))


def may_have_been_misled(module: GraphModule) -> bool:
    """A transform hides which operators ran, and a change of strides in place what the program was told before."""
    names = (name_of(node) for part in _parts(module) for node in part.graph.nodes)
    is_hidden = any(map(has_transform, _parts(module))) or not _CHANGE_STRIDES_IN_PLACE.isdisjoint(names)
    return is_hidden or has_departure(module)


def corrected(traced: Node | GraphModule, run: Callable[[], Any]) -> Any:
    """The fake result of a call that is being traced, or the results of a traced body, in eager's layout."""
    if is_in_transform():
        result, has_corrected = in_eager_layouts(run)
        if has_corrected:
            traced.meta[_CORRECTED_BENEATH] = True
        return result
    if isinstance(traced, GraphModule):
        return _as_the_body_told(traced, run()) if corrected_calls(traced) else run()
    return _in_eager_order(traced, run())


def corrected_calls(module: GraphModule) -> list[Node]:
    return [node for part in _parts(module) for node in part.graph.nodes if _is_corrected(node)]


def views_after_a_departure(module: GraphModule) -> set[Node]:
    """Dynamo first traces a piece by its own fake kernels, and might refuse these."""
    first = min([*filter(_is_corrected, module.graph.nodes), *filter(_departs, _makers(module))], default=None)
    return {node for node in module.graph.nodes if first is not None and node > first and name_of(node) in _NEVER_COPY}


def settle_strides(module: GraphModule) -> None:
    """Give results eager's layout when AOTAutograd traces them, which it does by the same fake kernels."""
    counts = {part: len(part.graph.nodes) for part in _parts(module)}
    for part in counts:
        _settle(part)
    for part in counts:
        _settle_results_of_subgraphs(part)
    for part, count in counts.items():
        beneath = [node for node in part.graph.nodes if node.meta.pop(_CORRECTED_BENEATH, False)]
        for call in beneath:
            run_in_eager_layouts(call)
        if beneath or len(part.graph.nodes) > count:
            part.recompile()


def _is_corrected(call: Node) -> bool:
    return _CORRECTION in call.meta or _CORRECTED_BENEATH in call.meta


def _in_eager_order(call: Node, result: Any) -> Any:
    if name_of(call) in NORMS_WITH_STATISTICS and isinstance(result, tuple):
        return _in_eager_order(call, result[0]), *result[1:]
    if not is_plain_fake(result) or any(result.untyped_storage() in storages_of(x) for x in call.all_input_nodes):
        return result
    call.meta[_DEPARTS] = False
    if (order := _other_order(call, result)) is None:
        return result
    call.meta[_CORRECTION] = order
    return in_order(result, order)


def _as_the_body_told(body: GraphModule, results: Sequence[Any]) -> tuple[Any, ...]:
    returned: list[Any] = []
    map_aggregate(body.graph.output_node().args, returned.append)
    orders = (order_of(x) if is_plain_fake(x) else None for x in map(told, returned))
    return tuple(in_order(x, order) if order and is_plain_fake(x) else x for x, order in zip(results, orders))


def _departs(maker: Node) -> bool:
    """Whether eager gives its result another order than the program was told, for the same operands."""
    if _DEPARTS not in (call := _call_of(maker)).meta:
        call.meta[_DEPARTS] = _other_order(call, told(maker)) is not None
    return bool(call.meta[_DEPARTS])


def _call_of(maker: Node) -> Node:
    source = maker.args[0] if name_of(maker) == "getitem" and maker.args[1] == 0 else None
    return source if isinstance(source, Node) and name_of(source) in NORMS_WITH_STATISTICS else maker


def _other_order(call: Node, result: Tensor) -> Order | None:
    """Eager's, unless the result has it."""
    if order_of(result) is None or (eager_order := eager_order_of(call, result)) is None:
        return None
    order = eager_order(result, *map_arg((call.args, call.kwargs), told))
    return None if fits(result, order) else order


def _parts(module: GraphModule) -> list[GraphModule]:
    return [part for part in module.modules() if isinstance(part, GraphModule)]


def _makers(module: GraphModule) -> Iterator[Node]:
    """The calls that give a plain tensor in new memory. One of several results is made where it is taken."""
    seen: set[object] = set()
    for node in module.graph.nodes:
        if is_plain_fake(value := told(node)) and value.untyped_storage() not in seen:
            seen.add(value.untyped_storage())
            if node.op in ("call_function", "call_method"):
                yield node


def _settle(module: GraphModule) -> None:
    nodes, makers = list(module.graph.nodes), set(_makers(module))
    written = {storage for node in nodes for x in written_by(node) for storage in storages_of(x)}
    addressed = _addressed_memory(module)
    is_misled = False  # once one result departs from what was told, so may all that follow
    for node in nodes:
        if is_misled and name_of(node) in ("view", "view_as") and written.isdisjoint(storages_of(node)):
            _view_or_copy(node)
        elif is_misled and _is_as_strided(node) and is_plain_fake(told(source := node.all_input_nodes[0])):
            with module.graph.inserting_before(node):
                module.graph.call_function(_refuse_another_order, (source, order_of(told(source))))
        if node not in makers or (order := order_of(value := told(node))) is None:
            continue
        call, is_misled = _call_of(node), is_misled or _departs(node)
        if is_misled and (eager_order := eager_order_of(call, value)):
            node = pass_through(node, _laying_out(eager_order), call.args, call.kwargs)
        if _CORRECTION in call.meta or value.untyped_storage() in addressed:
            pass_through(node, in_order, call.meta.get(_CORRECTION, order))


def _settle_results_of_subgraphs(module: GraphModule) -> None:
    """They get the layout that the program was told, on which the branches of a `cond` and a loop's turns agree."""
    moved = _moved_memory(module)
    for maker in [maker for maker in _makers(module) if moved.isdisjoint(storages_of(maker))]:
        if any(is_higher_order(x.target) for x in maker.all_input_nodes) and (order := order_of(told(maker))):
            pass_through(maker, in_order, order)
    for call in module.graph.nodes:
        if is_higher_order(call.target) and name_of(call) in _NEED_ONE_LAYOUT:
            for body in bodies_of(call):
                _return_like(body, told(call))


def _return_like(body: GraphModule, examples: Any) -> None:
    output = body.graph.output_node()
    if isinstance(results := output.args[0], list | tuple) and isinstance(examples, list | tuple):
        conformed = list(results)
        with body.graph.inserting_before(output):
            for at, (result, example) in enumerate(zip(results, examples)):
                if is_plain_fake(told(result)) and is_plain_fake(example) and (order := order_of(example)):
                    conformed[at] = call = body.graph.call_function(in_order, (result, order))
                    call.meta["example_value"] = told(result)  # 2.11 reads it for a loop's gradient
        output.args = (type(results)(conformed),)


def _laying_out(eager_order: EagerOrder) -> Callable[..., Tensor]:
    def in_eager_order(result: Tensor, args: Any, kwargs: Any) -> Tensor:
        order = eager_order(result, args, kwargs)
        return result if order is None else in_order(result, order)

    return in_eager_order


def _addressed_memory(module: GraphModule) -> set[object]:
    """It gets the layout that was told, since its reader may have been given those strides."""
    nodes, is_misled = module.graph.nodes, has_departure(module)
    readers = (node for node in nodes if _sees_layout(node) and not (is_misled and _is_as_strided(node)))
    read = {storage for node in readers for x in node.all_input_nodes for storage in storages_of(x)}
    return read - _moved_memory(module)


def _moved_memory(module: GraphModule) -> set[object]:
    """Its fake value no longer has the layout in which it was made."""
    return {x for node in module.graph.nodes if name_of(node) in _CHANGE_STRIDES_IN_PLACE for x in storages_of(node)}


def _sees_layout(node: Node) -> bool:
    if is_higher_order(node.target):
        bodies = bodies_of(node)
        return not bodies or any(_sees_layout(inner) for body in bodies for inner in body.graph.nodes)
    is_operator = (getattr(node.target, "__module__", None) or "").startswith("torch._ops")
    return _is_as_strided(node) or (is_operator and not is_torchs_own(node))


def _is_as_strided(node: Node) -> bool:
    return node.op in ("call_function", "call_method") and "as_strided" in name_of(node)


def _view_or_copy(view: Node) -> None:
    """The program may have skipped a `contiguous()` on the word of `is_contiguous()`."""
    takes_dtype = any(isinstance(x, torch.dtype) for x in view.args)
    if is_torchs_own(view) and is_plain_fake(told(view)) and not takes_dtype and not view.kwargs:
        view.op, view.target = "call_method", name_of(view).replace("view", "reshape")


def _refuse_another_order(x: Tensor, order: Order | None) -> None:
    """Strides that were written out mean eager's layout, and those from `stride()` mean the traced one."""
    if not fits(x, order):
        raise NotImplementedError(
            "torch traced the operand of as_strided with other strides than eager gives it. "
            "Give it a layout first, as by clone(memory_format=torch.contiguous_format)"
        )
