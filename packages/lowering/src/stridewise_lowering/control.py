"""Branches, loops and repeated regions become steps that hold their lowered bodies."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from torch.fx import GraphModule
from torch.fx import Node as GraphNode

from stridewise_ir import (
    Bind,
    Branch,
    Buffer,
    Call,
    Control,
    DType,
    ForEach,
    Formula,
    Handle,
    HostOp,
    Invoke,
    Program,
    Scalar,
    View,
    While,
)

from .calls import call
from .draft import Draft
from .registry import Unsupported
from .tensors import owners

CONTROL_FLOW = {"cond", "while_loop", "while_loop_stack_output", "scan", "map_impl", "invoke_subgraph"}


def lower_control(
    draft: Draft, node: GraphNode, name: str, args: tuple[Any, ...], body_of: Callable[[GraphModule], Program]
) -> Any:
    traced = node.meta["val"]
    bodies = tuple(body_of(x) for x in args if isinstance(x, GraphModule))
    if not isinstance(traced, list | tuple) or any(isinstance(x, list | tuple | dict) for x in traced):
        raise Unsupported("its results are not a flat list")
    if any(body.written_inputs for body in bodies):
        raise Unsupported("its body writes to an operand")
    kind: type[Control]
    operands: Sequence[Any]
    fields: dict[str, Any] = {}
    if name == "invoke_subgraph":
        kind, operands = Invoke, args[2:]
    elif name == "cond":
        kind, operands = Branch, [draft.scalar(f"{node.name}_test", DType.INT64, _truth(args[0])), *args[3]]
    elif name.startswith("while_loop"):
        kind, operands, bodies = While, [*args[2], *args[3]], (_giving_a_number(bodies[0]), bodies[1])
        fields = {"carried": len(args[2]), "stacks": name == "while_loop_stack_output"}
    else:
        carried, sliced, others = args[1:4] if name == "scan" else ((), *args[1:3])
        kind, operands = ForEach, [*carried, *sliced, *others]
        fields = {"carried": len(carried), "sliced": len(sliced)}
        stacked = [x for x in traced[len(carried) :] if x is not None]
        if not sliced or node.meta.get("unbacked_bindings") or not all(map(draft.can_address, stacked)):
            raise Unsupported("its stacked results cannot be allocated in advance")
    turn = bodies[-1]
    if any(_broadcasts(x) - _broadcasts(y) for x, y in zip(turn.inputs[: fields.get("carried", 0)], turn.outputs)):
        raise Unsupported("its body was traced for a broadcast carry, but gives another")
    facts = {"effect": True, "retains": True, "reason": "it runs a compiled subgraph"}
    return call(draft, node, name, operands, traced, owners(operands), kind=kind, bodies=bodies, **fields, **facts)


def _truth(value: Any) -> Formula:
    return HostOp.BOOL(HostOp.ITEM(value) if isinstance(value, View | Handle) else value)


def _giving_a_number(test: Program) -> Program:
    goes_on = Scalar("loop_goes_on", DType.INT64)
    return replace(test, steps=(*test.steps, Bind(goes_on, _truth(test.outputs[0]))), outputs=(goes_on,))


def _broadcasts(x: Any) -> set[int]:
    """The dimensions along which all elements are one."""
    layout = zip(x.shape, x.strides) if isinstance(x, Buffer | View) else ()
    return {dim for dim, (n, stride) in enumerate(layout) if stride == 0 and n not in (0, 1)}


def delegating(body: Program, function: Callable[[list[Any]], Sequence[Any]]) -> Program:
    """A body that hands its inputs, with the strides that `body` declares, to somebody's compiled `function`."""
    handle, results = Handle("compiled_body"), [Handle(f"compiled_result_{n}") for n in range(len(body.outputs))]
    inputs = [x.whole if isinstance(x, Buffer) else x for x in body.inputs]
    sizes = takewhile(lambda step: isinstance(step, Bind), body.steps)
    run = Call(handle, (inputs,), results=results, effect=True, retains=True, reason="it runs a compiled subgraph")
    return replace(body, steps=(*sizes, run), outputs=tuple(results), constants={handle: function})
