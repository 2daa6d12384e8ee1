"""The private names of Triton that compiling and interpreting need."""

import hashlib
import linecache
import re
import threading
from typing import Any

import triton.language as tl
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction

from .ptx import avoiding_assembler_faults
from .source import Source

LANGUAGE_LOCK = threading.RLock()
"""The interpreter patches `triton.language` while it runs, so nothing else may use it then."""

_LAST_WITHOUT_WARP_GROUPS = 89
_STRICT = {"enable_fp_fusion": False, "enable_reflect_ftz": False, "debug": True, "sanitize_overflow": False}


def function_of(source: Source) -> Any:
    """The `triton.jit` function that the text defines. Triton, and tracebacks, find the text in `linecache`."""
    file = f"<stridewise {source.name} {hashlib.sha256(source.text.encode()).hexdigest()[:16]}>"
    linecache.cache[file] = len(source.text), None, source.text.splitlines(keepends=True), file
    namespace: dict[str, Any] = {"__name__": "generated", "_core": tl.core}
    exec(compile(source.text, file, "exec"), namespace)
    return namespace[source.name]


def compile_stages(source: Source, capability: int) -> dict[str, Any]:
    """The PTX, the cubin, and the metadata of the kernel.

    `triton.compile` would also hash Triton's whole installation, and write each stage to a cache of its own.
    """
    target = GPUTarget("cuda", capability, 32)
    backend = make_backend(target)
    architecture = f"sm{min(capability, _LAST_WITHOUT_WARP_GROUPS) if source.by_warps else capability}"
    options = backend.parse_options({**_STRICT, "arch": architecture, "num_warps": source.warps, "num_stages": 1})
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    with LANGUAGE_LOCK:
        function = function_of(source)
        if not isinstance(function, JITFunction):
            raise RuntimeError("Triton compiles nothing for a GPU while TRITON_INTERPRET is set")
        types = [(source.types,) * source.runs] if source.runs else source.types
        runs: list[tuple[int, ...]] = [(0, run) for run in range(source.runs)] or [()]
        hints = {(*run, number): [["tt.divisibility", 16]] for run in runs for number in source.aligned}
        tree = ASTSource(function, dict(zip(function.arg_names, types)), attrs=hints)
        functions = backend.get_codegen_implementation(options)
        module = tree.make_ir(target, options, functions, backend.get_module_map(), context)
    stages: dict[str, Any] = {}
    backend.add_stages(stages, options, tree.language)
    found: dict[str, Any] = {"target": target, **vars(options)}
    for name, stage in stages.items():
        module = stage(module, found)
        if name == "ttgir" and "sw.multiply_tiles" in source.text:
            _require_an_element_for_each_thread(str(module), source.warps)
        if name == "ptx":
            module = avoiding_assembler_faults(module)
            if source.resident:  # or ptxas saves registers by starting each load just before its use
                module = re.sub(r"\.reqntid.*", rf"\g<0>\n.minnctapersm {source.resident}", module)
        if name in ("ptx", "cubin"):
            found[name] = module
    return found


def _require_an_element_for_each_thread(ttgir: str, warps: int) -> None:
    """The matrix instruction exchanges values between threads, so it matters which thread Triton gives which."""
    plain = f"#ttg.blocked<{{sizePerThread = [1], threadsPerWarp = [32], warpsPerCTA = [{warps}], order = [0]}}>"
    for layout in set(re.findall(r"mma\.sync.*tensor<\d+xf32, (#[^>]*)>", ttgir)):
        if f"{layout} = {plain}" not in ttgir:
            raise RuntimeError(f"Triton chose the layout {layout} for a matrix instruction")


def interpreter() -> Any:
    """The module of Triton's interpreter, with `_patch_lang`, `interpreter_builder` and `TensorHandle`."""
    from triton.runtime import interpreter

    return interpreter


def patch_language(function: Any) -> Any:
    """Make `triton.language` compute with NumPy, and helpers callable, until the result's `restore()`."""
    patches = interpreter()._patch_lang(function.fn)
    patches.set_attr(JITFunction, "__call__", lambda helper, *args, **kwargs: helper.fn(*args, **kwargs))
    return patches
