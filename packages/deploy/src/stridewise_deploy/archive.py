"""The file: a ZIP archive whose entries are not compressed, and are aligned so that they can be used in place."""

import json
import mmap
import os
import struct
import threading
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

FORMAT_VERSION = 1
_MANIFEST = "manifest.json"
_ALIGNMENT = 64
_LOCAL_HEADER = struct.Struct("<26xHH")  # it ends with the lengths of the name and of the extra fields
_EXTRA_HEADER = struct.Struct("<HH")
_PADDING_FIELD, _ZIP64_FIELD_BYTES = 0xD935, 20


class FileError(ValueError):
    """The file is not an exported model, is damaged, or is of a newer format."""


class Archive:
    """An open file. It stays mapped for as long as any of its entries is in use."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fspath(path)
        with open(self.path, "rb") as file:
            try:
                self._entries = {entry.filename: entry for entry in zipfile.ZipFile(file).infolist()}
            except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError) as error:
                raise FileError(f"{self.path} is cut short, damaged, or not an exported model: {error}") from None
            self._memory = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        self.manifest = self._read_manifest()

    def _read_manifest(self) -> dict[str, Any]:
        entry = self._entries.get(_MANIFEST)
        manifest = self.json(_MANIFEST) if entry and entry.compress_type == zipfile.ZIP_STORED else None
        if not isinstance(manifest, dict) or manifest.get("format") != "stridewise":
            raise FileError(f"{self.path} is damaged, or not an exported model: it has no manifest of stridewise's")
        if manifest.get("version") != FORMAT_VERSION:
            raise FileError(
                f"{self.path} has format version {manifest.get('version')}, from {manifest.get('writer')}, and this "
                f"release reads version {FORMAT_VERSION}. Upgrade stridewise-deploy."
            )
        return manifest

    @property
    def names(self) -> list[str]:
        return list(self._entries)

    def entry(self, name: str) -> memoryview:
        """Its bytes, in place and unchecked."""
        entry = self._entries.get(name)
        if entry is None or not 0 <= entry.header_offset <= len(self._memory) - _LOCAL_HEADER.size:
            raise FileError(f"{self.path} is damaged: it lacks {name}")
        lengths = _LOCAL_HEADER.unpack_from(self._memory, entry.header_offset)
        start = entry.header_offset + _LOCAL_HEADER.size + sum(lengths)
        if start % _ALIGNMENT or start + entry.file_size > len(self._memory):
            raise FileError(f"{self.path} is damaged, or was packed again: {name} is out of place")
        return self._memory[start : start + entry.file_size]

    def checked(self, name: str) -> memoryview:
        data = self.entry(name)
        if zlib.crc32(data) != self._entries[name].CRC:
            raise FileError(f"{self.path} is damaged: {name} does not match its checksum")
        return data

    def check(self, names: Collection[str], threads: int) -> None:
        """On plain threads, since an executor refuses work once the main thread has ended."""
        waiting, errors = iter(list(names)), []

        def work() -> None:
            try:
                for name in waiting:
                    self.checked(name)
            except FileError as error:
                errors.append(error)

        helpers = [threading.Thread(target=work, daemon=True) for _ in range(min(threads, len(names)) - 1)]
        for helper in helpers:
            helper.start()
        work()
        for helper in helpers:
            helper.join()
        if errors:
            del errors[1:]
            raise errors.pop()  # left in the list, it would keep the file mapped through its traceback

    def json(self, name: str) -> Any:
        text = bytes(self.checked(name))
        try:
            return json.loads(text)
        except ValueError as error:
            raise FileError(f"{self.path} is not an exported model: {name} is not JSON") from error


class Writer:
    """Adds entries to a file that `writing` has begun."""

    def __init__(self, file: BinaryIO, archive: zipfile.ZipFile) -> None:
        self._file, self._archive = file, archive
        self._names: set[str] = set()

    def add(self, name: str, data: bytes | memoryview) -> str:
        """A name that is already there must stand for the same bytes."""
        if name not in self._names:
            self._names.add(name)
            entry = zipfile.ZipInfo(name)
            header = _LOCAL_HEADER.size + len(name.encode()) + _EXTRA_HEADER.size + _ZIP64_FIELD_BYTES
            padding = -(self._file.tell() + header) % _ALIGNMENT
            entry.extra = _EXTRA_HEADER.pack(_PADDING_FIELD, padding) + bytes(padding)
            with self._archive.open(entry, "w", force_zip64=True) as stream:
                stream.write(data)
        return name

    def add_json(self, name: str, value: Any) -> str:
        return self.add(name, json.dumps(value, separators=(",", ":")).encode())

    def add_manifest(self, manifest: Mapping[str, Any]) -> None:
        self.add_json(_MANIFEST, {"format": "stridewise", "version": FORMAT_VERSION, **manifest})


@contextmanager
def writing(path: str | os.PathLike[str]) -> Iterator[Writer]:
    """The file appears, whole, when the block ends. After an error, whatever was there is untouched."""
    import tempfile  # which those who only load need not wait for

    target = Path(path).resolve()
    if target.is_dir() or not target.parent.is_dir():
        cause = "it is a folder" if target.is_dir() else "its folder does not exist"
        raise (IsADirectoryError if target.is_dir() else FileNotFoundError)(f"cannot write {path}: {cause}")
    with tempfile.TemporaryDirectory(prefix=".stridewise-", dir=target.parent) as folder:
        partial = Path(folder, "partial")
        with partial.open("wb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                yield Writer(file, archive)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
