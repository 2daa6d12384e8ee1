"""The counter-based generator."""

import pytest

from stridewise_ir import DType, const
from stridewise_lowering.rules.random import threefry


@pytest.mark.parametrize(
    ("key", "counter", "expected"),
    [
        ((0, 0), (0, 0), (0x9D1C5EC6, 0x8BD50731)),
        ((0xFFFFFFFF, 0xFFFFFFFF), (0xFFFFFFFF, 0xFFFFFFFF), (0xFD36D048, 0x2D17272C)),
        ((0x13198A2E, 0x03707344), (0x243F6A88, 0x85A308D3), (0xBA3E4725, 0xF27D669E)),
    ],
)
def test_threefry_gives_the_published_answers(key, counter, expected):
    words = threefry(*(tuple(const(word, DType.UINT32) for word in pair) for pair in (key, counter)))
    assert tuple(word.value for word in words) == expected
