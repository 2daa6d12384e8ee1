"""A compiled optimizer step follows eager, in place, in a number of launches that the parameters do not change."""

import logging

import pytest
import torch
from torch._dynamo.utils import counters
from torch.optim import SGD, Adam, AdamW

OPTIMIZERS = {
    "SGD": lambda parameters, foreach: SGD(parameters, 0.1, momentum=0.9, weight_decay=0.01, foreach=foreach),
    "Adam": lambda parameters, foreach: Adam(parameters, 0.1, amsgrad=True, foreach=foreach),
    "AdamW": lambda parameters, foreach: AdamW(parameters, 0.1, foreach=foreach),
}


def started(name, foreach, count, device):
    """An optimizer that has made one step in eager, so that its state exists."""
    torch.manual_seed(0)
    parameters = [torch.randn(30 * n + 1, 7 + n)[0 if n % 2 else ...].to(device, copy=True) for n in range(count)]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    optimizer = OPTIMIZERS[name]([parameter.requires_grad_() for parameter in parameters], foreach)
    optimizer.step()
    return optimizer, parameters


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("foreach", [False, True], ids=["loop", "foreach"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_step_is_a_few_launches_in_place(name, foreach, device, caplog):
    torch._dynamo.reset()
    (optimizer, parameters), (reference, expected) = (started(name, foreach, 10, device) for _ in range(2))
    addresses = [parameter.data_ptr() for parameter in parameters]
    step = torch.compile(optimizer.step, backend="stridewise")
    with caplog.at_level(logging.DEBUG, "stridewise.scheduled"):
        for _ in range(3):
            step()
            reference.step()
    torch.testing.assert_close(parameters, expected, rtol=1e-4, atol=1e-5)
    assert [parameter.data_ptr() for parameter in parameters] == addresses
    programs = [record.args[1] for record in caplog.records if record.name == "stridewise.scheduled"]
    assert programs, dict(counters)
    for program in programs:
        work = [step for step in program.steps if type(step).__name__ in ("Launch", "Call")]
        assert len(work) <= 3, program
