"""Who is compared with whom, and on what."""

from collections.abc import Sequence
from dataclasses import dataclass

from .workloads import ATTENTION, CLIFFS, DECODING, KERNELS, MODELS, PREFILL, TRAINING

COPY = "copy"
"""The memory floor: a plain copy of as many bytes as the workload must move."""

CONTENDERS = {
    "eager": None,
    "tracing alone": {"backend": "aot_eager"},
    "Inductor": {"backend": "inductor"},
    "Inductor, reduce-overhead": {"backend": "inductor", "mode": "reduce-overhead"},
    "Inductor, freezing": {"backend": "inductor", "options": {"freezing": True}},
    "stridewise": {"backend": "stridewise"},
    "stridewise, reduce-overhead": {"backend": "stridewise", "mode": "reduce-overhead"},
    "stridewise, freezing": {"backend": "stridewise", "options": {"freezing": True}},
    "stridewise, dynamic": {"backend": "stridewise", "dynamic": True},
    "stridewise, no padding": {"backend": "stridewise", "options": {"pad_strides": False}},
}


@dataclass(frozen=True)
class Study:
    workloads: Sequence[str]
    contenders: Sequence[str]
    ratios: Sequence[tuple[str, str]]
    """The columns after the times: one contender's time over another's."""
    unit: str


def studies(device: str) -> dict[str, Study]:
    usual = ["eager", "Inductor", "stridewise"]
    gains = [("eager", "stridewise"), ("Inductor", "stridewise")]
    captured = [] if device != "cuda" else [("Inductor, reduce-overhead", "stridewise, reduce-overhead")]
    frozen = "Inductor, freezing", "stridewise, freezing"
    dynamic = "stridewise, dynamic", "stridewise"
    unpadded = "stridewise, no padding", "stridewise"
    return {
        "kernels": Study(list(KERNELS), [COPY, *usual], gains, "µs"),
        "models": Study(list(MODELS), usual + [name for pair in captured for name in pair], gains + captured, "ms"),
        "decode": Study(list(DECODING), [COPY, *usual], [*gains, (COPY, "stridewise")], "ms"),
        "prefill": Study(list(PREFILL), usual, gains, "ms"),
        "attention": Study(list(ATTENTION), usual, gains, "ms"),
        "training": Study(list(TRAINING), usual, gains, "ms"),
        "cliffs": Study(list(CLIFFS), ["eager", "stridewise"], gains[:1], "µs"),
        "freezing": Study([name for name in MODELS if "train" not in name], frozen, [frozen], "ms"),
        "dynamic": Study([*KERNELS, "minilm_query", "bert_base"], dynamic, [dynamic], "µs"),
        "optimizer": Study(["adamw_step"], usual, gains, "µs"),
        "padding": Study(["rows_of_1001", "rows_of_50257"], unpadded, [unpadded], "µs"),
        "start-up": Study(["minilm_query", "resnet50", "gpt2_train"], ["tracing alone", *usual[1:]], gains[1:], "s"),
    }
