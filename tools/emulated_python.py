"""Set up a Python for Windows, under Wine, or for Arm, under qemu, on Linux on x86-64.

    python tools/emulated_python.py {windows,arm} FOLDER [what to install, as pip takes it]

Then `FOLDER/python` is that interpreter. A second run keeps what is there. It needs `uv` and `micromamba`, and Debian's
`wine` and `wine64`, or `qemu-user` and `libc6-arm64-cross`.
"""

import argparse
import compileall
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

# The guest has this Python's version, so that its byte code can be written at the host's speed.
VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
ARM_LIBRARIES = Path("/usr/aarch64-linux-gnu/lib")

# A Neoverse N1, as in Graviton 2 and Ampere Altra.
ARM_PROCESSOR = """\
processor\t: {number}
Features\t: fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc dcpop asimddp
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x4
CPU part\t: 0xd0c
CPU revision\t: 1

"""
ARM_MAIN_ID = "0x00000000414fd0c1\n"


def run(*command: str | Path) -> None:
    subprocess.run(command, check=True)


def require(*programs: str | Path) -> None:
    if missing := [str(program) for program in programs if not shutil.which(program)]:
        sys.exit(f"Cannot find {', '.join(missing)}.\n\n{__doc__}")


def install_python(home: Path, platform: str, *packages: str) -> None:
    options = "--yes", "--quiet", "--no-pyc", "--channel=conda-forge", f"--platform={platform}"
    run("micromamba", "create", *options, "--prefix", home, f"python={VERSION}", *packages)


def write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def write_launcher(path: Path, variables: dict[str, str | Path], command: str) -> None:
    exports = "".join(f"export {name}={shlex.quote(str(value))}\n" for name, value in variables.items())
    write(path, f"#!/bin/bash\nset -o pipefail\nulimit -c 0\n{exports}{command}\n")
    path.chmod(0o755)


def set_up_windows(home: Path, launcher: Path) -> None:
    require("wine")
    install_python(home, "win-64", "ucrt", "vc14_runtime")
    shutil.rmtree(home / "lib", ignore_errors=True)  # laid out for Linux, it would hide `Lib`
    wine: dict[str, str | Path] = {"WINEPREFIX": home / "wine", "WINEDEBUG": "-all"}
    run("env", *(f"{name}={value}" for name, value in wine.items()), "wine", "winecfg", "-v", "win10")
    variables = {
        **wine,
        "WINEPATH": f"Z:{home}/Library/bin",
        # Microsoft's C library in place of Wine's, and no debugger that waits after a crash.
        "WINEDLLOVERRIDES": "ucrtbase,msvcp140,vcruntime140,vcruntime140_1=n,b;winedbg.exe=d",
        "KMP_AFFINITY": "disabled",  # OpenMP would ask about NUMA nodes, which Wine 8 cannot answer
    }
    # Under Wine 8, Python does not start if its output goes straight to a file.
    write_launcher(launcher, variables, f'wine {shlex.quote(str(home / "python.exe"))} "$@" 2>&1 | cat')


def set_up_arm(home: Path, launcher: Path) -> None:
    require("qemu-aarch64", ARM_LIBRARIES / "ld-linux-aarch64.so.1")
    install_python(home, "linux-aarch64")
    # Files under this root hide the host's. torch and LLVM learn about the processor from them.
    root, numbers = home / "root", range(os.cpu_count() or 1)
    write(root / "proc/cpuinfo", "".join(ARM_PROCESSOR.format(number=number) for number in numbers))
    for number in numbers:
        write(root / f"sys/devices/system/cpu/cpu{number}/regs/identification/midr_el1", ARM_MAIN_ID)
    (root / "lib").symlink_to(ARM_LIBRARIES)
    # `-0` makes the launcher the guest's `sys.executable`, so that the processes it starts are emulated too.
    qemu = "qemu-aarch64", "-cpu", "neoverse-n1", "-L", root, "-0", launcher, home / f"bin/python{VERSION}"
    write_launcher(launcher, {"PYTHONHOME": home}, f'exec {shlex.join(map(str, qemu))} "$@"')


GUESTS = {
    "windows": (set_up_windows, "x86_64-pc-windows-msvc", "Lib"),
    "arm": (set_up_arm, "aarch64-manylinux_2_28", f"lib/python{VERSION}"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("guest", choices=GUESTS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("requirements", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    set_up, platform, library = GUESTS[arguments.guest]
    home, launcher = arguments.folder.resolve() / "home", arguments.folder.resolve() / "python"
    require("micromamba", "uv")
    if not launcher.exists():
        set_up(home, launcher)
    if arguments.requirements:
        options = "--python", sys.executable, f"--python-platform={platform}", "--link-mode=copy", "--no-cache"
        run("uv", "pip", "install", *options, "--target", home / library / "site-packages", *arguments.requirements)
    compileall.compile_dir(home / library, rx=re.compile("/(tests?|triton|testing/_internal)/"), quiet=2)


if __name__ == "__main__":
    main()
