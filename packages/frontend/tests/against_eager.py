"""Compares a compiled function with eager in all that a caller can see, on each target.

A test builds its arguments on the CPU, and the `check` fixture moves them to its target's device.
"""

import copy
import re
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
import torch._dynamo
from torch.profiler import ProfilerActivity, profile, record_function
from torch.utils._pytree import tree_leaves

from stridewise import finishing
from stridewise.stored import StoredGraphs
from stridewise_ir import Buffer, Launch, product, verify

INF, NAN = float("inf"), float("nan")
TOLERANCES = {torch.float16: 4e-3, torch.bfloat16: 2e-2, torch.float32: 1e-4, torch.float64: 1e-9}
# What a graph may still ask of ATen: memory, views, reading one number, and the library's products.
NO_WORK = re.compile(
    r"(new_)?empty.*|as_strided|(_unsafe_)?view|_?reshape.*|alias|detach|t|transpose|permute|expand|slice|select"
    r"|(un)?squeeze|narrow|set_|item|_local_scalar_dense|lift_fresh|resolve_.*|_nested_(view|get).*|unbind|split.*"
    r"|unfold|diagonal"
)
LIBRARY = re.compile(r".*(mm|convolution|attention.*)")
TANGENT_LAYOUT = "torch lays out a tangent"


def repeated(values, dtype=None):
    """The values often enough to reach both the body of a vector loop and its tail."""
    return torch.tensor(values * 11, dtype=dtype)


def trainable(*shape, scale=1.0):
    return (torch.randn(shape) * scale).requires_grad_()


def tensors_in(tree):
    """The plain tensors in a tree, and those that its objects and subclasses hold."""
    found = []
    for leaf in tree_leaves(tree):
        if type(leaf) is torch.Tensor:
            found.append(leaf)
        elif hasattr(leaf, "__dict__"):
            found += tensors_in(dict(sorted(vars(leaf).items())))
    return found


def memory_of(tensor):
    return tensor.new_empty(0).set_(tensor.untyped_storage())


def replicate(tree, device):
    """A copy on the device in which every tensor keeps its strides, its offset and its aliases."""
    memories, replicas = {}, {}
    for tensor in tensors_in(tree):
        key = tensor.untyped_storage().data_ptr(), tensor.dtype
        if key not in memories:
            memories[key] = memory_of(tensor).to(device, copy=True)
        replica = memories[key].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        replicas[id(tensor)] = replica.detach().requires_grad_() if tensor.requires_grad else replica
    return copy.deepcopy(tree, replicas)


def observe(function, arguments):
    torch.manual_seed(1)
    result = function(*arguments)
    inputs, outputs = tensors_in(arguments), tensors_in(result)
    storages = [t.untyped_storage().data_ptr() for t in inputs + outputs if t.numel()]
    seen = {
        "results": [t.detach().clone() for t in outputs],
        "numbers": [x for x in tree_leaves(result) if isinstance(x, int | float)],
        "strides": [[s for n, s in zip(t.shape, t.stride()) if n > 1] for t in outputs if t.numel()],
        "aliases": [storages.index(storage) for storage in storages],
        "the inputs' memory": [memory_of(t).clone() for t in inputs],
        "results after later calls": [t.detach() for t in outputs],
    }
    if ends := [t for t in outputs if t.requires_grad]:
        tangents = [torch.empty_like(t).copy_(torch.arange(t.numel()).cos().view(t.shape)) for t in ends]
        starts = [t for t in inputs if t.requires_grad]
        seen["gradients"] = tensors_in(torch.autograd.grad(ends, starts, tangents, allow_unused=True))
    return seen


def assert_same(actual, expected, exact):
    assert actual.keys() == expected.keys()
    for what in expected:
        for got, wanted in zip(actual[what], expected[what], strict=True):
            tolerance = 0 if exact else TOLERANCES.get(getattr(wanted, "dtype", None), 0)
            torch.testing.assert_close(
                got, wanted, rtol=tolerance, atol=tolerance / 4, equal_nan=True, msg=f"{what}: {{}}".format
            )


def work_left_to_aten(run):
    # Before it calls a backward graph, torch calls `contiguous` on tangents that are expanded or of dynamic size.
    runtime_wrappers = torch._functorch._aot_autograd.runtime_wrappers
    marked = record_function(TANGENT_LAYOUT)(runtime_wrappers.coerce_to_expected_memory_format)
    with (
        mock.patch.object(runtime_wrappers, "coerce_to_expected_memory_format", marked),
        profile(activities=[ProfilerActivity.CPU]) as trace,
    ):
        run()
    pending = [e for e in trace.events() if e.name.startswith(("Torch-Compiled", "CompiledFunctionBackward"))]
    assert pending, "nothing compiled was run"
    work = set()
    for event in pending:
        namespace, _, name = event.name.partition("::")
        if event.name == TANGENT_LAYOUT:
            pending += [child for child in event.cpu_children if child.name != "aten::contiguous"]
        elif namespace != "aten" or NO_WORK.fullmatch(name):
            pending += event.cpu_children
        elif not LIBRARY.fullmatch(name):
            work.add(name)
    return work


def verified_programs():
    """Verify each program before and after it is scheduled. Unlike an observer, this leaves the graph cache on."""
    schedule = finishing.schedule

    def verifying(lowered, *args, **kwargs):
        verify(lowered)
        verify(scheduled := schedule(lowered, *args, **kwargs))
        return scheduled

    return mock.patch.object(finishing, "schedule", verifying)


@contextmanager
def attention_kernels(scores=None):
    """Lists those that are scheduled. With `scores`, no buffer may have a whole multiple of that many elements."""
    schedule, names = finishing.schedule, []

    def listing(*args, **kwargs):
        scheduled = schedule(*args, **kwargs)
        names.extend(x.kernel.name for x in scheduled.steps if isinstance(x, Launch) and x.kernel.attends)
        buffers = [x for step in scheduled.steps for x in step.defines if isinstance(x, Buffer)]
        assert not (scores and any(product(x.shape) % scores == 0 for x in buffers)), scheduled
        return scheduled

    with mock.patch.object(finishing, "schedule", listing), mock.patch.object(StoredGraphs, "of", lambda *_: None):
        yield names


@pytest.fixture(autouse=True)
def verified():
    with verified_programs():
        yield


@dataclass
class Checker:
    device: str
    options: dict

    def compile(self, function, dynamic=None, **options):
        options = self.options | options
        return torch.compile(function, backend="stridewise", fullgraph=True, dynamic=dynamic, options=options)

    def __call__(self, function, *calls, dynamic=None, exact=False, native=True, refused=None, **options):
        """Make each call in turn to one compiled function. `native` asks that ATen does none of the work.

        `refused` is an exception and arguments that must raise it. The next call must work again.
        """
        compiled = self.compile(function, dynamic, **options)

        def compare(calls):
            actual = [observe(compiled, call) for call in replicate(calls, self.device)]
            expected = [observe(function, call) for call in replicate(calls, self.device)]
            for pair in zip(actual, expected):
                assert_same(*pair, exact)

        compare(calls)
        if native:
            arguments = replicate(calls[0], self.device)
            work = work_left_to_aten(lambda: observe(compiled, arguments))
            assert not work, f"left to ATen: {work}"
        if refused and self.device == "cpu":  # on a GPU, a failed assertion ends the process's context
            exception, arguments = refused
            with pytest.raises((IndexError, RuntimeError)):
                function(*replicate(arguments, "cpu"))
            with pytest.raises(exception) as raised:
                compiled(*replicate(arguments, "cpu"))
            assert not isinstance(raised.value, torch._dynamo.exc.TorchDynamoException)
            compare(calls[:1])


@pytest.fixture(
    params=[
        pytest.param(Checker("cpu", {"target": "numba"}), id="numba"),
        pytest.param(Checker("cpu", {"target": "triton"}), id="triton-interpreter"),
        # A CUDA graph's staging copies would count as ATen's work.
        pytest.param(Checker("cuda", {"cudagraphs": False}), id="cuda", marks=pytest.mark.gpu),
    ]
)
def check(request):
    torch.manual_seed(0)
    torch._dynamo.reset()
    with (
        torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True),
        torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
    ):
        yield request.param
