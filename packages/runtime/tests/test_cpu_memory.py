import pytest
import torch

from stridewise_runtime import memory, release_memory

COUNT = memory.POOLED_BYTES


def pooled(count=COUNT):
    return memory.empty_pooled((count,), (1,), torch.uint8, count)


def held():
    return sum(block.nbytes for blocks in memory._thread.pool.blocks.values() for block in blocks)


@pytest.fixture(autouse=True)
def fresh():
    release_memory()


@pytest.mark.parametrize(
    "keep", [lambda x: x, lambda x: x[3:], torch.Tensor.detach, torch.Tensor.numpy, torch.Tensor.untyped_storage]
)
def test_a_storage_is_not_used_again_while_anything_refers_to_it(keep):
    first = pooled()
    address, kept = first.data_ptr(), keep(first)
    del first
    assert pooled().data_ptr() != address
    del kept


def test_a_dead_tensors_storage_is_used_again():
    assert len({pooled().data_ptr() for _ in range(5)}) == 1
    assert held() == COUNT


@pytest.mark.parametrize(
    "alter", [torch.Tensor.numpy, torch.Tensor.share_memory_, lambda x: x.untyped_storage().resize_(8)]
)
def test_a_new_tensor_is_ordinary_whatever_was_done_to_a_dead_one(alter):
    alter(pooled())
    storage = pooled().untyped_storage()
    assert (storage.nbytes(), storage.resizable(), storage.is_shared()) == (COUNT, True, False)


def test_tensors_are_of_the_mode_that_they_are_made_in():
    for inference in (True, False, True):
        with torch.inference_mode(inference):
            assert pooled().is_inference() == inference


def test_changing_sizes_do_not_pile_up():
    for extra in range(200):
        pooled((1 << 20) + extra)
    assert held() < 20 << 20


def test_sizes_that_take_turns_stop_being_allocated(monkeypatch):
    def step():
        for size in 5 << 20, 6 << 20:
            together = [pooled(size) for _ in range(6)]
            del together

    for _ in range(3):
        step()
    monkeypatch.delattr(memory, "_fresh")
    step()
    assert held() == 66 << 20


def test_an_arena_is_shared_grows_and_is_bounded(monkeypatch):
    monkeypatch.setattr(memory, "_LARGEST_KEPT_ARENA", 4096)
    memory.give_back(small := memory.take_arena(1000))
    assert memory.take_arena(10) is small
    assert memory.take_arena(10) is not small
    memory.give_back(small)
    memory.give_back(large := memory.take_arena(5000))
    assert large.nbytes >= 5000
    assert not memory._thread.idle_arenas
