"""Compile random programs, and compare each with eager. A seed always gives the same program."""

import argparse
import collections
import multiprocessing
import os
import random
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from tqdm import tqdm

from .worker import AGREED, FAILED, try_seed


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("--programs", type=int, default=500)
    parser.add_argument("--seed", type=int, default=random.randrange(10**9), help="the first seed; new by default")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--targets", nargs="+", help="by default, all that run on the device")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes side by side")
    parser.add_argument("--no-shrink", dest="shrink", action="store_false", help="show failures as found")
    arguments = parser.parse_args()
    targets = arguments.targets or {"cpu": ["interpreter", "numba", "triton"], "cuda": ["triton"]}[arguments.device]
    seeds = range(arguments.seed, arguments.seed + arguments.programs)
    print(f"seeds {seeds[0]} to {seeds[-1]} on {arguments.device}: {', '.join(targets)}", flush=True)
    pending, verdicts = collections.deque(seeds), []
    progress = tqdm(total=len(seeds), unit="program", mininterval=0.1 if sys.stderr.isatty() else 20)

    def work() -> None:
        """Feed one process, and replace it after a failure, which may have damaged it."""
        while pending:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                verdict = AGREED
                while pending and verdict != FAILED:
                    seed = pending.popleft()
                    try:
                        job = process.submit(try_seed, seed, arguments.device, targets, arguments.shrink)
                        verdict, report = job.result()
                    except BrokenProcessPool:
                        verdict, report = FAILED, "the process crashed or hung"
                    if report:
                        progress.write(f"\n=== seed {seed} {verdict}: {report}")
                    verdicts.append(verdict)
                    progress.update()

    with tempfile.TemporaryDirectory() as cache, ThreadPoolExecutor(arguments.jobs) as threads, progress:
        os.environ.update(STRIDEWISE_CACHE_DIR=cache, TRITON_CACHE_DIR=cache, OMP_WAIT_POLICY="passive")
        for thread in [threads.submit(work) for _ in range(arguments.jobs)]:
            thread.result()
    counts = collections.Counter({AGREED: 0, FAILED: 0})
    counts.update(verdicts)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.items()))
    sys.exit(bool(counts[FAILED]))


if __name__ == "__main__":
    main()
