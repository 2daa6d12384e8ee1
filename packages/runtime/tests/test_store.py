import os
import shutil
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from stridewise_runtime import Store

posix = pytest.mark.skipif(os.name != "posix", reason="modes of files are POSIX's")


@pytest.fixture
def store(tmp_path):
    store = Store(tmp_path / "cache", limit=10_000)
    store.put("key", b"payload")
    return store


def test_a_store_can_be_copied_and_cleared(store, tmp_path):
    shutil.copytree(store.folder, tmp_path / "copy")
    (store.folder / "mine.txt").write_text("not the store's")
    store.clear()
    assert (store.get("key"), Store(tmp_path / "copy").get("key")) == (None, b"payload")
    assert (store.folder / "mine.txt").exists()


def test_every_truncation_and_every_flipped_bit_is_a_miss(store):
    [entry] = store.entries()
    good = entry.path.read_bytes()
    flips = [(int.from_bytes(good) ^ 1 << bit).to_bytes(len(good)) for bit in range(8 * len(good))]
    for damaged in [*(good[:n] for n in range(len(good))), *flips, good + b"\0"]:
        entry.path.write_bytes(damaged)
        assert store.get("key") is None
    store.put("key", b"again")
    assert store.get("key") == b"again"


def test_an_entry_under_another_name_is_a_miss(store):
    [entry] = store.entries()
    entry.path.rename(entry.path.with_name("other"))
    assert store.get("other") is None


def test_the_least_recently_used_go_at_the_limit(store):
    for n in range(40):
        store.put(f"entry-{n}", bytes(1000))
        os.utime(store.folder / "entries" / f"entry-{n}", (n, n))
        assert store.get("key") == b"payload"
        assert sum(entry.nbytes for entry in store.entries()) <= store.limit
    assert (store.get("entry-0"), store.get("entry-39")) == (None, bytes(1000))


def test_a_folder_that_cannot_be_written_costs_one_warning(tmp_path):
    (tmp_path / "file").touch()
    store = Store(tmp_path / "file" / "cache")
    with pytest.warns(UserWarning, match="STRIDEWISE_CACHE_DIR") as caught:
        [store.put(key, b"x") for key in "abc"]
    assert len(caught) == 1
    assert store.get("a") is None


@posix
def test_a_full_disk_costs_one_warning_and_leaves_nothing_behind(store):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.warns(UserWarning, match="cannot write its cache"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
        try:
            store.put("key", bytes(1000))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [entry.path.name for entry in store.entries()] == ["key"]
    assert store.get("key") == b"payload"


@pytest.mark.filterwarnings("error")
def test_an_entry_that_is_being_read_hinders_no_writer(store, monkeypatch):
    held = store.folder / "entries" / "key"

    def as_on_windows(function):
        def refusing(*paths):
            if os.fspath(paths[-1]) == str(held):
                raise PermissionError("the file is in use")
            function(*paths)

        return refusing

    monkeypatch.setattr(os, "replace", as_on_windows(os.replace))
    monkeypatch.setattr(os, "unlink", as_on_windows(os.unlink))
    store.put("key", b"other")
    store.put("large", bytes(store.limit - 40))
    assert sorted(entry.path.name for entry in store.entries()) == ["key", "large"]
    assert store.get("key") == b"payload"


@posix
def test_the_folder_is_private_and_one_that_others_can_write_is_not_trusted(store):
    files = store.folder / "entries"
    assert [stat.S_IMODE(path.stat().st_mode) for path in (store.folder, files, files / "key")] == [0o700, 0o700, 0o600]
    files.chmod(0o777)
    assert store.get("key") is None
    with pytest.warns(UserWarning, match="other users"):
        store.put("key", b"x")


def test_racing_writers_and_readers_see_whole_entries(store):
    start = threading.Barrier(4)

    def race(n):
        own = Store(store.folder)
        start.wait()
        return {(own.put("shared", bytes([n]) * 50_000), own.get("shared"))[1] for _ in range(30)}

    with ThreadPoolExecutor(4) as threads:
        seen = set().union(*threads.map(race, range(4)))
    if os.name == "nt":  # a file that is being replaced cannot be opened there, which is a miss
        seen.discard(None)
    assert seen
    assert seen <= {bytes([n]) * 50_000 for n in range(4)}


def test_settings_come_from_the_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("STRIDEWISE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("STRIDEWISE_CACHE_MB", "3")
    assert Store.settings() == (tmp_path, 3 << 20)
    monkeypatch.setenv("STRIDEWISE_CACHE_MB", "lots")
    with pytest.raises(ValueError, match="STRIDEWISE_CACHE_MB"):
        Store.settings()


def test_a_key_is_no_path(store):
    with pytest.raises(ValueError, match="a key is made of"):
        store.put("../key", b"x")
