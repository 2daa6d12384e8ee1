"""Time each operator that stridewise generates against eager, and list those that are much slower.

What torch.compile adds to any call, whatever its backend, is measured first and taken off our times.
"""

import argparse
import contextlib
import functools
import math
import multiprocessing
import re
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor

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
_SPAWN = multiprocessing.get_context("spawn")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.operators", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", type=re.compile, help="time only the cases that hold this")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=list(FORMS), help="shapes, layouts and dtypes")
    parser.add_argument("--passes", nargs="+", choices=PASSES, default=PASSES, help="training is forward and backward")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--jobs", type=int, default=1, help="how many cases compile side by side")
    parser.add_argument("--all", action="store_true", help="list the fast cases too")
    return parser.parse_args()


class Turns:
    """Processes compile side by side, and time one by one. A CPU is timed only while no other compiles."""

    def __init__(self, jobs: int) -> None:
        self._jobs, self._clock, self._cores = jobs, _SPAWN.Lock(), _SPAWN.Semaphore(jobs)

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        with self._clock:
            self._cores.acquire()
        try:
            yield
        finally:
            self._cores.release()

    @contextlib.contextmanager
    def timing(self, device: str) -> Iterator[None]:
        with self._clock, contextlib.ExitStack() as cores:
            for _ in range(self._jobs if device == "cpu" else 0):
                cores.enter_context(self._cores)
            yield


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


def device_seconds(step: Callable, count: int, turns: Turns) -> float:
    """The time in kernels and copies, without the gaps between them."""
    with profile(activities=[ProfilerActivity.CUDA]) as trace, turns.timing("cuda"):
        host_seconds(step, count)
        torch.cuda.synchronize()
    return sum(e.time_range.elapsed_us() for e in trace.events() if e.device_type == DeviceType.CUDA) / count / 1e6


def race(eagers: Callable[[], float], ours: Callable[[], float]) -> tuple[float, float]:
    """The least seconds that each clock gives. A loss gets more rounds, in case it was noise."""
    least = math.inf, math.inf
    for done in range(1, MOST_ROUNDS + 1):
        least = min(least[0], eagers()), min(least[1], ours())
        if done >= ROUNDS and least[1] <= SLOWEST * least[0]:
            break
    return least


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


def measure(case: str, form: str, trains: bool, device: str, fixed: float, turns: Turns) -> tuple[float, float] | None:
    """Eager's seconds, and ours less `fixed`."""
    with turns.compiling():
        if not (steps := steps_of(case, form, trains, device)):
            return None
    if device == "cuda":
        return race(*(functools.partial(device_seconds, step, 5, turns) for step in steps))
    with turns.timing(device):
        eager, ours = (functools.partial(host_seconds, step, calls_in_a_turn(step)) for step in steps)
        return race(eager, lambda: max(ours() - fixed, 0))


def calls_in_a_turn(step: Callable) -> int:
    return math.ceil(SECONDS_PER_TURN / host_seconds(step, 2))


_shared: list[Turns] = []  # in a worker


def _start_worker(turns: Turns) -> None:
    warnings.simplefilter("ignore")
    _shared.append(turns)


def _measure_in_worker(*what) -> tuple[float, float] | str | None:
    try:
        return measure(*what, *_shared)
    except Exception as error:  # one failure must not end a run of an hour
        return f"{error!r:.200}"
    finally:
        torch.cuda.empty_cache()


def chosen(arguments: argparse.Namespace) -> list[tuple[str, str, str]]:
    cases = [case for kind in arguments.kinds for case in KINDS[kind] if arguments.pattern.search(case)]
    return [(case, form, name) for form in arguments.forms for case in cases for name in arguments.passes]


def main() -> None:
    arguments = parse_arguments()
    device, fixed = arguments.device, dict.fromkeys(PASSES, 0.0)
    if device == "cpu":
        fixed = {name: cost_of_a_call(name == "training") for name in PASSES}
        print("Taken off:", ", ".join(f"{seconds * 1e6:.0f} µs {name}" for name, seconds in fixed.items()))
    timed = slow = failed = 0
    with ProcessPoolExecutor(arguments.jobs, _SPAWN, _start_worker, (Turns(arguments.jobs),)) as workers:
        coming = {
            (case, form, name): workers.submit(_measure_in_worker, case, form, name == "training", device, fixed[name])
            for case, form, name in chosen(arguments)
        }
        for (case, form, name), future in tqdm(coming.items(), unit="case", disable=None):
            if isinstance(times := future.result(), str):
                failed += 1
                tqdm.write(f"failed  {form}, {name}: {case}: {times}")
            elif times:
                eager, ours = times
                is_slow = ours > SLOWEST * eager
                timed, slow = timed + 1, slow + is_slow
                if is_slow or arguments.all:
                    tqdm.write(f"{ours / max(eager, 1e-9):6.2f} x {eager * 1e6:7.0f} µs  {form:13}  {name:8}  {case}")
    print(f"{slow} of {timed} take more than {SLOWEST} times as long as eager; {failed} failed")
    sys.exit(bool(slow or failed))


if __name__ == "__main__":
    main()
