"""Runs each recipe of docs/libraries.md as it is written, on a tiny model, compiled and in eager."""

import os
import re
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import stridewise
from stridewise import entry

PAGE = (Path(__file__).parents[1] / "docs/libraries.md").read_text(encoding="utf-8")
RECIPES = dict(re.findall(r"^### (.*?)\n.*?```py\n(.*?)```", PAGE, re.MULTILINE | re.DOTALL))
SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": 99}


def language_model(device="cpu"):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(**SMALL, num_key_value_heads=2, initializer_range=0.2, eos_token_id=None, pad_token_id=0)
    return {"model": LlamaForCausalLM(config).to(device).eval(), "prompt": torch.randint(1, 99, (2, 5), device=device)}


def classifier():
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3))
    x, y = torch.randn(12, 8), torch.randint(3, (12,))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    return {"model": model, "optimizer": optimizer, "loader": DataLoader(TensorDataset(x, y), 4), "x": x}


def fine_tuning():
    return language_model() | {"dataset": [{"input_ids": x, "labels": x} for x in torch.randint(1, 99, (8, 7))]}


def lightning_module():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = given["model"]

        def training_step(self, batch, _):
            loss = nn.functional.cross_entropy(self.model(batch[0]), batch[1])
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return given["optimizer"]

    given = classifier()
    return given | {"module": Module()}


def diffusion():
    from diffusers import DDIMPipeline, DDIMScheduler, UNet2DModel

    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    unet = UNet2DModel(8, block_out_channels=(8, 8), layers_per_block=1, norm_num_groups=2, **blocks)
    return {"pipeline": DDIMPipeline(unet.eval(), DDIMScheduler())}


def sentence_encoder():
    from sentence_transformers import SentenceTransformer
    from transformers import BertConfig, BertModel, BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefg"]
    BertTokenizer(vocab={word: at for at, word in enumerate(words)}).save_pretrained("encoder")
    BertModel(BertConfig(**SMALL, initializer_range=0.2)).save_pretrained("encoder")
    return {"model": SentenceTransformer("encoder"), "sentences": ["a b c", "g f e d c b", "d", "e e a g"]}


def losses(names):
    return [x["loss"] for x in names["trainer"].state.log_history if "loss" in x]


def parameters(names):
    return [x.detach().cpu() for x in names["model"].parameters()]


CASES = {
    "Trainer with LoRA": (fine_tuning, losses),
    "accelerate": (classifier, parameters),
    "Lightning": (lightning_module, parameters),
    "`generate` on a CPU": (language_model, lambda names: names["tokens"]),
    "`generate` on a GPU": (lambda: language_model("cuda"), lambda names: names["tokens"]),
    "torchao": (language_model, lambda names: names["logits"]),
    "diffusers": (diffusion, lambda names: names["images"]),
    "sentence-transformers": (sentence_encoder, lambda names: names["embeddings"]),
    "Gradients of gradients": (classifier, lambda names: [x.grad for x in names["model"].parameters()][:3]),
}
"""What each recipe takes for granted, and what comes of it."""

GRAPHS = {"`generate` on a CPU": 2, "sentence-transformers": 1}
"""Where the page says how many are compiled."""


def test_every_recipe_has_a_case():
    assert list(RECIPES) == list(CASES)


def outcome(title, stance):
    from accelerate.state import AcceleratorState

    prepare, read = CASES[title]
    replace = stridewise.replace_inductor
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ))
        stack.enter_context(patch.object(stridewise, "replace_inductor", lambda: stack.enter_context(replace())))
        stack.enter_context(torch.compiler.set_stance(stance))
        stack.callback(AcceleratorState._reset_state, reset_partial_state=True)
        torch.manual_seed(0)
        names = prepare() | {"torch": torch, "stridewise": stridewise}
        exec(RECIPES[title], names)
        return read(names)


@pytest.mark.libraries
@pytest.mark.parametrize("title", [pytest.param(x, marks=[pytest.mark.gpu] if "GPU" in x else []) for x in CASES])
def test_a_recipe_compiles_and_agrees_with_eager(title, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    torch._dynamo.reset()
    compile_traced, compiled = entry.compile_traced, []

    def compile_and_count(*args):
        compiled.append(compile_traced(*args))  # not a call that Dynamo abandons, to trace again with constant floats
        return compiled[-1]

    monkeypatch.setattr(entry, "compile_traced", compile_and_count)
    expected = outcome(title, "force_eager")
    assert not compiled
    actual = outcome(title, "default")
    assert compiled
    assert len(compiled) == GRAPHS.get(title, len(compiled))
    assert len(expected)
    assert_close(actual, expected, rtol=1e-4, atol=1e-4)
