"""A third target: C for float32 arithmetic over strided loops, and the interpreter for every other kernel.

pip install ./examples/c_target
torch.compile(function, backend="stridewise", options={"target": "c"})
"""

import ctypes
import math
import subprocess
import tempfile
from pathlib import Path

from stridewise_ir import Apply, Axis, Const, DType, InterpreterTarget, Kernel, Load, Op, Sum, Symbol

FORMS = {Op.ADD: "{} + {}", Op.SUB: "{} - {}", Op.MUL: "{} * {}", Op.DIV: "{} / {}", Op.TANH: "tanhf({})"}
COMPILER = ["cc", "-O2", "-ffp-contract=off", "-shared", "-fPIC", "-xc", "-", "-lm", "-o"]


def to_c(kernel: Kernel) -> str | None:
    if kernel.inner or kernel.head or kernel.batched or any(s.mask is not None or s.combine for s in kernel.stores):
        return None
    names, body = {}, []
    for node in kernel.nodes:  # operands come first
        match node:
            case Axis() | Symbol() | Sum():
                continue  # an affine address prints as C
            case Const(dtype=DType.FLOAT32) if math.isfinite(node.value):
                value = node.value.hex()
            case Load(dtype=DType.FLOAT32, mask=None):
                value = f"{node.source}[{node.address}]"
            case Apply() if node.op in FORMS:
                value = FORMS[node.op].format(*(names[operand] for operand in node.args))
            case _:
                return None
        names[node] = f"v{len(names)}"
        body.append(f"  float {names[node]} = {value};")
    body += [f"  {store.target}[{store.address}] = {names[store.value]};" for store in kernel.stores]
    parameters = [f"float *{p}" for p in kernel.pointers] + [f"long {n}" for n in kernel.numbers]
    loops = [f"for (long {i} = 0; {i} < {i.extent}; {i}++)" for i in kernel.outer]
    return "\n".join(["#include <math.h>", f"void run({', '.join(parameters)}) {{", *loops, "{", *body, "}}"])


class CTarget(InterpreterTarget):
    fingerprint = "c 1"

    def source(self, kernel):
        return to_c(kernel) or super().source(kernel)

    def compile(self, kernels):
        return [self.build(c) if (c := to_c(k)) else InterpreterTarget().compile([k])[0] for k in kernels]

    def build(self, source):
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run([*COMPILER, f"{folder}/kernel.so"], input=source, text=True, check=True)
            return b"C" + Path(folder, "kernel.so").read_bytes()

    def load(self, code):
        if not code.startswith(b"C"):
            return super().load(code)
        with tempfile.NamedTemporaryFile() as file:
            Path(file.name).write_bytes(code[1:])
            run = ctypes.CDLL(file.name).run
        run.restype = None
        return lambda context, *arguments: run(*map(ctypes.c_long, arguments)) or 0  # no fault
