"""The calls of the attention ops. On a GPU they are large enough that their parts take other schedules."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import samebits
from samebits.check.case import Case, Inputs, Results, Setting, Tensors
from samebits.check.layouts import locate

FLOAT8 = torch.float8_e4m3fn
"""A case holds such a cache as bytes, because torch has few ops for float8."""

_MLA_SCALE = 192**-0.5


def _lengths(positions: Tensor, key_starts: Tensor | None) -> Tensor:
    return positions[:, -1] + (1 if key_starts is None else 1 + key_starts)


def _visible(positions: Tensor, capacity: int, key_starts: Tensor | None) -> Tensor:
    """The mask `[B, 1, n, capacity]` that torch needs for the same keys."""
    keys = torch.arange(capacity, device=positions.device) - (0 if key_starts is None else key_starts[:, None, None])
    return ((keys >= 0) & (keys <= positions[..., None]))[:, None]


def _sdpa_lacks(inputs: Inputs) -> frozenset[str]:
    """Its fused GPU kernels need aligned rows."""
    return frozenset({"pages", "alignment"} if inputs.on_gpu else {"pages"})


def attention_case(
    inputs: Inputs, batch: int, rows: int, q_heads: int, kv_heads: int, head_dim: int, keys: int, float8: bool = False
) -> Case:
    """With `float8`, the call also has a window, a soft cap and sinks."""
    window, softcap = (keys * 3 // 4, 30.0) if float8 else (None, None)

    def ours(q: Tensor, k: Tensor, v: Tensor, positions: Tensor, **options: Any) -> Results:
        k, v = (k.view(FLOAT8), v.view(FLOAT8)) if float8 else (k, v)
        lengths = _lengths(positions, options.get("key_starts"))
        return samebits.attention(q, k, v, lengths, window=window, softcap=softcap, return_lse=True, **options)

    def theirs(q: Tensor, k: Tensor, v: Tensor, positions: Tensor, **options: Any) -> Results:
        mask = _visible(positions, k.shape[2], options.get("key_starts"))
        return (scaled_dot_product_attention(q, k, v, mask, enable_gqa=True),)

    def settings(tensors: Tensors) -> list[Setting]:
        found = []
        for schedule in ("whole", "split", "balanced", "prefill"):
            plan = samebits.plan_attention(
                len(tensors["q"]), rows, q_heads, kv_heads, head_dim, keys, dtype=inputs.dtype, window=window,
                cache_dtype=FLOAT8 if float8 else None, schedule=schedule, device=inputs.device,
            )  # fmt: skip
            found += [Setting(plan.workspace_bytes, {"schedule": schedule})] if plan.supported else []
        return found

    def cache() -> tuple[str, Tensor]:
        values = inputs.normal(batch, kv_heads, keys, head_dim)
        # A lone KV head goes whole to every shard, so that sharding changes the size of its group.
        return "bhs-" if kv_heads > 1 else "b-s-", values.to(FLOAT8).view(torch.uint8) if float8 else values

    tensors = {
        "q": ("bhr-", inputs.normal(batch, q_heads, rows, head_dim)),
        "k": cache(),
        "v": cache(),
        "positions": ("br", inputs.positions(batch, rows, keys)),
        "out": ("bhr-", inputs.blank(batch, q_heads, rows, head_dim)),
        **({"sinks": ("h", inputs.normal(q_heads))} if float8 else {}),
    }
    return Case.of(
        ours, ("bhr-", "bhr"), tensors, settings=settings, torch_kernel=None if float8 else theirs,
        torch_lacks=_sdpa_lacks(inputs),
    )  # fmt: skip


def attention(inputs: Inputs) -> Iterator[Case]:
    if inputs.on_gpu:
        yield attention_case(inputs, 64, 8, 8, 2, 128, 3000)
        yield attention_case(inputs, 4, 300, 8, 2, 128, 5000)
        yield attention_case(inputs, 9, 5, 12, 1, 64, 3000, float8=True)
    else:
        yield attention_case(inputs, 9, 18, 4, 2, 64, 1200)
        yield attention_case(inputs, 3, 3, 3, 1, 40, 300, float8=True)


def _mla_case(inputs: Inputs, batch: int, rows: int, heads: int, keys: int, topk: int | None = None) -> Case:
    def ours(q: Tensor, cache: Tensor, positions: Tensor, picks: Tensor | None = None, **options: Any) -> Results:
        if picks is None:
            options["seq_lens"] = _lengths(positions, options.get("key_starts"))
        else:
            pages, offsets = locate(picks.flatten(1), cache.shape[1], options.pop("block_table", None))
            options["indices"] = (pages * cache.shape[1] + offsets).reshape(picks.shape)
        return samebits.mla_attention(q, cache, scale=_MLA_SCALE, return_lse=True, **options)

    def theirs(q: Tensor, cache: Tensor, positions: Tensor, **options: Any) -> Results:
        """The heads go in as rows, or torch would copy the cache for each."""
        mask = _visible(positions, cache.shape[1], options.get("key_starts")).repeat(1, 1, q.shape[1], 1)
        folded, keys = q.flatten(1, 2)[:, None], cache[:, None]
        out = scaled_dot_product_attention(folded, keys, keys[..., :512], mask, scale=_MLA_SCALE)
        return (out[:, 0].unflatten(1, q.shape[1:3]),)

    def settings(tensors: Tensors) -> list[Setting]:
        found = []
        choices: list[dict[str, Any]] = [{"schedule": name} for name in ("whole", "split", "balanced")]
        for options in [*choices, {"kernel": "mma"}]:
            plan = samebits.plan_mla_attention(
                len(tensors["q"]), rows, heads, keys, dtype=inputs.dtype, topk=topk, device=inputs.device, **options
            )
            found += [Setting(plan.workspace_bytes, options)] if plan.supported else []
        return found

    positions = inputs.positions(batch, rows, keys)
    tensors = {
        "q": ("bhr-", inputs.normal(batch, heads, rows, 576)),
        "cache": ("bs-", inputs.normal(batch, keys, 576)),
        "positions": ("br", positions),
        "out": ("bhr-", inputs.blank(batch, heads, rows, 512)),
    }
    if topk is None:
        fields: dict[str, Any] = {"torch_kernel": theirs, "torch_lacks": _sdpa_lacks(inputs)}
    else:
        tensors["picks"] = ("br-", inputs.integers(0, 1 << 30, batch, rows, topk) % (positions[..., None] + 1))
        fields = {"lacks": frozenset({"padding"})}
    return Case.of(ours, ("bhr-", "bhr"), tensors, settings=settings, **fields)


def mla_attention(inputs: Inputs) -> Iterator[Case]:
    if inputs.on_gpu:
        yield _mla_case(inputs, 64, 3, 16, 2000)
        yield _mla_case(inputs, 2, 9, 128, 9000)
        yield _mla_case(inputs, 9, 4, 64, 3000, topk=1000)
    else:
        yield _mla_case(inputs, 2, 3, 12, 600)
        yield _mla_case(inputs, 2, 2, 3, 200, topk=150)


def merge_attention(inputs: Inputs) -> Iterator[Case]:
    def ours(outs: Tensor, lses: Tensor, out: Tensor) -> Results:
        return samebits.merge_attention(outs, lses, out=out)

    def theirs(outs: Tensor, lses: Tensor, out: Tensor) -> Results:
        return (outs * lses.softmax(0)[..., None]).sum(0).to(out.dtype), lses.logsumexp(0)

    shape = (9, 32, 70, 128) if inputs.on_gpu else (3, 4, 20, 72)
    tensors = {
        "outs": ("-bhr-", inputs.normal(5, *shape)),
        "lses": ("-bhr", inputs.normal(5, *shape[:-1], dtype=torch.float32)),
        "out": ("bhr-", inputs.blank(*shape)),
    }
    yield Case.of(ours, ("bhr-", "bhr"), tensors, torch_kernel=theirs)
