"""attention and merge_attention, on drawn calls."""

import math

import torch

from attention_cases import SCALES, SCHEDULES, Case, check_accuracy, random_case, random_parents
from drawing import drawn
from host_calls import run_on, unwritten
from samebits import reference
from support import INF, assert_accurate, assert_same_bits, ints

# The accuracy rule compares largest errors, so it needs this many results. Fewer heads are tied to these by their bits.
LEAST_ROW_WIDTH = 512


def draw_case(draw):
    dtype, batch, kv_heads = draw.dtype(), draw.integer("batch", 1, 5), draw.integer("kv heads", 1, 3)
    head_dim = draw.choice("usual head size", 64, 128, 256, 80, None, None) or draw.size("head size", 1, 512)
    heads = kv_heads * (math.ceil(LEAST_ROW_WIDTH / (kv_heads * head_dim)) + draw.integer("more in a group", 0, 5))
    longest = min(250_000 // (batch * kv_heads * head_dim), 20_000 // heads * 8, 2500)
    lens = [draw.size("length", 0, longest) for _ in range(batch)]
    most_rows = min(60 // batch + 4, 1_000_000 // (heads * batch * max(*lens, 1)))
    ragged = draw.flag("ragged")
    counts = [draw.size("rows", 0, most_rows) for _ in lens] if ragged else [draw.size("rows", 1, most_rows)] * batch
    options = draw.options(
        scale=lambda: draw.choice("scale", 0.3, -1.0, 1.5) * head_dim**-0.5,
        causal=lambda: False,
        window=lambda: draw.size("window", 1, longest),
        softcap=lambda: draw.choice("softcap", 2.0, 50.0),
        sinks=lambda: torch.randn(heads).to(draw.choice("sinks", dtype, torch.float32)),
        alibi_slopes=lambda: torch.rand(draw.choice("slopes", (heads,), (batch, heads))) / 50,
        key_starts=lambda: ints([draw.integer("key start", -200, 100) for _ in lens]),
        value_dim=lambda: draw.size("value size", max(head_dim // 2, 1), min(2 * head_dim, 512)),
        float8=lambda: draw.choice("float8", "none", "tensor", "head", "token"),
    )
    if "causal" in options:
        options["window_right"] = draw.choice("window right", None, 0, 3, 70)
    elif draw.flag("tree"):
        trees = [random_parents(draw.rng, count) for count in counts]
        options["parents"] = ints([[parent for tree in trees for parent in tree]] if ragged else trees)
    return random_case(dtype, lens, counts if ragged else counts[0], (heads, kv_heads), head_dim, **options)


def elsewhere(draw, case):
    """The same keys after left padding, on pages, or both."""
    if draw.flag("left padding") and (case.options.get("key_starts", ints([0])) >= 0).all():
        case = case.left_padded(draw.size("padding", 1, 130))
    if draw.choice("paged", True, True, False):
        case = case.paged(draw.size("page size", 1, 130), draw.flag("tokens first"))
    return case


def some_heads(draw, case):
    """Part of one KV head's group as a call of its own, and the heads that it stands for."""
    group, kv_head = case.q.shape[1] // case.k.shape[1], draw.integer("kv head", 0, case.k.shape[1] - 1)
    part, one = draw.part("heads", group), slice(kv_head, kv_head + 1)
    heads = slice(kv_head * group + part.start, kv_head * group + part.stop)
    shard = case.map_tokens(lambda tensor: tensor[:, one])
    cut = {name: value[..., heads] for name, value in case.options.items() if name in ("sinks", "alibi_slopes")}
    cut |= {name: value[one] for name, value in case.options.items() if name in SCALES and value.shape[1:] == ()}
    cut = {name: value for name, value in cut.items() if value.numel()}  # one scale for all the heads stays
    return Case(case.q[:, heads], shard.k, shard.v, case.lens, shard.options | cut), heads


@drawn(percent=27)
def test_attention(draw, device):
    def run(arguments, **options):
        return run_on(device, "attention", arguments | options)[:2]

    case = draw_case(draw)
    result = run(case.call())
    check_accuracy(case, result)

    schedule, moved = draw.choice("schedule", *SCHEDULES), elsewhere(draw, case)
    aligned = schedule in ("prefill", "mixed") or None
    schedule = schedule if case.plan(schedule, device).supported else None
    assert_same_bits(run(draw.layout(moved.call(), aligned), schedule=schedule), result, "in another layout")

    shard, heads = some_heads(draw, case)
    assert_same_bits(run(shard.call()), [part[:, heads] for part in result], "for some of the heads")

    sequence = draw.integer("sequence", 0, len(case.lens) - 1)
    alone, want = case.alone(sequence), [part[case.rows_of(sequence)] for part in result]
    if alone.q.shape[2] and case.options.get("causal", True) and draw.flag("as a decode step"):
        row = draw.integer("row", 0, alone.q.shape[2] - 1)
        alone, want = alone.decode_step(row), [part[:, :, row : row + 1] for part in want]
    assert_same_bits(run(alone.call()), want, "alone")


@drawn(percent=2)
def test_merge_attention(draw, device):
    def call(outs, lses):
        outputs = {"out": unwritten(outs[0].shape, dtype), "lse": unwritten(lses[0].shape)}
        return outputs | {"outs": outs, "lses": lses}

    dtype, parts = draw.dtype(), draw.size("parts", 1, 32)
    rows = (draw.integer("batch", 1, 3), draw.integer("heads", 8, 11), draw.integer("rows", 1, 4))
    outs = torch.randn(parts, *rows, draw.size("head size", 1, min(512, 2000 // parts))).to(dtype)
    lses = (3 * torch.randn(parts, *rows)).where(torch.rand(parts, *rows) > 0.2, -INF)
    whole = call([out.clone() for out in outs], [lse.clone() for lse in lses])
    result = run_on(device, "merge_attention", whole)
    exact, exact_lse = reference.merge_attention(outs.double(), lses)
    assert_accurate(result[0], exact, exact.to(dtype))
    torch.testing.assert_close(result[1], exact_lse)

    heads = draw.part("heads", rows[1])
    some = draw.layout(call(list(outs[:, -1:, heads]), list(lses[:, -1:, heads])))
    assert_same_bits(run_on(device, "merge_attention", some), [part[-1:, heads] for part in result])
