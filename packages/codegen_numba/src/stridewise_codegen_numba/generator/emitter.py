"""Expressions to lines of Numba source, each placed in the outermost loop that has all its operands."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from stridewise_codegen_numba.generator.exactness import needs_no_rounding
from stridewise_codegen_numba.generator.printing import COMBINERS, INFIX, element, function_name, literal
from stridewise_codegen_numba.generator.unrolling import interleaved
from stridewise_ir import (
    Apply,
    Axis,
    Const,
    DType,
    Expr,
    FloorDiv,
    Index,
    IndexValue,
    Indirect,
    Load,
    Max,
    Min,
    Mod,
    Node,
    NonNegative,
    Op,
    Require,
    Scan,
    Store,
    Sum,
    format_polynomial,
    int64_terms,
    product,
    stride_along,
    terms,
    total,
    value_range,
    walk,
)

_LONGEST_INLINE = 56


@dataclass(frozen=True)
class Term:
    """The text of a value, and the depth of the outermost scope in which it can be computed."""

    text: str
    depth: int = 0
    compound: bool = False

    @property
    def operand(self) -> str:
        return f"({self.text})" if self.compound else self.text


@dataclass(frozen=True)
class Lanes:
    """`width` consecutive positions of `axis`, of which only the first `count` exist, if that is given."""

    axis: Axis
    width: int
    count: Term | None = None


@dataclass
class Scope:
    lines: list[str] = field(default_factory=list)
    known: dict[Any, Term] = field(default_factory=dict)


def call(function: str, *args: Term | str | int | None) -> Term:
    given = [arg for arg in args if arg is not None]
    depth = max((arg.depth for arg in given if isinstance(arg, Term)), default=0)
    return Term(f"{function}({', '.join(a.text if isinstance(a, Term) else str(a) for a in given)})", depth)


def infix(left: Term, symbol: str, right: Term) -> Term:
    return Term(f"{left.operand} {symbol} {right.operand}", max(left.depth, right.depth), compound=True)


def combined(op: Op, left: Term, right: Term) -> Term:
    return infix(left, INFIX[op], right) if op in INFIX else call(COMBINERS[op], left, right)


class Emitter:
    """The body of one function. A value that depends on the axis of `lanes` is a vector; others are scalars."""

    def __init__(self) -> None:
        self.scopes = [Scope()]
        self.lanes: Lanes | None = None
        self.parameters: dict[Any, Term] = {}
        """How to fetch each pointer and number, which happens at its first use."""
        self.stashed: dict[Any, Expr] = {}
        """Values that an earlier loop left in memory, and how to read each back."""
        self.streamed: set[Any] = set()
        """Pointers that are written past the caches."""
        self.carries: dict[Scan, Term] = {}
        self._numbers = itertools.count()
        self._guard: tuple[int, Collection[Node]] = 0, ()

    # Lines and scopes

    @property
    def depth(self) -> int:
        return len(self.scopes) - 1

    def line(self, text: str) -> None:
        self.scopes[-1].lines.append(text)

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        """An indented block. Whatever is hoisted out of it while it is open lands before its header."""
        self.scopes.append(Scope())
        yield
        lines = self.scopes.pop().lines
        if lines:
            self.scopes[-1].lines += [f"{header}:", *(f"    {line}" for line in lines)]

    @contextmanager
    def guarded(self, margin: Index, safe: Collection[Node]) -> Iterator[None]:
        """A block for where `margin >= 0`. Only the loads and checks that are `safe` elsewhere are hoisted out."""
        with self.block(f"if {self.index(margin).text} >= 0"):
            around, self._guard = self._guard, (self.depth, safe)
            yield
            self._guard = around

    @contextmanager
    def group(self) -> Iterator[None]:
        """A scope with no header, for an axis that has one position."""
        self.scopes.append(Scope())
        yield
        lines = self.scopes.pop().lines
        self.scopes[-1].lines += lines

    def variable(self, term: Term, prefix: str = "v", depth: int | None = None) -> Term:
        """Assign `term` to a new name, as far out as it can go, or else in the scope at `depth`."""
        name, depth = f"{prefix}{next(self._numbers)}", term.depth if depth is None else depth
        self.scopes[depth].lines.append(f"{name} = {term.text}")
        return Term(name, depth)

    def define(self, key: Any, term: Term) -> Term:
        self.scopes[term.depth].known[key] = term
        return term

    def _named(self, key: Any, term: Term, prefix: str = "v") -> Term:
        is_name = term.text.isidentifier() or term.text.isdigit()
        return self.define(key, term if is_name else self.variable(term, prefix))

    def _find(self, key: Any) -> Term | None:
        for scope in reversed(self.scopes):
            if key in scope.known:
                return scope.known[key]
        if key in self.parameters:
            return self._named(key, self.parameters[key], "p" if "pointer" in self.parameters[key].text else "n")
        return None

    def _known(self, key: Any) -> Term:
        term = self._find(key)
        if term is None:
            raise KeyError(f"{key} is used outside its loop")
        return term

    def varies(self, node: Any) -> bool:
        """Whether `node` differs from lane to lane."""
        return self.lanes is not None and isinstance(node, Node) and self.lanes.axis in node.axes

    @property
    def _vector(self) -> Lanes:
        assert self.lanes is not None
        return self.lanes

    # Values

    def values(self, roots: Sequence[Any]) -> list[Term]:
        """Emit expressions. One that is short, used once and not hoisted stays inside its user's line."""
        nodes = walk(roots, lambda node: node in self.stashed or self._find(node) is not None)
        needed = [node for node in nodes if self._find(node) is None and not isinstance(node, Sum)]
        uses = Counter(roots) + Counter(child for node in nodes for child in node.children)
        inline: dict[Node, Term] = {}

        def operands(*children: Any) -> list[Term]:
            found = [inline.get(child) or self._known(child) for child in children]
            deepest = max(term.depth for term in found)
            return [
                self._named(child, inline.pop(child))
                if child in inline and term.depth < deepest and not isinstance(child, Const)
                else term
                for child, term in zip(children, found, strict=True)
            ]

        for node in needed:
            term = self.value(self.stashed[node]) if node in self.stashed else self._compute(node, operands)
            if isinstance(node, Load | Require) and node not in self._guard[1]:
                term = replace(term, depth=max(term.depth, self._guard[0]))
            is_short = uses[node] == 1 and len(term.text) <= _LONGEST_INLINE
            if isinstance(node, Const) or (is_short and isinstance(node, Expr) and not isinstance(node, Scan)):
                inline[node] = term
            else:
                self._named(node, term)
        return [
            term if term.depth == self.depth or isinstance(root, Const) else self._named(root, term)
            for root in roots
            for term in [inline.get(root) or self._known(root)]
        ]

    def value(self, root: Expr) -> Term:
        return self.values([root])[0]

    def _compute(self, node: Node, operands: Any) -> Term:
        match node:
            case Const():
                return Term(literal(node.value, node.dtype, typed=True))
            case Apply():
                return self._apply(node, operands(*node.args))
            case Load():
                mask = None if node.mask is None else operands(node.mask)[0]
                return self._load(node, mask)
            case IndexValue():
                position = self._index_lanes(node.index) if self.varies(node) else self._polynomial(node.index)
                return call("cast", position, "int64")
            case NonNegative():
                return self._test(node.index)
            case Require():
                value, holds = operands(node.value, node.condition)
                count = self._vector.count if self.varies(node.condition) else None
                return call("require", value, holds, self._known("faults"), int(node.fault), count)
            case Scan():
                return self._scan(node, operands(node.body)[0])
            case Indirect():
                (value,) = operands(node.value)
                return call("cast", value, _index_type(node)) if self.varies(node) else call("item", value)
            case FloorDiv() | Mod() | Min() | Max():
                return self._index_atom(node)
        raise TypeError(f"no code for {node}")

    def _apply(self, node: Apply, args: list[Term]) -> Term:
        if node.op is Op.CAST and node.dtype is DType.BFLOAT16 and needs_no_rounding(node.args[0]):
            return call("upper_half", args[0])
        if node.op in (Op.CAST, Op.BITCAST):
            return call(node.op.label, args[0], element(node.dtype))
        data = node.args[1:] if node.op is Op.WHERE else node.args
        if not all(isinstance(arg, Const) for arg in data):
            # A bare number takes the type of its partner.
            args = [
                Term(literal(arg.value, arg.dtype)) if isinstance(arg, Const) else term
                for arg, term in zip(node.args, args, strict=True)
            ]
        if node.op in (Op.NEG, Op.NOT):
            return Term(f"{'-' if node.op is Op.NEG else '~'}{args[0].operand}", args[0].depth, compound=True)
        if node.op in INFIX:
            return infix(args[0], INFIX[node.op], args[1])
        if node.op in (Op.MINIMUM, Op.MAXIMUM) and isinstance(node.args[1], Const):
            args.reverse()
        return call(function_name(node.op, node.dtype), *args)

    def _scan(self, node: Scan, body: Term) -> Term:
        """Advance the carry, which may be of a wider type than the scan."""
        carry, here = self.carries[node], self.depth
        kind = element(node.dtype)
        if self.lanes is None or self.lanes.axis not in node.over:
            step = combined(node.op, carry, call("cast_like", body, carry))
            self.line(f"{carry.text} = {step.text}")
            return Term(call("cast", carry, kind).text, here)
        width = self.lanes.width
        local = self.variable(call("scan", call("splat", body, width), COMBINERS[node.op]), depth=here)
        result = self.variable(combined(node.op, call("cast", carry, kind), local), depth=here)
        step = combined(node.op, carry, call("cast_like", call("lane", local, width - 1), carry))
        self.line(f"{carry.text} = {step.text}")
        return result

    # Indices

    def index(self, index: Index) -> Term:
        """A plain integer. For an index that is affine along the lanes, that of the first lane."""
        self._emit_atoms(index)
        return self._polynomial(index)

    def _emit_atoms(self, index: Index) -> None:
        atoms = [atom for atoms, _ in terms(index) for atom in atoms if self._find(atom) is None]
        if atoms:
            self.values(atoms)

    def _polynomial(self, index: Index, kind: str | None = None) -> Term:
        """A polynomial whose atoms are known. With `kind`, the atoms that vary are vectors of that type."""
        parts = []
        wraps = kind is None and _may_wrap(index)
        for atoms, factor in int64_terms(index):
            factors = [self._atom(atom, kind) for atom in atoms]
            if wraps and factors:
                factors[0] = call("cast", factors[0], "int64")
            depth = max((f.depth for f in factors), default=len(self.scopes))
            parts.append((depth, [f.operand for f in factors], factor))
        parts.sort(key=lambda part: (part[0], part[2] < 0))  # what changes least comes first, for LLVM to hoist
        text = format_polynomial((texts, factor) for _, texts, factor in parts)
        depth = max((depth for depth, texts, _ in parts if texts), default=0)
        printed = Term(text, depth, compound=" " in text or text[0] == "-")
        return call("item", printed) if wraps else printed

    def _atom(self, atom: Any, kind: str | None) -> Term:
        term = self._known(atom)
        if kind is None or not self.varies(atom):
            return term
        if isinstance(atom, Axis):
            positions = infix(call("iota", kind, self._vector.width), "+", term)
            return self._find((atom, kind)) or self._named((atom, kind), positions)
        return term if _index_type(atom) == kind else call("cast", term, kind)

    def _index_lanes(self, index: Index) -> Term:
        return self._polynomial(index, _index_type(index))

    def _index_atom(self, node: FloorDiv | Mod | Min | Max) -> Term:
        kind = _index_type(node) if self.varies(node) else None
        left, right = self._polynomial(node.left, kind), self._polynomial(node.right, kind)
        if isinstance(node, Min | Max):
            return call("minimum" if isinstance(node, Min) else "maximum", left, right)
        if not isinstance(node.right, int):
            right = call("maximum", right, 1)  # it may be hoisted out of the loop that makes it positive
        return infix(left, "//" if isinstance(node, FloorDiv) else "%", right)

    def _test(self, index: Index) -> Term:
        if not self.varies(index):
            return infix(self._polynomial(index), ">=", Term("0"))
        stride = stride_along(index, self._vector.axis)
        if not isinstance(stride, int):
            return infix(self._index_lanes(index), ">=", Term("0"))
        # Dividing once, for the first lane, spares a comparison of 64-bit vectors.
        first = self._polynomial(index if stride < 0 else -1 - index)
        steps = first if abs(stride) == 1 else infix(first, "//", Term(str(abs(stride))))
        leading = call("first_lanes", infix(steps, "+", Term("1")), self._vector.width)
        return leading if stride < 0 else Term(f"~{leading.text}", leading.depth, compound=True)

    # Memory

    def place(self, pointer: Any, address: Index) -> Term:
        """A pointer to `address`. The part of the sum that the innermost loop leaves alone is hoisted."""
        self._emit_atoms(address)
        base = self._known(pointer)
        depths = {atoms: max((self._known(a).depth for a in atoms), default=0) for atoms, _ in terms(address)}
        deepest = max(depths.values(), default=0)
        steady = total(product([n, *a]) for a, n in terms(address) if a and depths[a] < deepest)
        if steady != 0:
            key = pointer, steady
            base = self._find(key) or self._named(key, infix(base, "+", self._polynomial(steady)), "row")
        return base if address == steady else infix(base, "+", self._polynomial(address - steady))

    def _mask(self, mask: Term | None) -> Term | None:
        """The mask of a vector access: its own, and the end of the axis."""
        count = self._vector.count
        if mask is None or count is None:
            return mask or count
        return infix(mask, "&", call("first_lanes", count, self._vector.width))

    def _scattered(self, pointer: Any, address: Index) -> tuple[Term, Term]:
        """A pointer, and a vector of offsets from it."""
        offsets = total(product([n, *a]) for a, n in terms(address) if any(map(self.varies, a)))
        return self.place(pointer, address - offsets), self._index_lanes(offsets)

    def _load(self, node: Load, mask: Term | None) -> Term:
        address = node.address
        if not self.varies(node):
            return call("load", self.place(node.source, address), mask and 1, mask)
        width, mask = self._vector.width, self._mask(mask)
        stride = stride_along(address, self._vector.axis)
        if stride is None:
            return call("gather", *self._scattered(node.source, address), mask)
        place = self.place(node.source, address)
        if stride == 0:
            return call("splat", call("load", place, 1, call("any_lane", mask)), width)
        if stride == 1:
            return call("load", place, width, mask)
        return call("load_strided", place, self.index(stride), width, mask)

    def store(self, stores: Iterable[Store], others: Sequence[Expr] = ()) -> list[Term]:
        """Evaluate `others` and all that the stores need, and only then write. Returns the former."""
        stores = list(stores)
        roots = [*others, *(x for s in stores for x in (s.value, s.mask) if x is not None)]
        atoms = [atom for s in stores for atoms, _ in terms(s.address) for atom in atoms]
        found: dict[Any, Term] = dict(zip(roots + atoms, self.values(roots + atoms), strict=True))
        if len(stores) > 1 or (stores and others):
            found.update({root: self._named(root, found[root]) for root in dict.fromkeys(roots)})
        for group in interleaved(stores, self.lanes.axis) if self.lanes else ():
            stores = [store for store in stores if store not in group]
            self.line(self._store_interleaved(group[0], [found[store.value] for store in group]).text)
        for store in stores:
            self.line(self._store(store, found[store.value], found.get(store.mask)).text)
        return [found[root] for root in others]

    def _store_interleaved(self, first: Store, values: Sequence[Term]) -> Term:
        lanes = self._vector
        mixed = call("interleave", *(call("splat", value, lanes.width) for value in values))
        count = lanes.count and infix(lanes.count, "*", Term(str(len(values))))
        return call("store", self.place(first.target, first.address), mixed, count)

    def _store(self, store: Store, value: Term, mask: Term | None) -> Term:
        address = store.address
        if store.combine:
            value = combined(store.combine, self._load(Load(store.target, store.indices, store.mask), mask), value)
        if not any(map(self.varies, store.roots)):
            return call("store", self.place(store.target, address), value, mask)
        mask = self._mask(mask)
        if not self.varies(store.value):
            value = call("splat", value, self._vector.width)
        stride = stride_along(address, self._vector.axis)
        if stride is None:
            return call("scatter", *self._scattered(store.target, address), value, mask)
        place = self.place(store.target, address)
        if stride == 1 and mask is None and store.target in self.streamed:
            return call("stream", place, value)
        if stride == 1:
            return call("store", place, value, mask)
        return call("store_strided", place, self.index(stride), value, mask)


def _may_wrap(index: Index) -> bool:
    """Whether terms may be far larger than their sum, as in `(s - t) * (s - t)`. Plain integers must not wrap."""
    multiplies_sizes = any(sum(not atom.varies for atom in atoms) > 1 for atoms, _ in terms(index))
    return multiplies_sizes and any(factor < 0 and not all(a.varies for a in atoms) for atoms, factor in terms(index))


def _index_type(index: Index) -> str:
    """The narrower type if it holds the index, and for a division or an extreme its operands too."""
    parts = [index.left, index.right] if isinstance(index, FloorDiv | Mod | Min | Max) else [index]
    fits = all(-(2**30) < bound < 2**30 for part in parts for bound in value_range(part))
    fits = fits and all(abs(factor) < 2**30 for part in parts for _, factor in terms(part))
    return element(DType.INT32 if fits else DType.INT64)
