"""Every stage as short text. The text of a kernel is complete: kernels that print alike are equal."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from .control import Branch, Control, ForEach, While, bodies_in
from .expr import (
    AnchorValue,
    Apply,
    Const,
    Contraction,
    IndexValue,
    Listed,
    Load,
    NonNegative,
    Reduce,
    Require,
    Scalar,
    Scan,
    Weight,
)
from .index import Axis, FloorDiv, Index, Indirect, Max, Min, Mod, Sum, Symbol, value_range
from .kernel import Kernel, Store, Tile, roots_of
from .memory import Buffer, Pointer, View
from .node import Node, printed, walk
from .ops import Op
from .program import Assert, Attend, Bind, Call, Compute, Free, Launch, Product, Program, Sort, Step, leaves
from .shapes import dense_strides

_INFIX = {
    Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.DIV: "/", Op.AND: "&", Op.OR: "|", Op.XOR: "^",
    Op.LT: "<", Op.LE: "<=", Op.EQ: "==", Op.NE: "!=",
}  # fmt: skip
_LONGEST_INLINE = 60


@printed.register(Node)
def format_node(root: Node) -> str:
    lines: list[str] = []
    text = _name_shared([root], lines)
    return "; ".join([*lines, text(root)])


def format_polynomial(terms: Iterable[tuple[Sequence[str], int]], times: str = " * ") -> str:
    """A sum, in the order given. Each term is the texts of its atoms, and its factor."""
    text = ""
    for atoms, factor in terms:
        factors = atoms if atoms and abs(factor) == 1 else [str(abs(factor)), *atoms]
        plus, minus = (" + ", " - ") if text else ("", "-")
        text += (minus if factor < 0 else plus) + times.join(factors)
    return text or "0"


def python_arithmetic(size: Node, operand: Callable[[Index], str]) -> str:
    """The last operation of a compound size, as Python. `operand` gives names, numbers or text in brackets."""
    match size:
        case Sum():
            return format_polynomial(([*map(operand, atoms)], n) for atoms, n in size.terms)
        case Min() | Max():
            return f"{type(size).__name__.lower()}({operand(size.left)}, {operand(size.right)})"
        case FloorDiv() | Mod():
            # A divisor is zero only where there is nothing to address.
            divisor = operand(size.right) if value_range(size.right)[0] > 0 else f"({operand(size.right)} or 1)"
            return f"{operand(size.left)} {'%' if isinstance(size, Mod) else '//'} {divisor}"
    raise TypeError(f"the host cannot compute {size}")


def _name_shared(roots: list[Any], lines: list[str]) -> Callable[[Any], str]:
    """Append a line for each value that is shared or long, and return how to print any node."""
    nodes = walk(roots)
    uses = Counter(child for node in nodes for child in node.children) + Counter(roots)
    texts: dict[Node, str] = {}
    compound: set[Node] = set()

    def text(node: Any) -> str:
        return texts[node] if isinstance(node, Node) else str(node)

    def operand(node: Any) -> str:
        return f"({texts[node]})" if node in compound else text(node)

    for node in nodes:
        whole = _print(node, text, operand)
        shared = uses[node] > 1 and isinstance(node, Apply | Load | Require)
        if (
            shared
            or isinstance(node, Reduce | Scan | Weight | Contraction | Listed)
            or (len(whole) > _LONGEST_INLINE and node not in roots)
        ):
            texts[node] = f"v{len(lines)}"
            lines.append(f"{texts[node]} = {whole}")
        else:
            texts[node] = whole
            if isinstance(node, Sum | FloorDiv | Mod | NonNegative) or getattr(node, "op", None) in _INFIX:
                compound.add(node)
    return text


def _print(node: Node, text: Callable[[Any], str], operand: Callable[[Any], str]) -> str:
    match node:
        case Symbol() | Scalar():
            return node.name
        case Axis():
            return f"i{node.number}"
        case Pointer():
            return f"p{node.number}"
        case View():
            if node is node.buffer.whole:
                return node.buffer.name
            dtype = "" if node.dtype is node.buffer.dtype else f", {node.dtype}"
            return f"{node.buffer}.view({list(node.shape)}, {list(node.strides)}, {node.offset}{dtype})"
        case Sum():
            return format_polynomial((([*map(operand, atoms)], n) for atoms, n in node.terms), "*")
        case FloorDiv() | Mod():
            return f"{operand(node.left)} {'%' if isinstance(node, Mod) else '//'} {operand(node.right)}"
        case Min() | Max():
            return f"{type(node).__name__.lower()}({text(node.left)}, {text(node.right)})"
        case Indirect():
            return f"index({text(node.value)}, {text(node.bound)})"
        case Const():
            return node.text if node.dtype.value in ("bool", "int64", "float32") else f"{node.dtype}({node.text})"
        case IndexValue():
            return f"int64({text(node.index)})"
        case NonNegative():
            return f"{text(node.index)} >= 0"
        case Load():
            return _access(node.source, node.indices, node.mask, text)
        case Apply() if node.op in _INFIX:
            return f"{operand(node.args[0])} {_INFIX[node.op]} {operand(node.args[1])}"
        case Apply():
            name = {Op.CAST: f"{node.dtype}", Op.BITCAST: f"as_{node.dtype}"}.get(node.op, node.op.label)
            return f"{name}({', '.join(map(text, node.args))})"
        case Require():
            return f"require({text(node.value)}, {text(node.condition)}, {node.fault.name})"
        case Reduce() | Scan() | Weight():
            return f"{type(node).__name__.lower()} {node.op.label} {_ranges(node.over)}: {text(node.body)}"
        case Contraction():
            return f"contract {node.dtype} {_ranges(node.over)}: {operand(node.left)} * {operand(node.right)}"
        case Listed():
            place = f"{text(node.position)} in blocks of {node.side} by {node.size}"
            return f"listed {_ranges(node.over)}: {place}, among {text(node.count)} of {text(node.entry)}"
        case AnchorValue():
            return "anchor"
    raise TypeError(f"no text for {type(node).__name__}")


def _access(source: Node, indices: Iterable[Any], mask: Any, text: Callable[[Any], str]) -> str:
    return f"{source}[{', '.join(map(text, indices))}{'' if mask is None else f' if {text(mask)}'}]"


def _ranges(axes: Iterable[Axis]) -> str:
    return ", ".join(f"{axis} < {axis.extent}" for axis in axes)


def _body(stores: Iterable[Store]) -> list[str]:
    lines: list[str] = []
    text = _name_shared(roots_of(stores), lines)
    for store in stores:
        sign = f"{store.combine.label}=" if store.combine else "="
        place = _access(store.target, store.indices, store.mask, text)
        lines.append(f"{'scatter ' if store.scatters else ''}{place} {sign} {text(store.value)}")
    return lines


def _loops(outer: Iterable[Axis], inner: tuple[Axis, ...]) -> str:
    return f"for {_ranges(outer) or 'once'}" + (f"; inner {_ranges(inner)}" if inner else "")


def _declare(value: Any) -> str:
    match value:
        case Buffer():
            strides = "" if value.strides == dense_strides(value.shape) else f" strides {list(value.strides)}"
            device = "" if value.device == "cpu" else f" on {value.device}"
            return f"{value}: {value.dtype}{list(value.shape)}{strides}{device}"
        case Symbol():
            low, high = ("" if bound is None else bound for bound in (value.low, value.high))
            return f"{value}: {low}..{high} ~{value.hint}"
        case Pointer() | Scalar():
            return f"{value}: {value.dtype}"
        case Tile():
            layout = f"blocks of {value.block}" if value.block else f"strides {list(value.strides)}"
            return f"{value.pointer}{list(value.shape)} {layout}"
    return "_" if value is None else str(value)


@printed.register(Kernel)
def format_kernel(kernel: Kernel, name: str = "kernel") -> str:
    parameters = ", ".join(map(_declare, kernel.pointers + kernel.numbers))
    lines = [f"{'batched ' if kernel.batched else ''}{name}({parameters}):"]
    if anchor := kernel.head:
        lines.append(f"  anchor = {anchor.form} of {', '.join(map(_declare, anchor.operands))}")
    loops = _loops(kernel.outer, kernel.inner)
    loops += "" if kernel.serial is None else f"; serial {_ranges([kernel.serial])}"
    loops += "" if kernel.limit is None else f"; limit {kernel.limit}"
    body = ["p1 = order of p0"] if kernel.sorts else _body(kernel.stores)
    return "\n".join([*lines, f"  {loops}:", *(f"    {line}" for line in body)])


def _step(step: Step, names: Mapping[Kernel | Program, str]) -> str:
    match step:
        case Compute():
            head, body = f"{_loops(step.axes, step.inner)}:", _body([step.store])
            return f"{head} {body[0]}" if len(body) == 1 else "\n  ".join([head, *body])
        case Attend(attention=attention):
            return "\n  ".join([f"{_loops(attention.outer, attention.inner)}:", *_body(attention.stores)])
        case Sort():
            return f"{step.order} = order of {step.keys}"
        case Call():
            arguments = [*map(repr, step.args), *(f"{key}={value!r}" for key, value in step.kwargs.items())]
            results = "" if step.results is None else f"{', '.join(map(_declare, leaves(step.results)))} = "
            if isinstance(step, Control):
                return results + _control(step, [names[body] for body in step.bodies])
            return f"{results}{step.function}({', '.join(arguments)})"
        case Product():
            bias = "" if step.bias is None else f" + {step.bias}"
            bias += "" if step.scales == (1, 1) else f", scaled by {step.scales}"
            return f"{step.result} = {step.form} of {', '.join(map(str, step.operands))}{bias}"
        case Bind():
            return f"{step.variable} = {step.value}"
        case Assert():
            return f"assert {step.condition}"
        case Launch():
            rows = ("(" + ", ".join(str(_address(x)) for x in row) + ")" for row in step.rows)
            return names[step.kernel] + ", ".join(rows)
        case Free():
            return f"free {', '.join(map(str, step.values))}"
    raise TypeError(f"no text for {type(step).__name__}")


def _control(step: Control, bodies: list[str]) -> str:
    operands = f"({', '.join('_' if x is None else repr(x) for x in step.operands)})"
    match step:
        case Branch():
            return f"({bodies[0]} if {step.args[0]} else {bodies[1]}){operands}"
        case While():
            stacking = ", stacking" if step.stacks else ""
            return f"{bodies[1]}{operands} while {bodies[0]}, carrying {step.carried}{stacking}"
        case ForEach():
            return f"{bodies[0]}{operands} for each row of {step.sliced}, carrying {step.carried}"
    return bodies[0] + operands


def _address(argument: Any) -> Any:
    if not isinstance(argument, View):
        return argument
    return argument.buffer if argument.offset == 0 else f"{argument.buffer} + {argument.offset}"


@printed.register(Program)
def format_program(program: Program) -> str:
    bodies = {body: f"{role}_{number}" for number, (body, role) in enumerate(bodies_in(program).items())}
    programs = bodies | {program: "program"}
    launched = dict.fromkeys(step.kernel for x in programs for step in x.setup + x.steps if isinstance(step, Launch))
    kernels = {kernel: f"{kernel.name}_{number}" for number, kernel in enumerate(launched)}
    names: dict[Any, str] = {**kernels, **programs}
    texts = [format_kernel(kernel, name) for kernel, name in kernels.items()]
    return "\n\n".join([*texts, *(_function(x, names) for x in programs)])


def _function(program: Program, names: Mapping[Kernel | Program, str]) -> str:
    steps = program.setup + program.steps
    known = {*program.inputs, *program.constants}
    lines = []
    for number, step in enumerate(steps):
        results = list(leaves(step.results)) if isinstance(step, Call) else []
        fresh = [x for x in step.defines if isinstance(x, Buffer) and x not in known and x not in results]
        known.update(step.defines)
        text = [*map(_declare, fresh), *_step(step, names).splitlines()]
        lines += [f"  {'once: ' if number < len(program.setup) else ''}{line}" for line in text]
    head = f"{names[program]}({', '.join(map(_declare, program.inputs))}):"
    return "\n".join([head, *lines, f"  return {', '.join(map(repr, program.outputs))}"])
