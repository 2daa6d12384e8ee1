"""Runs a lowered function in the IR's interpreter, and compares it with eager."""

import numpy as np
import torch

from stridewise_ir import Call, interpret, leaves, verify
from stridewise_lowering import lower


def to_numpy(x):
    """The same memory. NumPy holds bfloat16 as uint16."""
    return (x.view(torch.uint16) if x.dtype is torch.bfloat16 else x).detach().numpy()


def from_numpy(array, dtype):
    tensor = torch.from_numpy(np.array(array))
    return tensor.view(dtype) if dtype is torch.bfloat16 else tensor


def duplicate(x):
    """A copy with the same strides and offset, in a copy of the whole storage."""
    storage = x.untyped_storage().clone()
    return torch.empty(0, dtype=x.dtype).set_(storage, x.storage_offset(), x.shape, x.stride())


def calls(program):
    return [step for step in program.steps if isinstance(step, Call) and not step.decomposition]


def run(program, *args):
    return interpret(program, *map(to_numpy, args))


def check(function, *args, dynamic=False, exact=False, then=(), **tolerances):
    """Results, their strides and the changed inputs agree with eager, and nothing is left to ATen.

    `then` holds further lists of arguments for the same program.
    """
    program = lower(function, *map(duplicate, args), dynamic=dynamic)
    verify(program)
    assert not calls(program), [(step.function, step.reason) for step in calls(program)]
    if exact:
        tolerances = {"rtol": 0, "atol": 0}
    for arguments in args, *then:
        ours, theirs = ([duplicate(x) for x in arguments] for _ in range(2))
        expected = list(leaves(function(*theirs)))
        for actual, wanted in zip(run(program, *ours), expected, strict=True):
            if isinstance(wanted, torch.Tensor):
                torch.testing.assert_close(from_numpy(actual, wanted.dtype), wanted, equal_nan=True, **tolerances)
                for n, a, b in zip(wanted.shape, np.asarray(actual).strides, wanted.stride()):
                    assert n < 2 or not wanted.numel() or a == b * wanted.element_size(), "strides differ"
            else:
                assert actual == wanted
        torch.testing.assert_close(ours, theirs, equal_nan=True, **tolerances)
    return program
