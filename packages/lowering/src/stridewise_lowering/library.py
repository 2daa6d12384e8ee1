"""What is known of torch's functions. Later stages read it from a call's fields, and never look at its name."""

from dataclasses import replace
from typing import TypeVar

from stridewise_ir import Call, Product, Routine, Step

_S = TypeVar("_S", bound=Step)

_ATTENTION = [f"_scaled_dot_product_{kind}_attention" for kind in ("flash", "efficient", "cudnn")]
_ROUTINES = {
    **dict.fromkeys(("mm", "addmm", "bmm", "baddbmm", "_addmm_activation"), Routine.MATMUL),
    **dict.fromkeys(("_int_mm", "_scaled_mm", "_scaled_mm_v2"), Routine.MATMUL),
    **dict.fromkeys(("mv", "addmv", "dot"), Routine.VECTOR_PRODUCT),
    **dict.fromkeys(_ATTENTION, Routine.ATTENTION),
    **{f"{name}_backward": Routine.ATTENTION_GRADIENT for name in _ATTENTION},
    "convolution": Routine.CONVOLUTION,
    "convolution_backward": Routine.CONVOLUTION_GRADIENT,
    "getitem": Routine.SELECTION,
}
_DRAWS = {
    *("rand", "rand_like", "randn", "randn_like", "randint", "randint_like"),
    *("bernoulli", "native_dropout", "uniform", "normal_functional"),
}
_QUEUED = {
    *_ROUTINES,
    *_DRAWS,
    *("sort", "argsort", "topk", "empty_strided", "native_dropout_backward", "clone", "copy", "copy_", "_to_copy"),
    *("cudnn_batch_norm", "cudnn_batch_norm_backward", "max_pool2d_with_indices_backward"),
    *("_embedding_bag", "_embedding_bag_forward_only", "nonzero_static", "repeat_interleave"),
    *("multilabel_margin_loss_forward", "multilabel_margin_loss_backward"),
}


def described(step: _S) -> _S:
    """The step, with the facts of every call in it filled in."""
    if isinstance(step, Product):
        return replace(step, library=described(step.library))
    if not isinstance(step, Call) or not isinstance(step.function, str):
        return step
    name = _short_name(step.function)
    routine = _ROUTINES.get(name, Routine.OTHER)
    # With dropout this one keeps its seed on the host, where its gradient cannot read it under capture.
    seeds_on_host = "efficient_attention" in name and any(isinstance(x, float) and x for x in step.args)
    reads_a_size = name == "repeat_interleave" and step.kwargs.get("output_size") is None
    return replace(
        step,
        routine=routine,
        only_queues=name in _QUEUED and not (seeds_on_host or reads_a_size),
        draws=name in _DRAWS or (routine is Routine.ATTENTION and step.effect),
        decomposition=tuple(map(described, step.decomposition)),
    )


def _short_name(path: str) -> str:
    """ "mm" for ATen's operator and for torch's function. Operators of other namespaces keep their whole path."""
    if path.startswith("torch.ops.aten."):
        return path.split(".")[3]
    return path.removeprefix("torch.").removeprefix("Tensor.").removeprefix("operator.")
