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


def race(steps: list[Callable], device: str, fixed: float) -> tuple[float, float]:
    """The least seconds of eager's step, and of ours less `fixed`. A loss gets more rounds, in case it was noise."""
    clock = host_seconds if device == "cpu" else device_seconds
    counts = [math.ceil(SECONDS_PER_TURN / host_seconds(step, 2)) if device == "cpu" else 5 for step in steps]
    eager = ours = math.inf
    for done in range(1, MOST_ROUNDS + 1):
        eager, ours = min(eager, clock(steps[0], counts[0])), min(ours, max(clock(steps[1], counts[1]) - fixed, 0))
        if done >= ROUNDS and ours <= SLOWEST * eager:
            break
    return eager, ours


def steps_of(case: str, form: str, trains: bool, device: str) -> list[Callable] | None:
    """Eager's step and ours. None if eager has no kernel for the operands, or no gradient."""
    function, arguments = build(case, FORMS[form], device)
    try:
        if (eager := step_of(function, arguments, trains)) is None:
            return None
        eager()
    except RuntimeError as error:
        if re.search("not (yet )?implemented|not supported|must be contiguous|view size is not", str(error)):
            return None
        raise
    torch._dynamo.reset()
    compiled = torch.compile(function, backend="stridewise", dynamic=False, options={"cudagraphs": False})
    ours = step_of(compiled, arguments, trains)
    ours()
    return [eager, ours]


@functools.cache
def cost_of_a_call(trains: bool) -> float:
    """What tracing alone adds to a tiny operator on a CPU, once a large one has emptied the caches."""
    large = torch.ones(2**21)

    def cold_seconds(function: Callable) -> float:
        step, times = step_of(function, [torch.ones(2)], trains), []
        for _ in range(50):
            large.neg_()
            times.append(host_seconds(step, 1))
        return min(times)

    traced = torch.compile(lambda x: -x, backend="aot_eager" if trains else "eager")
    return cold_seconds(traced) - cold_seconds(lambda x: -x)


def measure(case: str, form: str, trains: bool, device: str) -> tuple[float, float] | None:
    """Eager's seconds, and ours."""
    fixed = cost_of_a_call(trains) if device == "cpu" else 0
    steps = steps_of(case, form, trains, device)
    return race(steps, device, fixed) if steps else None


def chosen(arguments: argparse.Namespace) -> Iterator[tuple[str, str, str]]:
    cases = [case for kind in arguments.kinds for case in KINDS[kind] if arguments.pattern.search(case)]
    return ((case, form, name) for form in arguments.forms for case in cases for name in arguments.passes)


def main() -> None:
    arguments = parse_arguments()
    warnings.simplefilter("ignore")
    timed = slow = failed = 0
    if arguments.device == "cpu":
        print("Taken off:", ", ".join(f"{cost_of_a_call(name == 'training') * 1e6:.0f} µs {name}" for name in PASSES))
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
