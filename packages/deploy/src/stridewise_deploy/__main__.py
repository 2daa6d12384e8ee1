"""`python -m stridewise_deploy FILE` checks an exported model and describes it. It runs none of the file's code."""

import argparse
import sys
from collections.abc import Iterator, Sequence

from .archive import Archive, FileError
from .processors import lacking
from .signature import Node, range_text, size_text
from .threads import available_cores


def _leaves(name: str, node: Node, sizes: Sequence[Node]) -> Iterator[str]:
    match node["kind"]:
        case "array":
            shape = ", ".join(size_text(size, sizes) for size in node["shape"])
            yield f"{name}: {node['dtype']} ({shape})" + (", written" if node.get("written") else "")
        case "constant":
            yield f"{name} = {node['value']!r}"
        case "integer" | "number" as kind:
            yield f"{name}: {kind}"
        case kind:
            for key, item in node["items"] if kind == "dict" else enumerate(node["items"]):
                yield from _leaves(f"{name}[{key!r}]", item, sizes)


def describe(archive: Archive) -> Iterator[str]:
    manifest = archive.manifest
    signature, sizes = manifest["signature"], manifest["signature"]["sizes"]

    def code_line(code: Node) -> str:
        program = archive.json(code["program"])
        weights = sum(len(archive.entry(name)) for name in {x["data"] for x in program["constants"].values()})
        fit = f"needs {', '.join(lacking(code))}" if lacking(code) else "runs here"
        image = len(archive.entry(code["image"]))
        return f"{code['processor']}: {image / 1e3:,.0f} kB of code, {weights / 1e6:,.1f} MB of weights; {fit}"

    sections = {
        "arguments": [line for name, node in signature["parameters"] for line in _leaves(name, node, sizes)],
        "dynamic sizes": [f"{size['name']}: {range_text(*size['range'])}" for size in sizes],
        "results": list(_leaves("result", signature["results"], sizes)),
        "state": [line for name, node in manifest["state"] for line in _leaves(name, {**node, "kind": "array"}, sizes)],
        "processors": list(map(code_line, manifest["code"])),
    }
    yield f"format version {manifest['version']}, written by {manifest['writer']}"
    for title, lines in sections.items():
        if lines:
            yield title
            yield from (f"  {line}" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m stridewise_deploy", description=__doc__)
    parser.add_argument("file")
    try:
        archive = Archive(parser.parse_args().file)
        archive.check(archive.names, available_cores())
        lines = list(describe(archive))
    except (FileError, OSError) as error:
        sys.exit(f"error: {error}")
    for line in lines:  # names come from the file, and must not drive the terminal
        print("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line))


if __name__ == "__main__":
    main()
