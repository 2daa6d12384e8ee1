"""Runs entries of PyTorch's operator database (OpInfo) through stridewise, and compares them with eager.

An entry is *native* if ATen did none of the work, other than matrix products, convolutions and attention.
A sample is left out if it draws random numbers, or if torch cannot trace it for any backend.

Importing the database changes settings of the whole process, so tests run this file as a script.
"""

import argparse
import copy
import json
import random
import sys
import warnings
from collections import Counter

import torch
from torch.testing._internal import common_methods_invocations
from torch.utils._pytree import tree_leaves, tree_map_only
from tqdm import tqdm

from against_eager import TOLERANCES, work_left_to_aten

UNINITIALISED = ("empty", "new_empty", "resize_")


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help="entries, such as nn.functional.gelu (default: all)")
    parser.add_argument("--dtype", type=lambda name: getattr(torch, name), default="float32")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--samples", type=int, default=3, help="how many of each entry")
    parser.add_argument("--seed", type=int, default=0, help="picks the samples and their values")
    parser.add_argument("--grad", action="store_true", help="compare gradients too")
    parser.add_argument("--dynamic", action="store_true", help="compile for any size")
    parser.add_argument("--noncontiguous", action="store_true", help="give inputs gaps")
    parser.add_argument("--native", action="store_true", help="fail if ATen does some of an entry's work")
    parser.add_argument("--options", type=json.loads, help="torch.compile's options, as JSON")
    return parser.parse_args()


def tensors_of(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def evaluate(function, sample, dtype=None):
    """The results, the inputs afterwards and the gradients, from a copy of the sample."""

    def duplicate(x):
        twin = copy.deepcopy(x.detach(), copies)  # keeps strides, offsets and shared memory
        return (twin.to(dtype) if dtype and x.is_floating_point() else twin).requires_grad_(x.requires_grad)

    copies = {}
    args, kwargs = tree_map_only(torch.Tensor, duplicate, ((sample.input, *sample.args), sample.kwargs))
    result, inputs = function(*args, **kwargs), tensors_of((args, kwargs))
    seen = [leaf for leaf in tree_leaves(result) if leaf is not None] + inputs
    ends, starts = ([x for x in group if x.requires_grad] for group in (tensors_of(result), inputs))
    if ends and starts:
        tangents = [torch.arange(x.numel()).cos().view(x.shape).to(x.device, x.dtype) for x in ends]
        seen += torch.autograd.grad(ends, starts, tangents, materialize_grads=True)
    return seen


def assert_close(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        if isinstance(theirs, torch.Tensor):
            tolerance = max(TOLERANCES[dtype], 1e-7) if (dtype := theirs.dtype.to_real()) in TOLERANCES else 0
        else:
            tolerance = 1e-5 * isinstance(theirs, float | complex)
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance / 4, equal_nan=True)


def compare(operator, sample, backend, **settings):
    """Raise unless the backend agrees with eager. Returns the names of the ATen operators that it ran."""
    torch._dynamo.reset()
    compiled = torch.compile(lambda *a, **k: operator(*a, **k), backend=backend, fullgraph=True, **settings)
    actual, expected = evaluate(compiled, sample), evaluate(operator, sample)
    try:
        assert_close(actual, expected)
    except AssertionError:  # eager's own rounding may be the larger error
        precise = zip(evaluate(operator, sample, torch.float64), expected, strict=True)
        assert_close(actual, [x.to(like.dtype) if torch.is_tensor(like) else x for x, like in precise])
    return work_left_to_aten(lambda: evaluate(compiled, sample))


def is_repeatable(operator, sample, device):
    generators = torch if device == "cpu" else torch.get_device_module(device)
    before = generators.get_rng_state()
    try:
        evaluate(operator, sample)
    except Exception:  # the database has samples that eager refuses on some machines
        return False
    return torch.equal(before, generators.get_rng_state())


def is_traceable(operator, sample, dynamic):
    try:
        compare(operator, sample, "aot_eager", dynamic=dynamic)
    except Exception:
        return False
    return True


def judge(entry, arguments):
    """A verdict, and its details."""
    torch.manual_seed(arguments.seed)
    random.seed(arguments.seed)
    samples = list(entry.sample_inputs_func(entry, arguments.device, arguments.dtype, arguments.grad))
    random.shuffle(samples)
    samples.sort(key=lambda sample: any(x.numel() < 2 for x in tensors_of(sample.input)))
    verdict, work = "skipped", set()
    for sample in samples[: arguments.samples]:
        sample = sample.noncontiguous() if arguments.noncontiguous else sample
        if not is_repeatable(entry.op, sample, arguments.device):
            continue
        try:
            work |= compare(entry.op, sample, "stridewise", dynamic=arguments.dynamic, options=arguments.options)
            verdict = "ATen" if work else "native"
        except Exception as error:
            if is_traceable(entry.op, sample, arguments.dynamic):
                return "failed", f"{type(error).__name__}: {error}\n{sample}"
    return verdict, " ".join(sorted(work))


def chosen_entries(arguments):
    device = torch.device(arguments.device).type
    entries = {
        entry.full_name: entry
        for entry in common_methods_invocations.op_db
        if arguments.dtype in (entry.supported_backward_dtypes if arguments.grad else entry.supported_dtypes)(device)
        and not entry.name.startswith(UNINITIALISED)
    }
    if unknown := set(arguments.names) - entries.keys():
        sys.exit(f"no such entries for {arguments.dtype} on {device}: {', '.join(sorted(unknown))}")
    return [entries[name] for name in arguments.names or entries]


def main():
    arguments = parse_arguments()
    warnings.simplefilter("ignore")
    # The database's wrapper restores the generator, which would hide that an operator draws from it.
    common_methods_invocations.wrapper_set_seed = lambda operator, *args, **kwargs: operator(*args, **kwargs)
    torch._dynamo.config.capture_scalar_outputs = True
    torch._dynamo.config.capture_dynamic_output_shape_ops = True
    counts = Counter()
    for entry in tqdm(chosen_entries(arguments), unit="entry", disable=None):
        verdict, details = judge(entry, arguments)
        counts[verdict] += 1
        if verdict in ("failed", "ATen") or (verdict == "skipped" and arguments.names):
            tqdm.write(f"{entry.full_name}: {verdict} {details}")
    print(", ".join(f"{counts[verdict]} {verdict}" for verdict in ("native", "ATen", "failed", "skipped")))
    sys.exit(bool(counts["failed"] or (arguments.native and counts["ATen"])))


if __name__ == "__main__":
    main()
