"""What the user can do about the largest costs."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from .findings import Advice, Findings, Graph, Line, Row
from .text import counted, format_seconds, headline

Tip: TypeAlias = tuple[str, str]
"""A finding and its remedy."""

_WORTH_SAYING = 0.05
"""Of the whole time."""
_NEAR_THE_LIMIT = 0.6
_SLOWER = 1.25
_BRIEF = 1e-4
"""Below this many seconds, the cost of a call outweighs the steps, and timings are mostly noise."""
_DRAWS_SEEDS = "aten.randint.low"
"""We add this call to a graph with random numbers, and the user cannot avoid it."""


def advise(found: Findings, options: Mapping[str, Any], is_needless_training: bool = False) -> tuple[Advice, ...]:
    """The costliest first, and then what has no time of its own."""
    costs: dict[Tip, dict[Line | None, float]] = defaultdict(lambda: defaultdict(float))
    for graph in found.graphs:
        for row in graph.rows:
            for tip in _tips(row, graph, options):
                costs[tip][row.lines[0] if row.lines else None] += (row.seconds or 0) * graph.calls
    timed = [Advice(*tip, sum(at.values()), max(at, key=at.__getitem__)) for tip, at in costs.items()]
    timed += _slower_lines(found)
    large = [advice for advice in timed if (advice.seconds or 0) > _WORTH_SAYING * found.seconds]
    return *sorted(large, key=lambda advice: -(advice.seconds or 0)), *_general(found, is_needless_training)


def _tips(row: Row, graph: Graph, options: Mapping[str, Any]) -> Iterator[Tip]:
    if row.unfrozen and options["freezing"]:
        yield (
            "Some parameters are not frozen, as happens to those in a mapped file.",
            "Give them memory of their own before you compile: `for p in model.parameters(): p.data = p.data.clone()`.",
        )
    elif row.unfrozen:
        yield "These steps pack or convert weights on every call.", 'Pass `options={"freezing": True}` to do that once.'
    if row.stored_scores:
        yield (
            f"Attention stores its scores, since {row.stored_scores}.",
            "Use `scaled_dot_product_attention` or `flex_attention`, and do not ask for the weights.",
        )
    elif row.operations or row.kind == "library":
        yield from _product_tips(row, graph)
    elif row.name == _DRAWS_SEEDS and not options["fallback_random"]:
        return
    elif row.kind == "aten":
        yield f"{row.name} is not fused, since {row.reason}.", _aten_remedy(row, options)
    elif (row.bandwidth_share or 0) >= _NEAR_THE_LIMIT:
        yield (
            "These kernels run about as fast as memory allows.",
            "Only fewer bytes help: use a narrower dtype, and return no tensor that you do not need.",
        )


def _product_tips(row: Row, graph: Graph) -> Iterator[Tip]:
    if row.peak_share is None:
        return
    if (row.bandwidth_share or 0) > max(row.peak_share, _NEAR_THE_LIMIT / 2):
        yield (
            "These products do little arithmetic for each byte, so memory bounds them.",
            "Give them a larger batch, or quantise their weights.",
        )
    elif row.peak_share >= _NEAR_THE_LIMIT:
        remedy = "Only less arithmetic helps, or a dtype that the device multiplies faster."
        if row.operand_type == "float64":
            remedy = "Use float32 if its precision will do."
        elif row.operand_type == "float32" and graph.device != "cpu":
            remedy = 'Use `torch.autocast`, or `torch.set_float32_matmul_precision("high")`.'
        yield f"These products run near the peak rate for {row.operand_type}.", remedy


def _aten_remedy(row: Row, options: Mapping[str, Any]) -> str:
    if row.ir:
        return "Its bodies are compiled, but nothing fuses across their edges. Move the work around it inside."
    if options["fallback_random"] and any(word in row.name for word in ("rand", "dropout", "bernoulli", "normal")):
        return "Leave `fallback_random` off, unless you need eager's random numbers."
    if row.name.startswith(("aten.", "torch.")):
        return "It takes eager's time. Try to say the same with operators that docs/operators.md lists as generated."
    return "If it is your own and is made of torch's operators, give it to `stridewise.register_decomposition`."


def _slower_lines(found: Findings) -> Iterator[Advice]:
    for total in found.by_line:
        if total.line and total.eager_seconds and total.seconds > _SLOWER * total.eager_seconds + _BRIEF:
            yield Advice(
                f"This line takes {format_seconds(total.eager_seconds)} in eager, which is faster.",
                "Please report it. Meanwhile `torch.compiler.disable` keeps a function out of the graph.",
                total.seconds,
                total.line,
            )


def _general(found: Findings, is_needless_training: bool) -> Iterator[Advice]:
    if not found.graphs:
        yield Advice(
            "Dynamo gave the backend no graph.",
            "See whether the function computes with tensors, and whether `torch.compiler.disable` covers it.",
        )
    if is_needless_training:
        yield Advice(
            "The module is in eval mode, but its graphs save tensors for a backward pass.",
            "Call it under `torch.no_grad()`.",
        )
    if found.breaks:
        yield Advice(
            f"The function has {counted(len(found.breaks), 'graph break')}. Nothing fuses across one, and the Python "
            "between graphs is not in these times.",
            "Move prints, `.item()` and branches on tensors out of it, or use `torch.where` or `torch.cond`. "
            "`fullgraph=True` makes a break an error.",
            line=found.breaks[0].line,
        )
    for recompile in found.recompiles:
        yield Advice(
            f"{recompile.line.code} was compiled again, since this guard failed: {headline(recompile.reasons[0])}.",
            "Pass numbers that change as tensors, and sizes that change through `torch._dynamo.mark_dynamic`. "
            "Past Dynamo's limit of recompiles, a function runs in eager.",
            line=recompile.line,
        )
    if 0 < found.seconds < _BRIEF:
        yield Advice(
            "The steps are so short that calling a compiled function may cost as much.",
            "Compile a larger part of the program, or give it a larger batch.",
        )
