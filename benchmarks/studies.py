"""Who is compared with whom, and on what."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from .workloads import ATTENTION, AWKWARD, CLIFFS, DECODING, EXPERTS, KERNELS, MODELS, PREFILL, TRAINING

COPY = "copy"
"""The memory floor: a plain copy of as many bytes as the workload must move."""

CONTENDERS = {
    "eager": None,
    "tracing alone": {"backend": "aot_eager"},
    "Inductor": {"backend": "inductor"},
    "Inductor, reduce-overhead": {"backend": "inductor", "mode": "reduce-overhead"},
    "Inductor, max-autotune": {"backend": "inductor", "mode": "max-autotune"},
    "Inductor, freezing": {"backend": "inductor", "options": {"freezing": True}},
    "stridewise": {"backend": "stridewise"},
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
    def against_inductor(workloads: Iterable[str], unit: str, mode: str, floor: bool = False) -> Study:
        """On a GPU, Inductor also runs in the mode that is its best for these workloads."""
        peers = ["eager", "Inductor", *([f"Inductor, {mode}"] if device == "cuda" else [])]
        ratios = [(peer, "stridewise") for peer in [*peers, *[COPY] * floor]]
        return Study(list(workloads), [*[COPY] * floor, *peers, "stridewise"], ratios, unit)

    usual = ["eager", "Inductor", "stridewise"]
    gains = [("eager", "stridewise"), ("Inductor", "stridewise")]
    frozen = "Inductor, freezing", "stridewise, freezing"
    dynamic = "stridewise, dynamic", "stridewise"
    unpadded = "stridewise, no padding", "stridewise"
    return {
        "kernels": against_inductor(KERNELS, "µs", "reduce-overhead", floor=True),
        "awkward": Study(list(AWKWARD), [COPY, *usual], [*gains, (COPY, "stridewise")], "µs"),
        "models": against_inductor(MODELS, "ms", "reduce-overhead"),
        "decode": against_inductor(DECODING, "ms", "max-autotune", floor=True),
        "prefill": against_inductor(PREFILL, "ms", "reduce-overhead"),
        "experts": against_inductor(EXPERTS, "µs", "reduce-overhead"),
        "attention": against_inductor(ATTENTION, "ms", "max-autotune"),
        "training": against_inductor(TRAINING, "ms", "reduce-overhead"),
        "cliffs": Study(list(CLIFFS), ["eager", "stridewise"], gains[:1], "µs"),
        "freezing": Study([name for name in MODELS if "train" not in name], frozen, [frozen], "ms"),
        "dynamic": Study([*KERNELS, "minilm_query", "bert_base"], dynamic, [dynamic], "µs"),
        "optimizer": Study(["adamw_step"], usual, gains, "µs"),
        "padding": Study(["rows_of_1001", "rows_of_50257"], unpadded, [unpadded], "µs"),
        "start-up": Study(["minilm_query", "resnet50", "gpt2_train"], ["tracing alone", *usual[1:]], gains[1:], "s"),
    }
