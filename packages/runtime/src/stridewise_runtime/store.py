"""Bytes on disk under a key. Nothing that happens to the folder can make a reader see other bytes than were put."""

import hashlib
import os
import re
import shutil
import stat
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import platformdirs

_DEFAULT_MEGABYTES = 1024
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_RACES = FileNotFoundError, PermissionError
"""Another process has just removed a file or, on Windows, has it open."""


class Entry(NamedTuple):
    used: float
    nbytes: int
    path: Path


class Store:
    """One file for each key, checksummed and replaced atomically, so that processes need no lock.

    When the files exceed `limit` bytes, those that were used longest ago go.
    """

    def __init__(self, folder: Path, limit: int = _DEFAULT_MEGABYTES << 20) -> None:
        self.folder = folder
        self.limit = limit
        self._files = folder / "entries"
        self._nbytes: int | None = None
        self._warned = False

    @staticmethod
    def settings() -> tuple[Path, int]:
        """The folder and the limit that the environment asks for."""
        folder = os.environ.get("STRIDEWISE_CACHE_DIR") or platformdirs.user_cache_dir("stridewise")
        megabytes = os.environ.get("STRIDEWISE_CACHE_MB") or str(_DEFAULT_MEGABYTES)
        if not megabytes.isdecimal():
            raise ValueError(f"STRIDEWISE_CACHE_MB must be a whole number of megabytes, not {megabytes!r}")
        return Path(folder).expanduser().absolute(), int(megabytes) << 20

    def get(self, key: str) -> bytes | None:
        """What was put, or None if that is missing or damaged."""
        path = self._path(key)
        try:
            self._require_private()
            content = path.read_bytes()
        except OSError:
            return None
        payload = content[_CHECKSUM_BYTES:]
        if content[:_CHECKSUM_BYTES] != _checksum(key, payload):
            return None
        with suppress(OSError):  # a read-only store still serves
            os.utime(path)
        return payload

    def put(self, key: str, payload: bytes) -> None:
        """Keep `payload` if that is possible. If not, warn, once."""
        path, content = self._path(key), _checksum(key, payload) + payload
        if len(content) > self.limit:
            return
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            self._files.mkdir(0o700, exist_ok=True)
            self._require_private()
            self._make_room(len(content))
            self._write(path, content)
        except OSError as error:
            if not self._warned:
                self._warned = True
                advice = "Set STRIDEWISE_CACHE_DIR to a folder of your own to keep compiled code."
                warnings.warn(f"stridewise cannot write its cache in {self.folder}: {error}. {advice}", stacklevel=2)

    def entries(self) -> list[Entry]:
        """Every file, least recently used first. A killed writer's partial file counts, and ages out."""
        found = []
        for path in self._files.glob("*"):
            with suppress(*_RACES):
                status = path.stat()
                found.append(Entry(status.st_mtime, status.st_size, path))
        return sorted(found)

    def clear(self) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(self._files)
        self._nbytes = None

    def _path(self, key: str) -> Path:
        if not re.fullmatch(r"[\w-]+", key, re.ASCII):
            raise ValueError(f"a key is made of letters, digits, '_' and '-', unlike {key!r}")
        return self._files / key

    def _write(self, path: Path, content: bytes) -> None:
        descriptor, partial = tempfile.mkstemp(dir=self._files, prefix="partial-")
        try:
            with open(descriptor, "wb") as file:
                file.write(content)
            with suppress(*_RACES):
                os.replace(partial, path)
        finally:
            with suppress(*_RACES):  # or on a full disk it would take what room is left
                os.unlink(partial)

    def _require_private(self) -> None:
        """Entries are code that we run, so nobody but the user and root may be able to write them."""
        status = self._files.stat()
        shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
        if hasattr(os, "geteuid") and (shared or status.st_uid not in (0, os.geteuid())):
            raise PermissionError("other users can write there")

    def _make_room(self, needed: int) -> None:
        if self._nbytes is None or self._nbytes + needed > self.limit:
            entries = self.entries()
            self._nbytes = sum(entry.nbytes for entry in entries)
            if self._nbytes + needed > self.limit:
                for entry in entries:
                    if self._nbytes + needed <= self.limit * 0.9:  # with slack, so that scans stay rare
                        break
                    with suppress(*_RACES):
                        entry.path.unlink()
                    self._nbytes -= entry.nbytes
        self._nbytes += needed


def _checksum(key: str, payload: bytes) -> bytes:
    digest = hashlib.sha256(key.encode() + b"\0")
    digest.update(payload)
    return digest.digest()
