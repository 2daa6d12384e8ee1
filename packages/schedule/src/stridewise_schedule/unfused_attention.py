"""For tools: finds attention that is not fused, and says why."""

from collections.abc import Mapping

from stridewise_ir import Attending, Compute, Product, Program, Target

from .attention import SOFTMAXES, fuse_attention, is_wanted
from .chains import Chain, is_matmul
from .products import decompose_calls
from .scores import is_worth_fusing
from .usage import Usage, prune


def stored_scores(program: Program, targets: Mapping[str, Target]) -> dict[str, str]:
    """For each node from the first matmul of such attention to its weights, why `schedule` stores the scores."""
    program = fuse_attention(prune(decompose_calls(program, targets)), targets)
    usage = Usage(program)
    reasons: dict[str, str] = {}
    for first in program.steps:
        chain = Chain.after(first, usage) if isinstance(first, Product) and is_matmul(first) else None
        if chain and any(origin.operator in SOFTMAXES for step in chain.links for origin in step.origins):
            reason = _reason(chain, usage, targets.get(chain.first.result.buffer.device_type))
            reasons |= {origin.node: reason for step in (first, *chain.links) for origin in step.origins}
    return reasons


def _reason(chain: Chain, usage: Usage, target: Target | None) -> str:
    scores = chain.first.result
    if not isinstance(target, Attending):
        return "the target generates no attention"
    if not is_worth_fusing(chain.first):
        return "they are fewer than the elements of their operands"
    is_saved = not usage.returned.isdisjoint(chain.buffers)
    if not is_wanted(chain.first, target, trains=is_saved):
        return f"the target leaves products of {scores.dtype} at this size to the library"
    if is_saved:
        return "the graph returns them or their softmax, or saves one for the backward pass"
    own = {origin.node for step in (*chain.links, *chain.products) for origin in step.origins}
    for step in (step for buffer in chain.buffers for step in usage.readers[buffer]):
        is_statistic = isinstance(step, Compute) and any(origin.operator in SOFTMAXES for origin in step.origins)
        if not is_statistic and (others := [origin for origin in step.origins if origin.node not in own]):
            return f"{others[0].operator} reads them too"
    return "the attention kernel cannot do the work between the two matmuls"
