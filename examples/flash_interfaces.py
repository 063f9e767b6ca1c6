"""Code written for FlashAttention 2 and for FlashMLA, with only the imports changed.

Each part verifies four drafted tokens in one call, then decodes them one at a time, and compares the bits.
"""

import torch
from torch import Tensor

import samebits
from samebits.integrations.flash_attn import flash_attn_with_kvcache
from samebits.integrations.flash_mla import flash_mla_with_kvcache, get_mla_metadata

BATCH, DRAFTS, PAGE, PAGES_EACH = 2, 4, 256, 2


def pages(*token_shape: int) -> Tensor:
    return torch.randn(BATCH * PAGES_EACH, PAGE, *token_shape).bfloat16()


def flash_attn_bits_match(block_table: Tensor, lens: Tensor) -> bool:
    caches = pages(2, 64), pages(2, 64)
    angles = torch.arange(PAGES_EACH * PAGE)[:, None] * 1e4 ** -(torch.arange(32) / 32)
    rotary = angles.cos().bfloat16(), angles.sin().bfloat16()

    def step(qkv: Tensor, lens: Tensor) -> Tensor:
        q, k, v = qkv.split([8, 2, 2], 2)
        return flash_attn_with_kvcache(q, *caches, k, v, *rotary, lens, block_table=block_table, causal=True)

    qkv = torch.randn(BATCH, DRAFTS, 12, 64).bfloat16()
    return torch.equal(step(qkv, lens), torch.cat([step(row, lens + i) for i, row in enumerate(qkv.split(1, 1))], 1))


def flash_mla_bits_match(block_table: Tensor, lens: Tensor) -> bool:
    cache = pages(1, 576)

    def step(q: Tensor, lens: Tensor) -> Tensor:
        lens = lens + q.shape[1]  # here the cache already holds the new keys
        metadata, num_splits = get_mla_metadata(lens, q.shape[1] * q.shape[2], 1)
        return flash_mla_with_kvcache(q, cache, block_table, lens, 512, metadata, num_splits, causal=True)[0]

    q = torch.randn(BATCH, DRAFTS, 16, 576).bfloat16()
    return torch.equal(step(q, lens), torch.cat([step(row, lens + i) for i, row in enumerate(q.split(1, 1))], 1))


def main() -> None:
    block_table, lens = torch.randperm(BATCH * PAGES_EACH).view(BATCH, -1).int(), torch.tensor([254, 400]).int()
    print("flash_attn: verifying has the bits of decoding:", flash_attn_bits_match(block_table, lens))
    print("flash_mla: verifying has the bits of decoding:", flash_mla_bits_match(block_table, lens))


if __name__ == "__main__":
    with torch.device("cuda" if samebits.device_facts().sm else "cpu"):
        main()
