"""Recurrent networks for a program that runs without ATen: one matmul of all inputs, and then a loop over time."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from stridewise_decomp._torch import aten, scan
from stridewise_decomp.layouts import tensors_in

Cell: TypeAlias = Callable[[Tensor, Tensor, Sequence[Tensor]], list[Tensor]]
"""From the input's and the state's shares of the gates, and the state, to the next state. Its first part is output."""

_LONGEST_UNROLLED = 8


def _lstm(from_input: Tensor, from_state: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    enter, keep, new, leave = (from_input + from_state).chunk(4, 1)
    memory = keep.sigmoid() * state[1] + enter.sigmoid() * new.tanh()
    return [leave.sigmoid() * memory.tanh(), memory]


def _gru(from_input: Tensor, from_state: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    reset, keep, _ = (from_input + from_state).sigmoid().chunk(3, 1)
    new = (from_input.chunk(3, 1)[2] + from_state.chunk(3, 1)[2] * reset).tanh()
    return [(state[0] - new) * keep + new]


def _one_way(
    cell: Cell, x: Tensor, state: list[Tensor], weights: Sequence[Tensor], has_biases: bool
) -> tuple[Tensor, list[Tensor]]:
    input_weight, state_weight, *rest = weights
    shares = F.linear(x, input_weight, rest.pop(0) if has_biases else None)
    count = len(state)

    def turn(*operands: Tensor) -> list[Tensor]:
        old, (share, weight, *others) = operands[:count], operands[count:]
        output, *memory = cell(share, F.linear(old[0], weight, others.pop(0) if has_biases else None), old)
        output = F.linear(output, others[0]) if others else output  # an LSTM's projection
        return [output, *memory, output.clone()]

    if isinstance(x.shape[0], int) and x.shape[0] <= _LONGEST_UNROLLED:
        outputs = []
        for share in shares:
            *state, output = turn(*state, share, state_weight, *rest)
            outputs.append(output)
        return torch.stack(outputs), state
    fresh = [part.clone(memory_format=torch.contiguous_format) for part in state]
    *state, stacked = scan(turn, fresh, [shares], (state_weight, *rest))
    return stacked, state


def _network(cell: Cell, x: Tensor, first: Any, weights: Sequence[Tensor], *settings: Any) -> tuple[Tensor, ...]:
    has_biases, layers, dropout, train, is_bidirectional, is_batch_first = settings
    ways = 2 if is_bidirectional else 1
    each = len(weights) // (layers * ways)
    x, finals = x.transpose(0, 1) if is_batch_first else x, []
    for layer in range(layers):
        x, outputs = torch.dropout(x, dropout, train and layer > 0), []
        for way in range(ways):
            number = layer * ways + way
            state, own = [part[number] for part in tensors_in([first])], weights[number * each : (number + 1) * each]
            output, final = _one_way(cell, x.flip(0) if way else x, state, own, has_biases)
            outputs.append(output.flip(0) if way else output)
            finals.append(final)
        x = torch.cat(outputs, 2)
    return x.transpose(0, 1) if is_batch_first else x, *map(torch.stack, zip(*finals))


_CELLS: dict[Any, Cell] = {
    aten.lstm.input: _lstm,
    aten.gru.input: _gru,
    aten.rnn_tanh.input: lambda from_input, from_state, _: [(from_input + from_state).tanh()],
    aten.rnn_relu.input: lambda from_input, from_state, _: [(from_input + from_state).relu()],
}
AS_LOOPS = {operator: functools.partial(_network, cell) for operator, cell in _CELLS.items()}
