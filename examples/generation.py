"""Generate text with a compiled language model and a key-value cache that grows.

Needs `transformers`, and downloads a model of 350 MB from huggingface.co.
"""

import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME, TOKENS = "distilbert/distilgpt2", 24

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME).to(device)
prompt = tokenizer("The first thing to know about compilers is", return_tensors="pt").to(device)


def generate() -> tuple[str, float]:
    begin = time.perf_counter()
    tokens = model.generate(**prompt, min_new_tokens=TOKENS, max_new_tokens=TOKENS, do_sample=False, pad_token_id=0)
    return tokenizer.decode(tokens[0]), TOKENS / (time.perf_counter() - begin)


generate()
expected, eager_rate = generate()

model.forward = torch.compile(model.forward, backend="stridewise", fullgraph=True)
generate()  # compiles a graph for the prompt, and then graphs for one token and a cache of any length
text, rate = generate()

assert text == expected
print(text)
print(f"the same text as eager, at {rate:.0f} tokens a second against {eager_rate:.0f}")
