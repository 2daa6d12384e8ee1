"""Inside the transforms of `torch.func`, results have eager's strides and the program is told them."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.exc import TorchRuntimeError
from torch.func import grad, jvp, vmap


def marked(y):
    """Its values show the strides that the program was told."""
    return y * (sum(stride * (dim + 1) for dim, stride in enumerate(y.stride())) / 100)


def gradient_of(function):
    return grad(lambda x: function(x).sin().sum())


OPERATORS = {
    "group-norm": lambda x: F.group_norm(x, 2),
    "power": lambda x: 2**x,
    "reflect": lambda x: F.pad(x, (1, 1, 1, 1), "reflect"),
    "nearest": lambda x: F.interpolate(x, scale_factor=2.0),
    "index": lambda x: x[:, torch.arange(4, device=x.device).view(2, 2).t()],
    "written": lambda x: (x * 2).masked_fill_(x > 0, 1),
}
TRANSFORMS = {
    "vmap": lambda function, images: vmap(function)(images),
    "grad": lambda function, images: gradient_of(function)(images[0]),
    "jvp": lambda function, images: jvp(function, (images[0],), (images[1],))[1],
}


@pytest.fixture
def images():
    return torch.randn(3, 2, 3, 5, 4).movedim(-1, 2)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("operator", OPERATORS)
def test_strides_inside_and_after_a_transform(check, images, operator, transform, request):
    if torch.__version__ < "2.12" and operator == "group-norm" and transform != "grad" and check.device == "cpu":
        request.applymarker(pytest.mark.xfail(reason="eager refuses it too", raises=TorchRuntimeError))

    def function(x):
        return marked(TRANSFORMS[transform](lambda image: marked(OPERATORS[operator](image)), x))

    check(function, (images,), native=False)


@pytest.mark.parametrize("dynamic", [False, True])
def test_memory_is_addressed_as_in_eager(check, dynamic):
    def function(x):
        y = vmap(lambda row: 2 ** row.t())(x)
        return y.as_strided([24], [1]) + 1, y.as_strided(y.shape, y.stride()) + 1

    check(function, (torch.randn(2, 3, 4),), native=False, dynamic=dynamic)


def test_gradients_pass_through_a_corrected_result(check, images):
    per_image = vmap(gradient_of(lambda image: marked(2**image)))
    check(lambda x: marked(per_image(x)), (images.requires_grad_(),), native=False)


def test_the_gradient_of_a_resize_to_symbolic_sizes(check, images):
    function = gradient_of(lambda x: F.interpolate(x[:, :, ::2] * 2, size=x.shape[2:], mode="bilinear"))
    check(function, (images[0],), native=False, dynamic=True)
