"""Generate text with what `write.py` exported: `python generate.py FOLDER`. It needs only stridewise-deploy."""

import json
import sys
import time
from pathlib import Path

import numpy as np

import stridewise_deploy

folder = Path(sys.argv[1])
text = json.loads((folder / "text.json").read_text())

begin = time.perf_counter()
step = stridewise_deploy.load(folder / "model.stridewise")
tokens = [int(step(np.array([text["prompt"]]), np.arange(len(text["prompt"]))))]
first = time.perf_counter()
while len(tokens) < len(text["eager"]):
    tokens.append(int(step(np.array([tokens[-1:]]), np.array([len(text["prompt"]) + len(tokens) - 1]))))
rate = (len(tokens) - 1) / (time.perf_counter() - first)

assert tokens == text["eager"]
print("".join(text["words"][token] for token in tokens))
print(f"the same tokens as eager: the first after {first - begin:.2f} s, and then {rate:.0f} a second")
