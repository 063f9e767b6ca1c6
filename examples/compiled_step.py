"""One attention layer's decode step under `torch.compile`. It compiles once, and on a GPU replays as a CUDA graph."""

import torch
from torch import Tensor

import samebits

HEADS, KV_HEADS, HEAD_DIM, CAPACITY = 8, 2, 64, 1024


class Layer(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        # Buffers have fixed addresses, which a graph needs for what it writes.
        self.k_cache = torch.nn.Buffer(torch.empty(1, KV_HEADS, CAPACITY, HEAD_DIM, dtype=torch.bfloat16))
        self.v_cache = torch.nn.Buffer(torch.empty_like(self.k_cache))
        self.weight = torch.nn.Buffer(torch.randn((HEADS + 2 * KV_HEADS) * HEAD_DIM, 256).bfloat16() / 16)
        self.inv_freq = torch.nn.Buffer(1e4 ** -(torch.arange(0, HEAD_DIM, 2) / HEAD_DIM))

    def forward(self, x: Tensor, position: Tensor, seq_lens: Tensor) -> Tensor:
        """`x` is `[1, n, 256]`. The other two are tensors, so a new length is not a new graph."""
        heads = samebits.linear(x, self.weight).view(1, x.shape[1], -1, HEAD_DIM).transpose(1, 2)
        q, k, v = heads.split([HEADS, KV_HEADS, KV_HEADS], 1)
        samebits.kv_write(self.k_cache, self.v_cache, samebits.rope(k, position, self.inv_freq), v, position)
        return samebits.attention(samebits.rope(q, position, self.inv_freq), self.k_cache, self.v_cache, seq_lens)


def main(length: int = 100) -> None:
    layer, x, counts = Layer(), torch.randn(1, length, 256).bfloat16(), torch.arange(length + 1)[:, None]
    step = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    # Each replay overwrites the last one's result.
    rows = [step(x[:, i : i + 1].clone(), counts[i].clone(), counts[i + 1].clone()).clone() for i in range(length)]
    same = torch.equal(torch.cat(rows, 2), layer(x, counts[0], counts[length]))
    print(f"{length} compiled steps have the bits of one eager prefill: {same}")


if __name__ == "__main__":
    with torch.device("cuda" if samebits.device_facts().sm else "cpu"):
        main()
