"""mla_attention and mla_write."""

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
from samebits.check.layouts import locate
from samebits.check.shared import (
    BAD_QUERY_OPTIONS,
    WRITE_FIELDS,
    every_query_argument,
    key_counts,
    long_table,
    many_sequences,
    placements,
    planned,
    ragged_places,
    sdpa_lacks,
    stored_tokens,
    visible_keys,
    write_sizes,
)
from samebits.check.spec import MOST, MOST_ROWS, Arguments, Call, Limit, OpSpec, Size
from samebits.reference._mla import v4_pages, v4_tokens

_MLA_SCALE = 192**-0.5
_FORMATS = ["plain", "two caches", "float8", "token scales", "656 bytes"]
_EXTRA = {"kv_cache": "extra_cache", "kv_scale": "extra_scale", "rope_cache": "extra_rope_cache"}


def _v4_tokens(inputs: Inputs, pages: int, page_size: int) -> Tensor:
    draw = partial(inputs.normal, pages, page_size)
    exponents = inputs.integers(125, 129, pages, page_size, 8, dtype=torch.uint8)
    return torch.cat(
        [part.view(torch.uint8) for part in (draw(448, dtype=FLOAT8), draw(64, dtype=torch.bfloat16), exponents)], -1
    )


def _cache(inputs: Inputs, form: str, pages: int, page_size: int, columns: tuple[int, int] = (512, 64)) -> Arguments:
    """The arguments that name a full cache of one of the formats."""
    draw, (content, rotary) = partial(inputs.normal, pages, page_size), columns
    if form == "656 bytes":
        parts = draw(512, dtype=FLOAT8), inputs.fractions(pages, page_size, 4) + 0.5, draw(64, dtype=torch.bfloat16)
        return {"kv_cache": torch.cat([part.view(torch.uint8) for part in parts], -1)}
    if form == "584 bytes":  # with pages padded to a multiple of 576 bytes
        stored = v4_pages(_v4_tokens(inputs, pages, page_size)).flatten(1)
        padded = torch.nn.functional.pad(stored, (0, -page_size * 584 % 576), value=0xFF)
        return {"kv_cache": padded[:, : page_size * 584].unflatten(1, (page_size, 584))}
    if form == "plain":
        return {"kv_cache": draw(content + rotary)}
    if form == "float8":
        return {"kv_cache": draw(content + rotary, dtype=FLOAT8), "kv_scale": inputs.fractions(1) + 0.5}
    cache = {"kv_cache": draw(content)}
    if form == "token scales":
        cache = {"kv_cache": draw(content, dtype=FLOAT8), "kv_scale": inputs.fractions(pages, page_size) + 0.5}
    return cache | ({"rope_cache": draw(rotary)} if rotary else {})


def _as_extra(arguments: Arguments) -> Arguments:
    return {_EXTRA.get(name, f"extra_{name}"): value for name, value in arguments.items()}


def _mla_case(
    inputs: Inputs, batch: int, rows: int, heads: int, keys: int, topk: int | None = None, v4: bool = False
) -> Case:
    """The clauses move whole tokens, so a `v4` cache is laid out in pages only for the call."""
    head_dim = 512 if v4 else 576

    def ours(q: Tensor, cache: Tensor, positions: Tensor, picks: Tensor | None = None, **options: Any) -> Results:
        if picks is None:
            options["seq_lens"] = key_counts(positions, options.get("key_starts"))
        else:
            pages, offsets = locate(picks.flatten(1), cache.shape[1], options.pop("block_table", None))
            options["indices"] = (pages * cache.shape[1] + offsets).reshape(picks.shape)
        return samebits.mla_attention(q, v4_pages(cache) if v4 else cache, scale=_MLA_SCALE, return_lse=True, **options)

    def theirs(q: Tensor, cache: Tensor, positions: Tensor, **options: Any) -> Results:
        """The heads go in as rows, or torch would copy the cache for each."""
        mask = visible_keys(positions, cache.shape[1], options.get("key_starts")).repeat(1, 1, q.shape[1], 1)
        folded, keys = q.flatten(1, 2)[:, None], cache[:, None]
        out = scaled_dot_product_attention(folded, keys, keys[..., :512], mask, scale=_MLA_SCALE)
        return (out[:, 0].unflatten(1, q.shape[1:3]),)

    def settings(tensors: Tensors) -> list[Setting]:
        found = []
        choices: list[dict[str, Any]] = [{"schedule": name} for name in ("whole", "split", "balanced")]
        for options in [*choices, {"kernel": "mma"}]:
            plan = samebits.plan_mla_attention(
                len(tensors["q"]),
                rows,
                heads,
                keys,
                head_dim=head_dim,
                dtype=inputs.dtype,
                cache_dtype=tensors["cache"].dtype,
                topk=topk,
                device=inputs.device,
                **options,
            )
            found += [Setting(plan.workspace_bytes, options)] if plan.supported else []
        return found

    positions = inputs.positions(batch, rows, keys)
    tensors = {
        "q": ("bhr-", inputs.normal(batch, heads, rows, head_dim)),
        "cache": ("bs-", _v4_tokens(inputs, batch, keys) if v4 else inputs.normal(batch, keys, 576)),
        "positions": ("br", positions),
        "out": ("bhr-", inputs.blank(batch, heads, rows, 512)),
    }
    if topk is None:
        fields: dict[str, Any] = {"torch_kernel": theirs, "torch_lacks": sdpa_lacks(inputs)}
    else:
        tensors["picks"] = ("br-", inputs.integers(0, 1 << 30, batch, rows, topk) % (positions[..., None] + 1))
        fields = {"lacks": frozenset({"padding"})}
    return Case.of(ours, ("bhr-", "bhr"), tensors, settings=settings, **fields)


def _mla_attention_cases(inputs: Inputs) -> Iterator[Case]:
    if inputs.on_gpu:
        yield _mla_case(inputs, 64, 3, 16, 2000)
        yield _mla_case(inputs, 2, 9, 128, 9000)
        yield _mla_case(inputs, 9, 4, 64, 3000, topk=1000)
        yield _mla_case(inputs, 5, 2, 64, 3000, topk=1100, v4=True)
    else:
        yield _mla_case(inputs, 2, 3, 12, 600)
        yield _mla_case(inputs, 2, 2, 3, 200, topk=150)
        yield _mla_case(inputs, 2, 2, 3, 200, topk=150, v4=True)


def _attention_example(inputs: Inputs, size: Size) -> Arguments:
    return {
        "q": inputs.normal(size.batch, 2, size.rows, 256),
        "kv_cache": inputs.normal(size.batch, size.keys, 256),
        "seq_lens": inputs.integers(size.rows, size.keys + 1, size.batch),
        "scale": 0.04,
        "value_dim": 256,
        "return_lse": True,
    }


def _attention_in_full(inputs: Inputs) -> Iterator[Arguments]:
    def common(topk: int | None = None) -> Arguments:
        plan = samebits.plan_mla_attention(2, 3, 4, 0, dtype=inputs.dtype, ragged=True, topk=topk, device=inputs.device)
        queries = {"q": inputs.normal(1, 4, 3, 576, dtype=FLOAT8), "q_scale": inputs.fractions(1, 3), "scale": 0.04}
        buffers = {
            "max_logits": inputs.blank(1, 4, 3, dtype=torch.float32),
            "workspace": inputs.blank(max(plan.workspace_bytes, 1 << 18), dtype=torch.uint8),
        }
        return every_query_argument(inputs, 576, 512) | queries | buffers

    def sparse() -> Arguments:
        lists = {"indices": [[[0, 9]] * 3], "index_counts": [1, 2], "index_positions": [[[0, 1]] * 3]}
        return _cache(inputs, "token scales", 4, 8) | {name: inputs.ints(values) for name, values in lists.items()}

    places = {"block_table": inputs.ints([[0, 1], [2, 3]]), "key_starts": inputs.ints([1, 0])}
    yield common() | _cache(inputs, "token scales", 4, 8) | places
    yield common(topk=2) | sparse() | _as_extra(sparse())


def _attention_call(
    inputs: Inputs,
    facts: DeviceFacts,
    form: str,
    features: str,
    kernel: str | None = None,
    schedule: str | None = None,
    columns: tuple[int, int] = (512, 64),
    heads: int = 36,
    extra: str = "plain",
) -> Call:
    """`features` holds any of the words that are looked for below."""
    ragged, long = "ragged" in features, "long" in features
    topk = (1100 if long else 140) if "sparse" in features else None
    batch, rows = (1, 5) if ragged else (4, 2)
    q = inputs.normal(batch, heads, rows, sum(columns), dtype=FLOAT8 if "float8-q" in features else None)
    arguments: Arguments = {"q": q, "scale": 0.07, "value_dim": columns[0], "return_lse": True}
    arguments |= {"seq_lens": inputs.ints([330, 70, 66, 1]), "sinks": inputs.normal(heads)}
    if "float8-q" in features:
        arguments["q_scale"] = inputs.fractions(batch, heads, rows) + 0.5
    if "statistics" in features:
        arguments |= {"max_logits": inputs.blank(batch, heads, rows, dtype=torch.float32), "lse_omits_sink": True}
    if ragged:
        arguments["row_offsets"] = inputs.ints([0, 2, 3, 3, 5])

    def picks(slots: int, count: int, used: list[int]) -> Arguments:
        """With repeats, and some outside the cache."""
        return {
            "indices": inputs.integers(-slots // 16, slots + slots // 16, batch, rows, count, dtype=torch.int32),
            "index_positions": inputs.integers(-3, 210, batch, rows, count),
            "index_counts": inputs.ints(used),
        }

    if topk:
        counts, extra_counts = ([1100, 256, 513, 0], [600, 0, 1, 257]) if long else ([140, 64, 135, 0], [20, 1, 0, 7])
        arguments |= _cache(inputs, form, 4, 200, columns) | picks(800, topk, counts)
        arguments |= _as_extra(_cache(inputs, extra, 3, 37, columns) | picks(111, extra_counts[0], extra_counts))
    elif long:  # the rows stand on both sides of the keys at which the GPU's runs grow, and a few pages serve them all
        arguments |= _cache(inputs, form, 11, 64, columns) | {"seq_lens": inputs.ints([17409, 2049, 16385, 2561])}
        arguments["block_table"] = inputs.integers(0, 11, 4, 273, dtype=torch.int32)
    else:
        pages, page_size = 4, 335
        if "paged" in features:
            page_size = 7 if ragged else 64
            arguments["block_table"] = inputs.block_table(4, -(-335 // page_size))
            pages = arguments["block_table"].numel()
        arguments |= _cache(inputs, form, pages, page_size, columns) | {"key_starts": inputs.ints([0, 3, -230, 0])}

    plan_for = partial(
        samebits.plan_mla_attention, 4, rows, heads, 0, head_dim=sum(columns), value_dim=columns[0],
        dtype=inputs.dtype, ragged=ragged, topk=topk, device=facts,
    )  # fmt: skip
    ways: list[Arguments] = [{"kernel": kernel, "schedule": schedule}, {"schedule": schedule}, {}]
    way = next(way for way in ways if plan_for(**way).supported)
    name = f"{heads} heads of {sum(columns)}, {form}, {features}, {kernel or 'any'} {schedule or 'planned'}"
    return planned(name, arguments | way, plan_for(**way))


def _attention_calls(inputs: Inputs, facts: DeviceFacts) -> Iterator[Call]:
    call = partial(_attention_call, inputs, facts)
    layouts = itertools.cycle(["paged", "sparse", "ragged paged", "contiguous", "ragged sparse"])
    formats = {512: itertools.cycle(["plain", *_FORMATS[::-1]]), 256: itertools.cycle(_FORMATS[:4])}
    ways = list(itertools.product(("mma", "wgmma"), ("whole", "split", "balanced")))
    for values, way in itertools.product((512, 256), ways):
        layout = next(layouts)
        heads = 20 if "sparse" in layout else 36
        yield call(next(formats[values]), layout, *way, (values, 64), heads if facts.sm else heads // 4)
    for kernel, schedule in ways if facts.sm and inputs.dtype == torch.bfloat16 else ():
        yield call("plain", "contiguous", kernel, schedule, (512, 0), 64)
    for heads, form in enumerate(_FORMATS, 1):
        yield call(form, "sparse" if heads % 2 else "contiguous", heads=heads)
    yield call("plain", "float8-q", columns=(256, 64), heads=37)

    v4 = partial(call, columns=(512, 0), heads=20 if facts.sm else 3)
    yield v4("584 bytes", "paged")
    yield v4("584 bytes", "ragged paged statistics")
    yield v4("584 bytes", "ragged sparse")
    yield v4("plain", "sparse statistics", extra="584 bytes")
    for way in ways if facts.sm else ways[:2]:
        yield call("plain", "long", *way, heads=20 if facts.sm else 1)
        yield v4("584 bytes", "long sparse", *way, extra="584 bytes")


def _attention_limits(inputs: Inputs) -> Iterator[Limit]:
    call = {"q": inputs.blank(1, 1, 1, 256), "kv_cache": inputs.blank(1, 8, 256), "scale": 1.0, "value_dim": 256}
    yield long_table(inputs, call)
    yield many_sequences(inputs, call)
    yield Limit("the cache's capacity", MOST, call | {"kv_cache": inputs.repeated(1, MOST + 1, 256)})
    yield Limit("the indices", MOST, call | {"indices": inputs.repeated(1, 1, MOST + 1, dtype=torch.int32)})
    sparse = {"kv_cache": inputs.repeated(8, MOST, 256), "indices": inputs.ints([[[0]]])}
    yield Limit("a sparse cache's slot count", MOST_ROWS, call | sparse)


def _mla_write_cases(inputs: Inputs) -> Iterator[Case]:
    def ours(**arguments: Any) -> Results:
        samebits.mla_write(**arguments)
        return stored_tokens(arguments, "kv_cache")

    def in_v4_pages(kv_cache: Tensor, **arguments: Any) -> Results:
        pages = v4_pages(kv_cache)
        samebits.mla_write(pages, rotary=None, **arguments)
        return stored_tokens(arguments | {"kv_cache": v4_tokens(pages)}, "kv_cache")

    batch, _, rows, capacity, _ = write_sizes(inputs)
    for columns, dtype in ((576, inputs.dtype), (656, torch.uint8), (584, torch.uint8)):
        tensors = {
            "kv_cache": ("bs-", inputs.blank(batch, capacity, columns, dtype=dtype)),
            "content": ("br-", inputs.normal(batch, rows, 512)),
            "rotary": ("br-", inputs.normal(batch, rows, 64)),
            "positions": ("br", inputs.positions(batch, rows, capacity)),
        }
        if columns == 584:
            del tensors["rotary"]
        yield Case.of(in_v4_pages if columns == 584 else ours, ["br-"], tensors, **WRITE_FIELDS)


def _write_example(inputs: Inputs, size: Size) -> Arguments:
    return {
        "kv_cache": inputs.normal(size.batch, size.keys, 320),
        "content": inputs.normal(size.batch, size.rows, 256),
        "rotary": inputs.normal(size.batch, size.rows, 64),
        "positions": inputs.integers(0, size.keys - size.rows + 1, size.batch),
    }


def _write_in_full(inputs: Inputs) -> Iterator[Arguments]:
    for place in ragged_places(inputs):
        tokens = {"content": inputs.normal(1, 3, 512), "rotary": inputs.normal(1, 3, 64)}
        yield _cache(inputs, "token scales", 4, 8) | tokens | place


def _write_calls(inputs: Inputs, _: DeviceFacts) -> Iterator[Call]:
    places = itertools.cycle(placements(inputs).items())
    for (wild, values), form in itertools.product(inputs.tame_and_wild(), _FORMATS):
        kind, (shape, place) = next(places)
        tokens = dict(zip(("content", "rotary"), values(*shape, 576).split(512, -1), strict=True))
        yield Call(f"{form}, {kind}", _cache(inputs, form, 12, 8) | tokens | place, wild=wild)
    for wild, values in inputs.tame_and_wild():
        for kind, (shape, place) in placements(inputs).items():
            keys = {"content": values(*shape, 512), "rotary": None}
            yield Call(f"584 bytes, {kind}", _cache(inputs, "584 bytes", 12, 8) | keys | place, wild=wild)


def _write_limits(inputs: Inputs) -> Iterator[Limit]:
    call = {"kv_cache": inputs.blank(1, 8, 256), "rotary": None, "positions": inputs.ints([0])}
    yield Limit("content's row count", MOST, call | {"content": inputs.repeated(1, MOST + 1, 256)})


SPECS = [
    OpSpec(
        "mla_attention", _attention_calls, _mla_attention_cases, _attention_example, _attention_in_full,
        _attention_limits, bad_options=BAD_QUERY_OPTIONS | {"kernel": ["fast", ""]},
        steering=("q",),
    ),
    OpSpec("mla_write", _write_calls, _mla_write_cases, _write_example, _write_in_full, _write_limits),
]  # fmt: skip
