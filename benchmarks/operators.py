"""Time each operator that stridewise generates against eager, and list those that are much slower.

What torch.compile adds to any call, whatever its backend, is measured first and taken off our times.
"""

import argparse
import functools
import math
import re
import sys
import time
import warnings
from collections.abc import Callable, Iterator

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile
from torch.utils._pytree import tree_leaves
from tqdm import tqdm

from .operator_cases import FORMS, KINDS, build

SLOWEST = 1.25
ROUNDS, MOST_ROUNDS = 3, 12
SECONDS_PER_TURN = 0.004
PASSES = "forward", "training"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.operators", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", type=re.compile, help="time only the cases that hold this")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=list(FORMS), help="shapes, layouts and dtypes")
    parser.add_argument("--passes", nargs="+", choices=PASSES, default=PASSES, help="training is forward and backward")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--all", action="store_true", help="list the fast cases too")
    return parser.parse_args()


def step_of(function: Callable, arguments: list, trains: bool) -> Callable[[], object] | None:
    """One call, with its backward pass if it `trains`. None if it then has no gradient."""
    if not trains:
        return lambda: function(*arguments)
    leaves = [x.requires_grad_() for x in arguments if torch.is_tensor(x) and x.is_floating_point()]

    def results() -> list[torch.Tensor]:
        return [x for x in tree_leaves(function(*arguments)) if x.requires_grad]

    tangents = [torch.randn_like(x) for x in results()]
    return (lambda: torch.autograd.grad(results(), leaves, tangents, allow_unused=True)) if tangents else None


def host_seconds(step: Callable, count: int) -> float:
    begin = time.perf_counter()
    for _ in range(count):
        step()
    return (time.perf_counter() - begin) / count


def device_seconds(step: Callable, count: int) -> float:
    """The time in kernels and copies, without the gaps between them."""
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        host_seconds(step, count)
        torch.cuda.synchronize()
    return sum(e.time_range.elapsed_us() for e in trace.events() if e.device_type == DeviceType.CUDA) / count / 1e6


def race(steps: list[Callable], device: str, is_settled: Callable[[float, float], bool]) -> list[float]:
    """The least seconds of two steps, in turns. There are more rounds until that is settled, in case of noise."""
    clock = host_seconds if device == "cpu" else device_seconds
    counts = [math.ceil(SECONDS_PER_TURN / host_seconds(step, 2)) if device == "cpu" else 5 for step in steps]
    best = [math.inf, math.inf]
    for done in range(1, MOST_ROUNDS + 1):
        best = [min(least, clock(step, count)) for least, step, count in zip(best, steps, counts)]
        if done >= ROUNDS and is_settled(*best):
            break
    return best


def steps_of(case: str, form: str, trains: bool, device: str, **settings) -> list[Callable] | None:
    """Eager's step and a compiled one. None if eager has no kernel for the operands, or no gradient."""
    function, arguments = build(case, FORMS[form], device)
    try:
        if (eager := step_of(function, arguments, trains)) is None:
            return None
        eager()
    except RuntimeError as error:
        if re.search("not (yet )?implemented|not supported|must be contiguous", str(error)):
            return None
        raise
    torch._dynamo.reset()
    compiled = step_of(torch.compile(function, dynamic=False, **settings), arguments, trains)
    compiled()
    return [eager, compiled]


@functools.cache
def cost_of_a_call(form: str, trains: bool, device: str) -> float:
    """Around a large operator, which empties the caches, it is several times what it is around a small one."""
    if device != "cpu":
        return 0
    steps = steps_of("-x", form, trains, device, backend="aot_eager")
    eager, traced = race(steps, device, lambda *_: False)
    return max(traced - eager, 0)


def measure(case: str, form: str, trains: bool, device: str) -> tuple[float, float] | None:
    """Eager's seconds, and ours."""
    fixed = cost_of_a_call(form, trains, device)
    if not (steps := steps_of(case, form, trains, device, backend="stridewise", options={"cudagraphs": False})):
        return None
    eager, ours = race(steps, device, lambda eager, ours: ours - fixed <= SLOWEST * eager)
    return eager, max(ours - fixed, 0)


def chosen(arguments: argparse.Namespace) -> Iterator[tuple[str, str, str]]:
    cases = [case for kind in arguments.kinds for case in KINDS[kind] if arguments.pattern.search(case)]
    return ((case, form, name) for form in arguments.forms for case in cases for name in arguments.passes)


def main() -> None:
    arguments = parse_arguments()
    warnings.simplefilter("ignore")
    timed = slow = failed = 0
    for case, form, name in tqdm(list(chosen(arguments)), unit="case", disable=None):
        try:
            times = measure(case, form, name == "training", arguments.device)
        except Exception as error:  # one failure must not end a run of an hour
            failed += 1
            tqdm.write(f"failed  {form}, {name}: {case}: {error!r:.200}")
            continue
        if times:
            eager, ours = times
            is_slow = ours > SLOWEST * eager
            timed, slow = timed + 1, slow + is_slow
            if is_slow or arguments.all:
                tqdm.write(f"{ours / eager:6.2f} x {eager * 1e6:7.0f} µs  {form:13}  {name:8}  {case}")
    print(f"{slow} of {timed} take more than {SLOWEST} times as long as eager; {failed} failed")
    sys.exit(bool(slow or failed))


if __name__ == "__main__":
    main()
