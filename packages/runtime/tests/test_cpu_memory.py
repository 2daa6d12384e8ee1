import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from stridewise_runtime import memory, release_memory

COUNT = memory.POOLED_BYTES


def pooled(count=COUNT):
    return memory.empty_pooled((count,), (1,), torch.uint8, count)


def held():
    blocks = sum(block.memory.nbytes for alike in memory._pool.blocks.values() for block in alike)
    assert blocks == memory._pool.held
    return blocks + sum(arena.nbytes for arena in memory._pool.arenas)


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
    monkeypatch.setattr(memory, "_MOST_KEPT", 4096)
    memory.give_back(small := memory.take_arena(1000))
    assert memory.take_arena(10) is small
    assert memory.take_arena(10) is not small
    memory.give_back(small)
    memory.give_back(large := memory.take_arena(5000))
    assert large.nbytes >= 5000
    assert not memory._pool.arenas
    for arena in [memory.take_arena(1000) for _ in range(9)]:
        memory.give_back(arena)
    assert len(memory._pool.arenas) == 4


def call(nbytes):
    arena = memory.take_arena(nbytes)
    result = pooled(nbytes)
    memory.give_back(arena)
    return result


def test_threads_that_take_turns_share_their_memory():
    threads = [ThreadPoolExecutor(1) for _ in range(4)]
    for thread in threads:
        thread.submit(lambda: len(call(COUNT))).result()
    assert held() == 2 * COUNT


def test_threads_never_get_the_same_memory_at_once():
    def work(number):
        for _ in range(300):
            arena, tensor = memory.take_arena(64), pooled()
            arena.memory[0] = tensor[0] = number
            time.sleep(0)
            assert arena.memory[0] == tensor[0] == number
            memory.give_back(arena)

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(work, range(6)))


def test_huge_memory_is_kept_from_its_second_use_until_it_is_no_longer_needed():
    call(memory._HUGE)
    assert held() == 0
    call(memory._HUGE)
    assert held() == 2 * memory._HUGE
    for _ in range(1500):
        call(100)
    assert held() < 1000


def test_what_comes_back_after_many_small_calls_is_kept_longer(monkeypatch):
    def step():
        call(1 << 20)
        for _ in range(1500):
            call(100)

    for _ in range(2):
        step()
    monkeypatch.delattr(memory, "_fresh")
    step()


def test_a_call_looks_at_few_blocks_however_many_results_are_kept(monkeypatch):
    kept = [pooled() for _ in range(2000)]
    looks, is_idle = [], memory._Block.is_idle
    monkeypatch.setattr(memory._Block, "is_idle", lambda block: looks.append(block) or is_idle(block))
    kept += [pooled() for _ in range(500)]
    assert len(looks) < 500 * 30
    looks.clear()
    assert len({pooled().data_ptr() for _ in range(1500)}) < 50
    assert len(looks) < 1500 * 3
    assert held() == COUNT
