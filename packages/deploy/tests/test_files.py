"""Files that are damaged, foreign or newer; writing; and the description."""

import json
import os
import subprocess
import sys
import zipfile

import pytest

from samples import COUNTER, FOLDER, SCORER, check_scorer, some_ids
from stridewise_deploy import FORMAT_VERSION, FileError, ProcessorError, load, writing


def rewritten(path, **changes):
    with zipfile.ZipFile(SCORER) as archive, writing(path) as file:
        for name in archive.namelist():
            data = archive.read(name)
            file.add(name, json.dumps(json.loads(data) | changes).encode() if name == "manifest.json" else data)
    return path


def test_every_version_has_its_files():
    assert {int(path.stem.rpartition("-")[2]) for path in FOLDER.iterdir()} == set(range(1, FORMAT_VERSION + 1))


@pytest.mark.parametrize("kept", [0, 3, 1000, -1000, -1])
def test_cut_short(tmp_path, kept):
    (path := tmp_path / "model").write_bytes(SCORER.read_bytes()[:kept])
    with pytest.raises(FileError, match="cut short"):
        load(path)


def test_a_changed_byte_is_noticed_or_harmless(tmp_path):
    whole, noticed = SCORER.read_bytes(), 0
    with zipfile.ZipFile(SCORER) as archive:
        directory = archive.start_dir
    for place in (*range(0, directory, 997), *range(directory, len(whole), 3)):
        damaged = bytearray(whole)
        damaged[place] ^= 0x81
        (path := tmp_path / str(place)).write_bytes(damaged)
        try:
            check_scorer(load(path, threads=1), some_ids(20, 3))
        except FileError:
            noticed += 1
        path.unlink()
    assert noticed > 50


def test_other_files(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "other.zip", "w") as archive:
        archive.writestr("data.pkl", b"")
    with pytest.raises(FileError, match="not an exported model"):
        load(path)
    with pytest.raises(FileNotFoundError):
        load(tmp_path / "missing")


def test_a_newer_version(tmp_path):
    with pytest.raises(FileError, match=r"version 99, from stridewise 9.0, .* Upgrade"):
        load(rewritten(tmp_path / "model", version=99, writer="stridewise 9.0"))


def test_no_code_fits(tmp_path):
    with zipfile.ZipFile(SCORER) as archive:
        code = [x | {"features": ["FUTURE"]} for x in json.loads(archive.read("manifest.json"))["code"]]
    with pytest.raises(ProcessorError, match=r"can run none of the code .* needs FUTURE"):
        load(rewritten(tmp_path / "model", code=code))


def test_writing_is_atomic(tmp_path):
    (path := tmp_path / "model").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), writing(path) as file:
        file.add("entry", b"new")
        assert path.read_bytes() == b"old"
        raise KeyboardInterrupt
    assert [x.read_bytes() for x in tmp_path.iterdir()] == [b"old"]
    check_scorer(load(rewritten(path)), some_ids(2, 2))
    assert os.listdir(tmp_path) == ["model"]


def describe(path):
    return subprocess.run([sys.executable, "-m", "stridewise_deploy", path], capture_output=True, text=True)


def test_description(tmp_path):
    text = describe(SCORER).stdout + describe(COUNTER).stdout
    for line in "ids: int64 (batch, length)", "length: from 1 to 100", "x: float32 (4), written", "total: float32 (4)":
        assert f"\n  {line}\n" in text
    assert "runs here" in text
    (path := tmp_path / "model").write_bytes(SCORER.read_bytes()[:-5])
    failed = describe(path)
    assert failed.returncode == 1
    assert failed.stderr.startswith("error: ")
