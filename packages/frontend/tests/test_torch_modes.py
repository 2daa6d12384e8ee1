"""Function transforms, autocast, inference mode, determinism and graphs on two devices."""

import pytest
import torch
import torch.nn.functional as F


def test_function_transforms(check):
    def loss(w, x):
        return (x @ w).tanh().square().sum()

    def function(w, xs):
        per_sample = torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0))(w, xs)
        return per_sample, torch.func.jacrev(torch.sin)(xs[0]), torch.func.jvp(torch.exp, (w,), (w,))

    check(function, (torch.randn(4, 3), torch.randn(5, 4)), native=False)


def test_autocast_inside_the_graph(check):
    def function(x, w):
        with torch.autocast(x.device.type, torch.bfloat16):
            hidden = F.linear(x, w).relu()
        return hidden, hidden.float().softmax(1)

    x, w = (torch.randint(-3, 4, shape).float() for shape in ((3, 8), (5, 8)))
    check(function, (x, w))


def test_inference_mode_with_a_mutated_input(check):
    def function(state, x):
        state[1].add_(x)
        return state.softmax(1)

    with torch.inference_mode():
        check(function, *[(torch.randn(3, 4), torch.randn(4)) for _ in range(2)])


def test_a_backward_pass_that_updates_an_input(check):
    class Counted(torch.autograd.Function):
        @staticmethod
        def forward(context, x, total):
            context.save_for_backward(total)
            return x * 2

        @staticmethod
        def backward(context, grad):
            context.saved_tensors[0].add_(grad)
            return grad * 2, None

    x, total = torch.randn(4, device=check.device, requires_grad=True), torch.ones(4, device=check.device)
    check.compile(lambda x, total: Counted.apply(x, total))(x, total).sum().backward()
    assert total.tolist() == x.grad.tolist() == [2] * 4


@pytest.fixture
def deterministic():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)
    torch.set_num_threads(threads)


def test_deterministic_scatters_give_the_same_bits(check, deterministic):
    def function(x, rows):
        return x.new_zeros(7, 4).index_add(0, rows, x), x.new_zeros(7).scatter_add(0, rows, x[:, 0]), x.sum()

    count = 300 if check.options.get("target") == "triton" else 100_000
    x, rows = torch.randn(count, 4, device=check.device), torch.randint(7, (count,), device=check.device)
    compiled = check.compile(function)
    first = compiled(x, rows)
    torch.testing.assert_close(first, function(x.double(), rows), check_dtype=False, rtol=1e-3, atol=1e-2)
    for _ in range(5):
        torch.testing.assert_close(compiled(x, rows), first, rtol=0, atol=0)


def test_a_device_with_no_target_runs_in_aten():
    def function(x, shadow):
        return x.sin() + 1, (shadow * 2).t()

    x = torch.randn(3)
    result, shadow = torch.compile(function, backend="stridewise", fullgraph=True)(x, torch.empty(2, 3, device="meta"))
    torch.testing.assert_close(result, x.sin() + 1)
    assert shadow.is_meta and shadow.stride() == (1, 3)


@pytest.mark.gpu
def test_one_graph_on_two_devices():
    def function(x, scale, rows, counter):
        counter.add_(1)
        on_gpu = x[rows] * (scale + 1) + rows.float().cuda()[:, None]
        return on_gpu, on_gpu.sum(1).cpu() * scale

    compiled = torch.compile(function, backend="stridewise", fullgraph=True)
    x, counter = torch.randn(5, 3, device="cuda"), torch.zeros(())
    for step in range(6):
        arguments = x, torch.tensor(step / 2), torch.tensor([step % 5, -1])
        torch.testing.assert_close(compiled(*arguments, counter), function(*arguments, torch.zeros(())))
    assert counter == 6


@pytest.mark.gpu
def test_products_follow_the_precision_that_is_set():
    def product(a, b):
        return (a @ b).relu()

    a, b = torch.randn(2, 256, 256, device="cuda")
    compiled, errors = torch.compile(product, backend="stridewise", fullgraph=True), []
    before = torch.get_float32_matmul_precision()
    try:
        for precision in "highest", "high", "highest":
            torch.set_float32_matmul_precision(precision)
            results = [compiled(a, b) for _ in range(5)]  # enough to capture and replay a CUDA graph
            torch.testing.assert_close(results, [product(a, b)] * 5, rtol=1e-4, atol=1e-4)
            errors.append((results[-1] - product(a.double(), b.double())).abs().max())
    finally:
        torch.set_float32_matmul_precision(before)
    assert errors[0] == errors[2] <= errors[1]


@pytest.mark.gpu
def test_kernels_run_on_the_current_stream():
    compiled = torch.compile(lambda x: x * 2 + 1, backend="stridewise", fullgraph=True)
    x, stream = torch.zeros(1000, device="cuda"), torch.cuda.Stream()
    for value in range(5):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(20_000_000)  # a kernel on another stream would overtake the fill
            assert compiled(x.fill_(value)).eq(2 * value + 1).all()


def test_a_call_for_inference_leaves_torchs_state_as_eager_does():
    def step(x, total):
        total += x.sum()
        return x.flip(0)

    torch._dynamo.reset()
    compiled, total = torch.compile(step, backend="stridewise", dynamic=True), torch.zeros(())
    compiled(torch.ones(5), total)
    version, result = total._version, compiled(torch.ones(5), total)
    assert total._version > version
    assert [{0}] == [dims for name, dims in vars(result).items() if name.endswith("dynamic_indices")]
    assert torch._dynamo.config.record_runtime_overhead
    pick = torch.compile(lambda x, i: x[i] + 1, backend="stridewise")
    pick(result, torch.tensor([1]))
    with pytest.raises(IndexError):
        pick(result, torch.tensor([9]))
    assert torch.is_grad_enabled()
