"""The attention benchmark's inputs, and each kernel behind one calling convention.

A kernel is made for a shape, then called as `run(q, k, v)` with `q [B, n, Hq, D]` and caches `[tokens, Hkv, D]` in
which the sequences lie end to end. It returns a tensor like `q`, or raises `NotImplementedError` when it is made.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import samebits

Kernel = Callable[[Tensor, Tensor, Tensor], Tensor]
PAGE = 64


@dataclass(frozen=True)
class Shape:
    lens: tuple[int, ...]
    rows: int = 1
    q_heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128

    @property
    def batch(self) -> int:
        return len(self.lens)

    @property
    def uniform(self) -> bool:
        return len(set(self.lens)) == 1

    def cache_bytes(self, element_bytes: int = 2) -> int:
        return 2 * sum(self.lens) * self.kv_heads * self.head_dim * element_bytes

    def page_starts(self, page: int) -> list[int]:
        return [0, *accumulate(length // page for length in self.lens)]

    def block_table(self, page: int) -> Tensor:
        """Entries past a sequence's end are unused, but still name a page."""
        starts = self.page_starts(page)
        return (ints(starts[:-1])[:, None] + ints(range(max(self.lens) // page))).clamp(max=starts[-1] - 1)


def ints(values: Any) -> Tensor:
    return torch.tensor(list(values), dtype=torch.int32, device="cuda")


def ours(shape: Shape, page: int | None = None, **options: Any) -> Kernel:
    page = page or (None if shape.uniform else PAGE)
    lens, table = ints(shape.lens), shape.block_table(page) if page else None

    def run(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k, v = (side.unflatten(0, (-1, page) if page else (shape.batch, -1)).transpose(1, 2) for side in (k, v))
        return samebits.attention(q.transpose(1, 2), k, v, lens, block_table=table, **options).transpose(1, 2)

    return run


def sdpa(backend: SDPBackend, shape: Shape) -> Kernel:
    # Only the flash backend's own op aligns a causal mask with the last key.
    verify = 1 < shape.rows < shape.lens[0]
    if not shape.uniform or (verify and backend != SDPBackend.FLASH_ATTENTION):
        raise NotImplementedError

    def run(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        heads = [q.transpose(1, 2), *(side.unflatten(0, (shape.batch, -1)).transpose(1, 2) for side in (k, v))]
        if verify:
            return torch.ops.aten._scaled_dot_product_flash_attention(*heads, is_causal=True)[0].transpose(1, 2)
        with sdpa_kernel(backend):
            out = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=shape.rows > 1, enable_gqa=True)
        return out.transpose(1, 2)

    return run


@cache
def _workspace(owner: str) -> Tensor:
    return torch.zeros(1 << 30, dtype=torch.uint8, device="cuda")


def _pages(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    return k.unflatten(0, (-1, PAGE)), v.unflatten(0, (-1, PAGE))


def flashinfer_paged(shape: Shape) -> Kernel:
    import flashinfer

    starts = shape.page_starts(PAGE)
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(_workspace("flashinfer"), "NHD", backend="fa2")
    wrapper.plan(
        ints(range(shape.batch + 1)) * shape.rows, ints(starts), ints(range(starts[-1])), ints([PAGE] * shape.batch),
        shape.q_heads, shape.kv_heads, shape.head_dim, PAGE, causal=shape.rows > 1, q_data_type=torch.bfloat16,
    )  # fmt: skip
    return lambda q, k, v: wrapper.run(q.flatten(0, 1), _pages(k, v)).view(q.shape)


def xqa(shape: Shape) -> Kernel:
    import flashinfer

    if shape.rows > 16:
        raise NotImplementedError
    table, lens = shape.block_table(PAGE), ints(shape.lens).to(torch.uint32)
    chain = ints((2 << row) - 1 for row in range(shape.rows))
    mask = chain.repeat(shape.batch, 1)[..., None].view(torch.uint16) if shape.rows > 1 else None
    workspace = _workspace("xqa").zero_()
    return lambda q, k, v: flashinfer.decode.xqa_batch_decode_with_kv_cache(
        q.flatten(0, 1), _pages(k, v), workspace, table, lens, max(shape.lens), shape.head_dim**-0.5,
        q_len_per_req=shape.rows, mask=mask,
    ).view(q.shape)  # fmt: skip


PEERS: dict[str, Callable[[Shape], Kernel]] = {
    "cudnn": partial(sdpa, SDPBackend.CUDNN_ATTENTION),
    "flash": partial(sdpa, SDPBackend.FLASH_ATTENTION),
    "flashinfer": flashinfer_paged,
    "xqa": xqa,
}
