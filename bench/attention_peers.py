"""The attention benchmarks' kernels, ours and the peers', behind two calling conventions.

Each is made for one call's lengths, which is when a peer plans, and is then called as `run(q, k, v)`. It returns a
tensor like `q`, or raises `NotImplementedError` when it is made.

- Made for an `AttentionCall`, it takes `q [rows, Hq, D]` and caches `[pages, page size, Hkv, D]`.
- Made for a `Shape`, it takes `q [B, n, Hq, D]` and caches `[tokens, Hkv, D]` in which the sequences lie end to end.

MLA's peer is made in the first way, and takes one cache.
"""

import importlib.metadata
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import samebits
from drawn import MLA_CONTENT, MLA_ROTARY, AttentionCall, Request

Kernel = Callable[[Tensor, Tensor, Tensor], Tensor]
PAGE = 64
FLASH3_FORMS = ("unplanned", "planned", "one split")
# What a peer raises for a call that it does not take, or for a module that it cannot build.
REFUSALS = (RuntimeError, ValueError, OSError)


@dataclass(frozen=True)
class Shape:
    lens: tuple[int, ...]
    rows: int = 1
    q_heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    value_dim: int | None = None
    """`None` is `head_dim`. The peers take no other."""

    @property
    def batch(self) -> int:
        return len(self.lens)

    @property
    def uniform(self) -> bool:
        return len(set(self.lens)) == 1

    @property
    def call(self) -> AttentionCall:
        requests = [Request(self.rows, keys) for keys in self.lens]
        return AttentionCall("listed", self.q_heads, self.kv_heads, self.head_dim, requests)

    def cache_bytes(self, element_bytes: int = 2) -> int:
        return sum(self.lens) * self.kv_heads * (self.head_dim + (self.value_dim or self.head_dim)) * element_bytes

    def page_starts(self, page: int) -> list[int]:
        return [0, *accumulate(length // page for length in self.lens)]

    def block_table(self, page: int) -> Tensor:
        """Entries past a sequence's end are unused, but still name a page."""
        starts = self.page_starts(page)
        return (ints(starts[:-1])[:, None] + ints(range(max(self.lens) // page))).clamp(max=starts[-1] - 1)


def ints(values: Any) -> Tensor:
    return torch.tensor(list(values), dtype=torch.int32, device="cuda")


def offsets(counts: Iterable[int]) -> Tensor:
    return ints(accumulate(counts, initial=0))


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


def flash3_version() -> str:
    return f"FlashAttention 3 of vLLM {importlib.metadata.version('vllm')}"


def flashinfer_version() -> str:
    return f"FlashInfer {importlib.metadata.version('flashinfer-python')}"


@cache
def _workspace(owner: str) -> Tensor:
    return torch.zeros(1 << 30, dtype=torch.uint8, device="cuda")


def ragged_flash3(form: str, call: AttentionCall, table: Tensor | None, page: int | None) -> Kernel:
    """vLLM's build, in one of `FLASH3_FORMS`. With no table, the caches have one page for each sequence."""
    from vllm.vllm_flash_attn.flash_attn_interface import flash_attn_varlen_func, get_scheduler_metadata

    rows, keys = zip(*call.requests, strict=True)
    row_offsets, lens = offsets(rows), ints(keys)
    lengths = {"max_seqlen_q": max(rows), "max_seqlen_k": max(keys), "cu_seqlens_q": row_offsets}
    # vLLM allows 32 splits in the steps that it captures, and otherwise leaves the count to the kernel.
    splits = {"unplanned": 0, "planned": 32 if sum(rows) <= 512 else 0, "one split": 1}[form]
    plan = None
    if form != "unplanned":
        plan = get_scheduler_metadata(
            len(rows), num_heads_q=call.q_heads, num_heads_kv=call.kv_heads, headdim=call.head_dim,
            cache_seqlens=lens, page_size=page, causal=True, num_splits=splits, **lengths,
        )  # fmt: skip
    return partial(
        flash_attn_varlen_func, seqused_k=lens, block_table=table, causal=True, scheduler_metadata=plan,
        num_splits=splits, fa_version=3, **lengths,
    )  # fmt: skip


def _page_lists(keys: Iterable[int], table: Tensor, page: int) -> tuple[Tensor, Tensor]:
    """A block table as FlashInfer takes it: offsets into one list of the pages in use, and that list."""
    pages = [-(-count // page) for count in keys]
    return offsets(pages), table[ints(range(table.shape[1])) < ints(pages)[:, None]]


def ragged_flashinfer(backend: str, call: AttentionCall, table: Tensor, page: int) -> Kernel:
    import flashinfer

    rows, keys = zip(*call.requests, strict=True)
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(_workspace("flashinfer"), "NHD", backend=backend)
    wrapper.plan(
        offsets(rows), *_page_lists(keys, table, page), ints((count - 1) % page + 1 for count in keys),
        call.q_heads, call.kv_heads, call.head_dim, page, causal=True, q_data_type=torch.bfloat16,
    )  # fmt: skip
    # With no `out`, it would spend a launch on clearing one.
    return lambda q, k, v: wrapper.run(q, (k, v), out=torch.empty_like(q))


def flashinfer_mla(
    backend: str, scale: float, call: AttentionCall, table: Tensor, page: int
) -> Callable[[Tensor, Tensor], Tensor]:
    """Takes `q [rows, H, 576]` and a cache `[pages, page size, 576]`, and gives `[rows, H, 512]`."""
    import flashinfer

    rows, keys = zip(*call.requests, strict=True)
    wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(_workspace("flashinfer"), backend=backend)
    wrapper.plan(
        offsets(rows), *_page_lists(keys, table, page), ints(keys), call.q_heads, MLA_CONTENT, MLA_ROTARY, page,
        causal=max(rows) > 1, sm_scale=scale, q_data_type=torch.bfloat16, kv_data_type=torch.bfloat16,
    )  # fmt: skip
    return lambda q, latents: wrapper.run(*q.split(MLA_CONTENT, -1), *latents.split(MLA_CONTENT, -1))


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


def _pages(k: Tensor, v: Tensor, page: int = PAGE) -> tuple[Tensor, Tensor]:
    return k.unflatten(0, (-1, page)), v.unflatten(0, (-1, page))


def flash3(form: str, shape: Shape) -> Kernel:
    """Over the same layout as ours."""
    table, page = (None, None) if shape.uniform else (shape.block_table(PAGE), PAGE)
    run = ragged_flash3(form, shape.call, table, page)
    return lambda q, k, v: run(q.flatten(0, 1), *_pages(k, v, page or shape.lens[0])).view(q.shape)


def flashinfer_paged(shape: Shape) -> Kernel:
    run = ragged_flashinfer("fa2", shape.call, shape.block_table(PAGE), PAGE)
    return lambda q, k, v: run(q.flatten(0, 1), *_pages(k, v)).view(q.shape)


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


# A peer's time is that of its fastest form.
PEERS: dict[str, list[Callable[[Shape], Kernel]]] = {
    "cudnn": [partial(sdpa, SDPBackend.CUDNN_ATTENTION)],
    "flash": [partial(sdpa, SDPBackend.FLASH_ATTENTION)],
    "flash3": [partial(flash3, form) for form in FLASH3_FORMS],
    "flashinfer": [flashinfer_paged],
    "xqa": [xqa],
}
