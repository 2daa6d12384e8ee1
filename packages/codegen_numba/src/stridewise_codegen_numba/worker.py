"""The program that a worker runs: `python -S -P worker.py PACKAGE=FOLDER ...`. It ends when its input does.

It starts with only the standard library, and takes each package from where its parent has it.
"""

import pickle
import sys
import traceback
from importlib.machinery import ModuleSpec, PathFinder

REPLY = b"\0stridewise replies\0\n"
"""A pickle follows. All else in the output is what was printed."""


class _Finder:
    def __init__(self, folders: dict[str, str]) -> None:
        self._folders = folders

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [self._folders[name]]) if name in self._folders else None


def _serve(folders: dict[str, str]) -> None:
    sys.meta_path.insert(0, _Finder(folders))
    sys.path += dict.fromkeys(folders.values())  # for whatever a distribution's NumPy needs besides
    replies, sys.stdout = sys.stdout.buffer, sys.stderr
    from stridewise_codegen_numba.compiler import compile_source, warm_up

    warm_up()
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        job = pickle.load(sys.stdin.buffer)
        try:
            result: bytes | str = compile_source(*job)
        except Exception:
            result = traceback.format_exc()
        replies.write(REPLY + pickle.dumps(result))
        replies.flush()


if __name__ == "__main__":
    _serve(dict(argument.split("=", 1) for argument in sys.argv[1:]))
