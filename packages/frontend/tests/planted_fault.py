"""Targets that compute a cosine wherever a kernel asks for a sine."""

from dataclasses import replace

from stridewise_codegen_numba import NumbaTarget
from stridewise_codegen_triton import TritonTarget
from stridewise_ir import Apply, Op, apply, rewrite_stores


class Faulty:
    def compile(self, kernels):
        def mistake(node):
            return apply(Op.COS, *node.args) if isinstance(node, Apply) and node.op is Op.SIN else node

        return super().compile([replace(k, stores=rewrite_stores(k.stores, rule=mistake)) for k in kernels])


class FaultyNumba(Faulty, NumbaTarget):
    pass


class FaultyTriton(Faulty, TritonTarget):
    pass
