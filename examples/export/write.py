"""Quantise a language model to 8 bits, and export it with its key-value cache: `python write.py FOLDER`.

Needs `transformers`, and downloads a model of 270 MB from huggingface.co. `generate.py` then needs neither.
"""

import json
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

import stridewise

NAME, LONGEST, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 256, 32


class Int8(nn.Module):
    """A linear layer or an embedding, with a scale for each row."""

    def __init__(self, layer: nn.Linear | nn.Embedding) -> None:
        super().__init__()
        self.scale = nn.Buffer(layer.weight.abs().amax(1) / 127)
        self.codes = nn.Buffer((layer.weight / self.scale[:, None]).round().to(torch.int8))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.is_floating_point():
            return F.linear(x, self.codes.float()) * self.scale
        return self.codes[x] * self.scale[x, None]


class NextToken(TorchExportableModuleWithStaticCache):
    def forward(self, ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        return super().forward(ids, cache_position=positions)[0, -1].argmax()


torch.set_grad_enabled(False)
folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
for name, layer in list(model.named_modules()):
    if isinstance(layer, nn.Linear | nn.Embedding):
        model.set_submodule(name, Int8(layer))
model.generation_config.update(use_cache=True, cache_implementation="static")
step = NextToken(model, batch_size=1, max_cache_len=LONGEST, device=torch.device("cpu"))

question = [{"role": "user", "content": "What does a compiler do?"}]
prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")["input_ids"]
positions, count = torch.arange(prompt.shape[1]), torch.export.Dim("count", max=LONGEST - 1)
program = torch.export.export(step, (prompt, positions), dynamic_shapes=({1: count}, {0: count}))
# The second example gives one token a plan of its own.
stridewise.export(program, folder / "model.stridewise", examples=[(prompt[:, :1], positions[:1])])

tokens = [int(step(prompt, positions))]
for position in range(len(positions), len(positions) + TOKENS - 1):
    tokens.append(int(step(torch.tensor([tokens[-1:]]), torch.tensor([position]))))
words = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
(folder / "text.json").write_text(json.dumps({"prompt": prompt[0].tolist(), "eager": tokens, "words": words}))
