from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from scheduled_by_hand import function_of, launch, vector
from stridewise_ir import Buffer, DType, Program
from stridewise_runtime.overlap import OverlapCheck, span_bytes

x, y, z = (vector(name) for name in "xyz")
WRITES_Z = Program((x, y, z), (launch(lambda a, b: a + b, z, x, y),), ())


def test_only_overlap_with_a_written_input_is_refused():
    run, line = function_of(WRITES_Z), torch.ones(24)
    run(line[:8], line[4:12], line[12:20])
    before = line.clone()
    with pytest.raises(RuntimeError, match=r"inputs 1 and 2 .* overlap"):
        run(line[:8], line[4:12], line[11:19])
    assert torch.equal(line, before)


def test_the_caller_names_writes_of_its_own():
    line = torch.ones(24)
    with pytest.raises(RuntimeError, match="inputs 0 and 1"):
        function_of(WRITES_Z, written_later=[0])(line[:8], line[4:12], line[12:20])


def test_the_token_of_effects_is_not_looked_at():
    token = Buffer("token", DType.FLOAT32, (0,), (1,))
    check = OverlapCheck.of(replace(WRITES_Z, inputs=(token, x, y, z)), (), ())
    check([None, *torch.ones(3, 8)])


layouts = st.tuples(st.tuples(*[st.integers(0, 4)] * 2), st.tuples(*[st.integers(0, 9)] * 2), st.integers(0, 20))


@given(st.lists(layouts, min_size=2, max_size=4), st.booleans())
def test_the_check_is_exact(layouts, measured):
    memory = torch.arange(100)
    written, *others = views = [memory.as_strided(*layout) for layout in layouts]
    check = OverlapCheck({at: None if measured else span_bytes(view) for at, view in enumerate(views)}, [0])
    for _ in range(2):
        if any(set(written.flatten().tolist()) & set(other.flatten().tolist()) for other in others):
            with pytest.raises(RuntimeError, match="overlap"):
                check(views)
        else:
            check(views)
