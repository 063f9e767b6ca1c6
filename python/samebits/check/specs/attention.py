"""attention and merge_attention."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import samebits
from samebits import DeviceFacts
from samebits.check.case import Case, Results, Setting, Tensors
from samebits.check.inputs import FLOAT8, Inputs
from samebits.check.shared import (
    BAD_QUERY_OPTIONS,
    every_query_argument,
    float8_pages,
    key_counts,
    long_table,
    many_sequences,
    planned,
    sdpa_lacks,
    visible_keys,
)
from samebits.check.spec import MOST, MOST_ROWS, NOT_FINITE, Arguments, Call, Limit, OpSpec, Size


def attention_case(
    inputs: Inputs, batch: int, rows: int, q_heads: int, kv_heads: int, head_dim: int, keys: int, float8: bool = False
) -> Case:
    """With `float8`, the call also has a window, a soft cap and sinks."""
    window, softcap = (keys * 3 // 4, 30.0) if float8 else (None, None)

    def ours(q: Tensor, k: Tensor, v: Tensor, positions: Tensor, **options: Any) -> Results:
        k, v = (k.view(FLOAT8), v.view(FLOAT8)) if float8 else (k, v)
        lengths = key_counts(positions, options.get("key_starts"))
        return samebits.attention(q, k, v, lengths, window=window, softcap=softcap, return_lse=True, **options)

    def theirs(q: Tensor, k: Tensor, v: Tensor, positions: Tensor, **options: Any) -> Results:
        mask = visible_keys(positions, k.shape[2], options.get("key_starts"))
        return (scaled_dot_product_attention(q, k, v, mask, enable_gqa=True),)

    def settings(tensors: Tensors) -> list[Setting]:
        found = []
        for schedule in ("whole", "split", "balanced", "prefill", "mixed"):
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
        torch_lacks=sdpa_lacks(inputs),
    )  # fmt: skip


def _attention_cases(inputs: Inputs) -> Iterator[Case]:
    if inputs.on_gpu:
        yield attention_case(inputs, 64, 8, 8, 2, 128, 3000)
        yield attention_case(inputs, 4, 300, 8, 2, 128, 5000)
        yield attention_case(inputs, 9, 5, 12, 1, 64, 3000, float8=True)
    else:
        yield attention_case(inputs, 9, 18, 4, 2, 64, 1200)
        yield attention_case(inputs, 3, 3, 3, 1, 40, 300, float8=True)


def _attention_example(inputs: Inputs, size: Size) -> Arguments:
    caches = {name: inputs.normal(size.batch, 2, size.keys, 16) for name in ("k_cache", "v_cache")}
    lengths = inputs.integers(size.rows, size.keys + 1, size.batch)
    return {
        "q": inputs.normal(size.batch, 4, size.rows, 16),
        **caches,
        "seq_lens": lengths,
        "window": 70,
        "return_lse": True,
    }


def _attention_in_full(inputs: Inputs) -> Iterator[Arguments]:
    yield every_query_argument(inputs, 16, 16) | float8_pages(inputs, 4, 2, 8, 16) | {
        "block_table": inputs.ints([[0, 1], [2, 3]]),
        "alibi_slopes": inputs.fractions(4),
        "key_starts": inputs.ints([1, 0]),
        "parents": inputs.ints([[-1, -1, 0]]),
        "schedule": "whole",  # which needs no room in the workspace
    }  # fmt: skip


def _tree(inputs: Inputs, nodes: int) -> Tensor:
    """Mostly deep chains, with branches and a few more roots."""
    counts = torch.arange(nodes) + 1
    return (counts - 1).where(inputs.fractions(nodes) < 0.6, inputs.integers(0, 1 << 20, nodes) % counts) - 1


def _attention_call(
    inputs: Inputs,
    facts: DeviceFacts,
    head_dim: int,
    rows: int,
    schedule: Any,
    features: str = "",
    page_size: int = 16,
    heads: tuple[int, int] = (6, 2),
    keys: int = 270,
    value_dim: int | None = None,
) -> Call:
    """`features` holds any of the words that are looked for below. `rows` times the group picks the row tile."""
    (q_heads, kv_heads), ragged = heads, "ragged" in features
    counts = [rows + 1, rows, rows - 1, rows] if ragged else [rows] * 4
    q = inputs.normal(1 if ragged else 4, q_heads, sum(counts) if ragged else rows, head_dim, std=2)
    arguments: Arguments = {"q": q, "seq_lens": inputs.ints([keys, 70, 66, 2]), "return_lse": True}
    arguments |= {"key_starts": inputs.ints([0, 3, -70, 1]), "sinks": inputs.normal(q_heads, dtype=torch.float32)}
    if ragged:
        arguments["row_offsets"] = inputs.ints([0, *itertools.accumulate(counts)])
    if "tree" in features:
        arguments["parents"] = torch.cat([_tree(inputs, count) for count in counts]).view(len(q), -1)
    if "window" in features:
        arguments |= {"window": 100, "softcap": 5.0, "alibi_slopes": inputs.fractions(q_heads) / 64}
    shape = (4, kv_heads, keys + 5, head_dim)
    if "paged" in features:
        arguments["block_table"] = inputs.block_table(4, -(-shape[2] // page_size))
        shape = (arguments["block_table"].numel(), kv_heads, page_size, head_dim)
    if "scales" in features:
        arguments |= float8_pages(inputs, *shape)
    else:
        arguments |= {name: inputs.normal(*shape) for name in ("k_cache", "v_cache")}
    if value_dim:
        arguments["v_cache"] = inputs.normal(*shape[:-1], value_dim, dtype=arguments["k_cache"].dtype)
    if "head-scales" in features:
        arguments |= {name: inputs.fractions(kv_heads) + 0.5 for name in ("k_scale", "v_scale")}

    stored = arguments["k_cache"].dtype
    plan_for = partial(
        samebits.plan_attention, 4, q.shape[2], q_heads, kv_heads, head_dim, keys, dtype=q.dtype, cache_dtype=stored,
        ragged=ragged, tree="tree" in features, aligned=head_dim * stored.itemsize % 16 == 0, device=facts,
        value_dim=value_dim,
    )  # fmt: skip
    offered = schedule if plan_for(schedule=schedule).supported else None
    sizes = f"{head_dim} and {value_dim}" if value_dim else head_dim
    name = f"{q_heads}/{kv_heads} heads of {sizes}, {rows} rows, {schedule or 'planned'} {features}".strip()
    return planned(name, arguments | {"schedule": offered}, plan_for(schedule=offered))


def _attention_calls(inputs: Inputs, facts: DeviceFacts) -> Iterator[Call]:
    call, is_float32 = partial(_attention_call, inputs, facts), inputs.dtype == torch.float32
    # Cycles of different lengths, so that they meet in many combinations.
    schedules = itertools.cycle(["split", "balanced", "whole", "balanced"])
    layouts = itertools.cycle(["paged", "tree", "ragged paged", "window", "ragged tree", "paged tree window", "plain"])
    scales = itertools.cycle([" token-scales", " head-scales", " token-scales"])
    page_sizes, short_by = itertools.cycle([16, 64, 7]), itertools.cycle([0, 0, 16, 0, 19])
    for float8, bucket in itertools.product((False, True), (64, 128, 256, 512)):
        row_tiles = 1 if is_float32 or bucket > 256 else 2 if bucket > 128 else 3
        for rows in (2, 5, 12)[:row_tiles]:
            features = next(layouts) + (next(scales) if float8 else "")
            yield call(bucket - next(short_by), rows, next(schedules), features, next(page_sizes))
    yield call(64, 2, "split")  # the narrow fold kernel
    yield call(128, 10, "split")  # the wide one
    yield call(64, 45, "prefill", "ragged paged")
    yield call(128, 45, "prefill", "window")
    yield call(128, 40, "prefill", "ragged tree", heads=(40, 20), keys=130)  # more items than blocks
    for bucket, scaled in itertools.product((64, 128, 256), ("", " token-scales")):
        yield call(bucket - next(short_by) // 16 * 16, 30, "mixed", next(layouts) + scaled, next(page_sizes), keys=1100)
    yield call(192, 30, "mixed", "ragged paged", keys=1100, value_dim=128)
    yield call(128, 50, "mixed", "ragged paged", heads=(36, 12), keys=700)  # tall row tiles
    yield call(40, 2, "split", "paged", value_dim=96)
    yield call(72, 5, None, "plain", heads=(8, 2), keys=1500)
    for group in range(1, 10):  # the CPU's register tiles
        yield call(128, 1, None, "plain", heads=(group, 1))


def _attention_limits(inputs: Inputs) -> Iterator[Limit]:
    def call(q: tuple[int, ...] = (1, 1, 1, 16), cache: tuple[int, ...] = (1, 1, 8, 16)) -> Arguments:
        return {"q": inputs.repeated(*q), "k_cache": inputs.repeated(*cache), "v_cache": inputs.repeated(*cache)}

    yield long_table(inputs, call())
    yield many_sequences(inputs, call())
    yield Limit("the cache's capacity", MOST, call(cache=(1, 1, MOST + 1, 16)))
    yield Limit("rows times heads", MOST, call((1, 2, MOST // 2 + 1, 1), (1, 1, 8, 1)))
    yield Limit("q needs a head size", 512, call((1, 1, 1, 513), (1, 1, 1, 513)))
    yield Limit("v_cache needs a head size", 512, call() | {"v_cache": inputs.repeated(1, 1, 8, 513)})
    pool = call(cache=(MOST_ROWS + 1, 1, 1, 16))
    yield Limit("the cache's first size", MOST_ROWS, pool | {"block_table": inputs.ints([[0]])})
    yield Limit("parents", 64, call((1, 1, 65, 16)) | {"parents": inputs.ints([[-1] * 65])})


def _merge_attention_cases(inputs: Inputs) -> Iterator[Case]:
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


def _merge_example(inputs: Inputs, size: Size) -> Arguments:
    shape = (3, size.batch, 4, size.rows)
    return {"outs": inputs.normal(*shape, 16), "lses": inputs.normal(*shape, dtype=torch.float32)}


def _merge_in_full(inputs: Inputs) -> Iterator[Arguments]:
    parts = {name: list(stack) for name, stack in _merge_example(inputs, Size(2, 3, 0)).items()}
    yield parts | {"out": inputs.blank(2, 4, 3, 16), "lse": inputs.blank(2, 4, 3, dtype=torch.float32)}


def _merge_calls(inputs: Inputs, _: DeviceFacts) -> Iterator[Call]:
    for wild, values in inputs.tame_and_wild():
        arguments = {"outs": values(3, 2, 9, 23, 77), "lses": inputs.normal(3, 2, 9, 23, std=4, dtype=torch.float32)}
        yield Call("three parts", arguments, wild=wild)


def _merge_limits(inputs: Inputs) -> Iterator[Limit]:
    yield Limit("outs", 32, {"outs": inputs.blank(33, 1, 1, 1, 8), "lses": inputs.blank(33, 1, 1, 1)})


SPECS = [
    OpSpec(
        "attention", _attention_calls, _attention_cases, _attention_example, _attention_in_full, _attention_limits,
        bad_options=BAD_QUERY_OPTIONS | {"softcap": [0.0, -1.0, *NOT_FINITE[:2]], "window_right": [-1]},
        steering=("q",),
    ),
    OpSpec("merge_attention", _merge_calls, _merge_attention_cases, _merge_example, _merge_in_full, _merge_limits),
]  # fmt: skip
