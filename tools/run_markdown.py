"""Run the examples in a Markdown page, in order and in one namespace.

A block fenced as `python` is run, and one fenced as `py` is only shown. A block fenced as `text output` must
be what the examples before it have printed since the last such block.
"""

import argparse
import contextlib
import difflib
import io
import re
import sys
import tempfile
import types
from pathlib import Path

BLOCK = re.compile(r"^```(?P<kind>python|text output)\n(?P<body>.*?)^```$", re.MULTILINE | re.DOTALL)


def with_true_output(page: str) -> str:
    """The page, with each output block holding what was really printed. Examples run in an empty folder."""
    module = sys.modules["example"] = types.ModuleType("example")
    printed = io.StringIO()

    def run(block: re.Match[str]) -> str:
        if block["kind"] == "python":
            # A real file, with the page's line numbers, for tracebacks and for tools that read source.
            file = Path(tempfile.mkdtemp(dir=folder), "example.py")
            source = "\n" * page.count("\n", 0, block.start("body")) + block["body"]
            file.write_text(source, encoding="utf-8")
            with contextlib.redirect_stdout(printed):
                exec(compile(source, file, "exec"), vars(module))
            return block[0]
        lines = [line.rstrip() for line in printed.getvalue().strip("\n").splitlines()]
        printed.seek(0)
        printed.truncate()
        return "\n".join(["```text output", *lines, "```"])

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        return BLOCK.sub(run, page)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", type=Path)
    parser.add_argument("--update", action="store_true", help="rewrite output blocks that are out of date")
    arguments = parser.parse_args()
    page = arguments.page.read_text(encoding="utf-8")
    if not BLOCK.search(page):
        sys.exit(f"{arguments.page} has no example")
    true = with_true_output(page)
    if arguments.update:
        arguments.page.write_text(true, encoding="utf-8")
    elif true != page:
        changes = difflib.unified_diff(page.splitlines(), true.splitlines(), "shown", "printed", lineterm="")
        sys.exit("\n".join([*changes, f"To accept this: python {sys.argv[0]} --update {arguments.page}"]))


if __name__ == "__main__":
    main()
