"""A program with other sizes in place of some of its symbols."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from .attention import Attention
from .expr import Contraction, Listed, Load, Reduce, Scan, Weight, load
from .formula import Formula
from .index import Axis, Index, Symbol
from .kernel import Store
from .memory import Buffer, Handle, View
from .node import Node, walk
from .program import Bind, Program, Step


def with_sizes(program: Program, sizes: Mapping[Symbol, Index]) -> Program:
    """The program before scheduling, simplified. It takes the same inputs, and is right for those that agree.

    A size is another symbol, or a number that leaves no dynamic extent below 2.
    """
    done: dict[Any, Any] = dict(sizes)
    records: dict[int, Any] = {}  # by identity, which is what tells buffers apart

    def new(x: Any) -> Any:
        if isinstance(x, Node):
            for node in [] if x in done else walk([x], done.__contains__):
                if node not in done:
                    done[node] = rebuilt(node)
            return done[x]
        if type(x) in (list, tuple):
            return type(x)(map(new, x))
        if isinstance(x, dict):
            return {key: new(value) for key, value in x.items()}
        if isinstance(x, Program | Step | Store | Attention | Formula | Buffer | Handle) and id(x) not in records:
            records[id(x)] = copied(x)
        return records.get(id(x), x)

    def copied(record: Any) -> Any:
        if isinstance(record, Program):  # a body's symbols are its own, whatever their names
            return with_sizes(record, {x: size for x, size in sizes.items() if isinstance(size, Symbol)})
        return replace(record, **{field.name: new(getattr(record, field.name)) for field in fields(record)})

    def rebuilt(node: Any) -> Any:
        """Views and axes are no operands of the nodes that hold them, so `rebuild` would keep them."""
        if isinstance(node, Load):
            return load(new(node.source), new(node.indices), new(node.mask))
        if isinstance(node, Axis | View | Reduce | Scan | Weight | Listed | Contraction):
            return type(node)(*(new(getattr(node, field.name)) for field in fields(node)))
        return node.rebuild(new)

    def is_settled(step: Step) -> bool:
        return isinstance(step, Bind) and isinstance(new(step.variable), int)

    return Program(
        tuple(x if isinstance(new(x), int) else new(x) for x in program.inputs),
        tuple(new(step) for step in program.steps if not is_settled(step)),
        new(program.outputs),
        {new(variable): constant for variable, constant in program.constants.items()},
        sources=new(program.sources),
    )
