"""Interned, immutable nodes, and the two walks that every pass is made of."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum
from functools import singledispatch
from typing import Any, ClassVar, TypeVar, cast
from weakref import WeakValueDictionary

_N = TypeVar("_N")
_NO_AXES: frozenset[Any] = frozenset()


class _Interning(type):
    _nodes: ClassVar[WeakValueDictionary[tuple[Any, ...], Any]] = WeakValueDictionary()

    def __call__(cls: type[_N], *fields: Any) -> _N:
        key = (cls, *fields)
        node = _Interning._nodes.get(key)
        if node is None:
            node = type.__call__(cls, *fields)
            node._settle(fields)
            node = _Interning._nodes.setdefault(key, node)
        return cast(_N, node)


class Node(metaclass=_Interning):
    """Equal nodes are one object, so `==` is identity and sharing is free. Fields are positional."""

    children: tuple[Node, ...]
    axes: frozenset[Any]
    """The loop axes that the value depends on."""
    digest: int
    """A hash of the structure that is the same in every process."""
    _fields: tuple[Any, ...]

    def _operands(self) -> Iterable[object]:
        return ()

    def _free_axes(self, below: frozenset[Any]) -> frozenset[Any]:
        return below

    def _ordered_by(self, fields: tuple[Any, ...]) -> tuple[Any, ...]:
        """The fields that go into the digest."""
        return fields

    def rebuild(self, new: Callable[[Any], Any]) -> Any:
        """This node, simplified, with `new(operand)` in place of each operand."""
        return self

    def _settle(self, fields: tuple[Any, ...]) -> None:
        children = tuple(x for x in self._operands() if isinstance(x, Node))
        below = _NO_AXES
        for child in children:
            if not child.axes <= below:
                below = below | child.axes if below else child.axes
        digest = _digest((type(self).__name__, *self._ordered_by(fields)))
        vars(self).update(_fields=fields, children=children, digest=digest)
        vars(self)["axes"] = self._free_axes(below)

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return type(self), self._fields

    def __bool__(self) -> bool:
        raise TypeError(f"the truth of {self} is not known while compiling")

    def __repr__(self) -> str:
        return printed(self)


@singledispatch
def printed(value: object) -> str:
    """The printer, which has to know every kind of node, registers itself here."""
    raise TypeError(f"no text for {type(value).__name__}")


def _digest(field: object) -> int:
    if isinstance(field, Node):
        return field.digest
    if isinstance(field, int):
        return field
    if isinstance(field, tuple):
        return hash(tuple(map(_digest, field)))
    name = field.name if isinstance(field, Enum) else field
    return zlib.crc32(name.encode()) if isinstance(name, str) else 0


def walk(roots: Iterable[object], stop: Callable[[Node], bool] | None = None) -> list[Node]:
    """Every node under `roots` once, operands first. Nodes that satisfy `stop` are listed but not entered."""
    order: list[Node] = []
    seen: set[Node] = set()
    pending = [(root, False) for root in reversed(list(roots)) if isinstance(root, Node)]
    while pending:
        node, entered = pending.pop()
        if entered:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            if not node.children or (stop and stop(node)):
                order.append(node)
            else:
                pending.append((node, True))
                pending.extend((child, False) for child in reversed(node.children))
    return order


def rewrite(
    roots: Sequence[Any],
    replace: Mapping[Any, Any] | None = None,
    rule: Callable[[Any], Any] | None = None,
) -> list[Any]:
    """Rebuild `roots` bottom-up: nodes in `replace` are swapped whole, and `rule` maps each other rebuilt node.

    Roots that are not nodes (plain integers, None) pass through.
    """
    replace = replace or {}
    done: dict[Any, Any] = {}

    def new(operand: Any) -> Any:
        return done.get(operand, operand)

    for node in walk(roots, replace.__contains__):
        if node in replace:
            result = replace[node]
        else:
            result = node.rebuild(new) if any(child in done for child in node.children) else node
            if rule and isinstance(result, Node):
                result = rule(result)
        if result is not node:
            done[node] = result
    return [new(root) for root in roots]


def substitute(root: Any, replace: Mapping[Any, Any]) -> Any:
    """`root` with all of `replace` applied at once."""
    changes = {old: new for old, new in replace.items() if old is not new}
    return rewrite([root], changes)[0] if changes else root
