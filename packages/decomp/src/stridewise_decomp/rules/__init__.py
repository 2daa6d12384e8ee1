"""The decompositions, one module to a family of operators."""

from stridewise_decomp.rules import (  # noqa: F401  (importing a module enters its decompositions)
    batch_norm,
    creators,
    embeddings,
    foreach,
    losses,
    norms,
    products,
    random,
    rearranging,
    reductions,
    resizing,
    selections,
    softmax,
    standalone,
    transformer,
)
