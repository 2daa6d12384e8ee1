"""Time causal `flex_attention` with a bias for distance, and the same as masked dot-product attention."""

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.benchmark import Timer

LENGTH = 1024


@torch.no_grad()
def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    q, k, v = (torch.randn(1, 8, LENGTH, 64, device=device) for _ in range(3))
    blocks = create_block_mask(lambda b, h, i, j: i >= j, None, None, LENGTH, LENGTH, device=device)

    def flexible(q, k, v):
        return flex_attention(q, k, v, lambda score, b, h, i, j: score + 0.01 * (j - i), blocks)

    def masked(q, k, v):
        j = torch.arange(LENGTH, device=device)
        i = j[:, None]
        return F.scaled_dot_product_attention(q, k, v, torch.where(i >= j, 0.01 * (j - i), -torch.inf))

    for function in flexible, masked:
        for backend in None, "inductor", "stridewise":
            run = torch.compile(function, backend=backend) if backend else function
            torch.testing.assert_close(run(q, k, v), masked(q, k, v), rtol=1e-3, atol=1e-3)
            timer = Timer("run(q, k, v)", globals=locals(), num_threads=torch.get_num_threads())
            seconds = timer.blocked_autorange(min_run_time=1).median
            print(f"{function.__name__}, {backend or 'eager'}: {seconds * 1e3:.2f} ms")


if __name__ == "__main__":
    main()
