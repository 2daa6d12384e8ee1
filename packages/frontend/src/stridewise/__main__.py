"""`python -m stridewise` describes and tries the installation. Its commands are `cache` and `run`."""

import argparse
import sys

from .launching import run_program


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m stridewise", description="Show the installation, and run a kernel on each device."
    )
    commands = parser.add_subparsers(dest="command")
    run = commands.add_parser(
        "run",
        usage="%(prog)s (SCRIPT | -m MODULE) [ARGUMENT ...]",
        help="run a program with stridewise wherever it asks for Inductor",
    )
    cache = commands.add_parser("cache", help="show or clear the compiled code")
    cache.add_argument("action", nargs="?", choices=["show", "clear"], default="show")
    # All that follows `run` is the program's, its options too.
    program = sys.argv[2:] if sys.argv[1:2] == ["run"] and sys.argv[2:3] not in (["-h"], ["--help"]) else []
    arguments = parser.parse_args(["run"] if program else None)
    try:
        if arguments.command == "run":
            if not program:
                run.error("name a script or a module")
            run_program(program)
        from . import installation  # which imports torch

        if arguments.command == "cache":
            installation.show_cache(clear=arguments.action == "clear")
        elif not installation.show_installation():
            parser.exit(1)
    except (OSError, ValueError) as error:
        parser.exit(1, f"stridewise: {error}\n")


if __name__ == "__main__":
    main()
