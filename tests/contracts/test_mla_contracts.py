"""MLA under graphs and streams, and its bad calls."""

import re

import pytest
import torch

import samebits
from attention_cases import FLOAT8
from mla_cases import dense_case, sparse_case
from support import NAN, assert_same_bits, capture, check_refused, ints


@pytest.mark.parametrize("schedule", ["whole", "split", "balanced"])
def test_one_graph_serves_every_length(cuda, schedule):
    case = dense_case(torch.bfloat16, [8192, 8192], heads=40)
    out = case.run()[0]
    case["seq_lens"].fill_(1)
    graph = capture(lambda: samebits.mla_attention(**case.arguments, out=out, schedule=schedule))
    for replayed in ([8192, 3], [257, 0], [2, 4097]):
        case["seq_lens"].copy_(ints(replayed))
        graph.replay()
        assert_same_bits(out, case.run()[0])


def test_the_planned_workspace_is_enough_and_needed(device):
    case = dense_case(torch.float16, [2000, 3, 900, 0], 2, 20)
    for way in case.ways():
        size = case.plan(**way).workspace_bytes
        buffer = torch.full((size + 256,), 0xFF, dtype=torch.uint8)
        assert_same_bits(case.run(workspace=buffer[:size], **way), case.run())
        assert (buffer[size:] == 0xFF).all()
        if size:
            with pytest.raises(RuntimeError, match=f"mla_attention: workspace needs {size} bytes, got {size - 1}"):
                case.run(workspace=buffer[: size - 1], **way)


@pytest.mark.parametrize("schedule", ["whole", "split", "balanced"])
def test_a_kernel_that_starts_early_sees_what_the_one_in_front_wrote(cuda, schedule):
    """Our own kernels write the queries, the length and a key, behind a slow one."""
    case = dense_case(torch.bfloat16, [2048])
    x, weight = torch.randn(1, 4096).bfloat16(), torch.randn(16 * 576, 4096).bfloat16() / 64
    peaked = torch.nn.functional.one_hot(torch.tensor([1500]), 2048).float()
    pick, out = samebits.select(peaked)._replace(first=case["seq_lens"]), case.run()[0]

    def chain(between):
        case["seq_lens"].fill_(3)
        for step in (
            lambda: samebits.linear(x, weight, out=case["q"].view(1, -1)),
            lambda: samebits.select(peaked, out=pick),
            lambda: samebits.mla_write(case["kv_cache"], *case["q"][:, 0].split(512, -1), slots=slot),
            lambda: samebits.mla_attention(**case.arguments, out=out, schedule=schedule),
        ):
            step()
            between()

    slot = ints([[7]])
    chain(torch.cuda.synchronize)
    want = out.clone()
    graph = capture(lambda: chain(lambda: None))
    for _ in range(20):
        case["q"].fill_(NAN)
        case["kv_cache"][0, 7] = NAN
        graph.replay()
        assert_same_bits(out, want)


def test_blocks_that_wait_for_each_other_share_the_device_with_another_stream(cuda):
    case = dense_case(torch.bfloat16, [6000] * 12, heads=64)
    want, outs, streams = case.run()[0], [], [torch.cuda.Stream() for _ in range(2)]
    torch.cuda.synchronize()
    for call in range(60):
        with torch.cuda.stream(streams[call % 2]):
            outs.append(samebits.mla_attention(**case.arguments, schedule="balanced"))
    torch.cuda.synchronize()
    assert_same_bits(outs, [want] * len(outs))


def test_compile_needs_no_break(device):
    def step(q, token, cache, position):
        samebits.mla_write(cache, token[..., :512], token[..., 512:], position)
        return samebits.mla_attention(q, cache, position, scale=0.1, lens_include_rows=False)

    compiled, caches = torch.compile(step, fullgraph=True, backend="aot_eager"), torch.zeros(2, 1, 8, 576)
    for position in range(3):
        rows = torch.randn(1, 4, 1, 576), torch.randn(1, 1, 576)
        assert_same_bits(compiled(*rows, caches[0], ints([position])), step(*rows, caches[1], ints([position])))


@pytest.mark.parametrize("seed", range(4))
def test_garbage_indices_touch_nothing_outside_the_tensors(device, dtype, seed):
    def garbage(*shape):
        return torch.randint(-(2**40), 2**40, shape) >> torch.randint(10, 42, shape)

    def guarded(tensor):
        buffers.append(tensor.new_full((3, *tensor.shape), 7))
        return buffers[-1][1].copy_(tensor)

    torch.manual_seed(seed)
    buffers = []
    sequences = {"seq_lens": garbage(2), "row_offsets": garbage(3), "lens_include_rows": seed % 2 == 0}
    dense = dense_case(dtype, [500, 67], [3, 4]).paged(16).map_tokens(guarded)
    dense = dense.changed(**sequences, block_table=garbage(2, 40), key_starts=garbage(2))
    lists = {"indices": garbage(1, 7, 300), "index_positions": garbage(1, 7, 300), "index_counts": garbage(2)}
    sparse = sparse_case(dtype, 2, 300, [3, 4], form="656 bytes").changed(**sequences, **lists)
    out, token = guarded(dense["q"][..., :512]), dense["q"][:, 0].split(512, -1)
    samebits.mla_write(dense["kv_cache"], *token, garbage(2), block_table=dense["block_table"], row_offsets=garbage(3))
    for case in (dense, sparse):
        for way in case.ways():
            case.run(out=out, **way)
    assert all((buffer[::2] == 7).all() for buffer in buffers)


def good_arguments(op):
    cache = torch.randn(2, 8, 576)
    if op == "mla_write":
        return {
            "kv_cache": cache,
            "content": torch.randn(2, 3, 512),
            "rotary": torch.randn(2, 3, 64),
            "positions": ints([0, 4]),
        }
    return {"q": torch.randn(2, 4, 3, 576), "kv_cache": cache, "scale": 0.1, "out": torch.randn(2, 4, 3, 512)}


def slots(value=0):
    return torch.full((2, 3, 5), value)


def packed():
    return torch.zeros(2, 8, 656, dtype=torch.uint8)


# What to change in a good call `a`, and the message that follows "op: ".
BAD_ATTENTION = [
    (lambda a: {"q": a["q"][..., :192]}, "q needs a head size of 512 or 576 with value_dim 512, got 192"),
    (lambda a: {"q": a["q"].half()}, "out needs dtype float16, got float32"),
    (lambda a: {"kv_cache": a["kv_cache"][:, None]}, "kv_cache needs shape [B or pages, capacity or page_size, D]"),
    (lambda a: {"kv_cache": a["kv_cache"][..., :512]}, "kv_cache needs shape [2, 8, 576], got [2, 8, 512]"),
    (lambda a: {"kv_cache": a["kv_cache"][:1]}, "kv_cache needs shape [2, "),
    (
        lambda a: {"kv_cache": a["kv_cache"].half()},
        "kv_cache needs dtype float32 or float8_e4m3fn or uint8, got float16",
    ),
    (lambda a: {"kv_cache": packed()[..., :576]}, "kv_cache needs shape [2, 8, 656], got [2, 8, 576]"),
    (
        lambda a: {"kv_cache": packed(), "kv_scale": torch.ones(1)},
        "kv_cache has 656-byte tokens, which need no kv_scale",
    ),
    (lambda a: {"kv_cache": packed(), "q": a["q"][..., :512]}, "kv_cache has 656-byte tokens, which need 512 + 64"),
    (lambda a: {"kv_scale": torch.ones(1)}, "kv_scale needs a float8_e4m3fn cache, got a float32 one"),
    (
        lambda a: {"kv_cache": a["kv_cache"].to(FLOAT8), "kv_scale": torch.ones(8)},
        "kv_scale needs one element, or shape [2, 8]",
    ),
    (
        lambda a: {"kv_cache": a["kv_cache"][..., :512], "rope_cache": torch.ones(2, 7, 64)},
        "rope_cache needs shape [2, 8, 64]",
    ),
    (lambda a: {"q_scale": torch.ones(1)}, "q_scale needs float8_e4m3fn queries, got float32 ones"),
    (
        lambda a: {"q": a["q"].to(FLOAT8), "q_scale": torch.ones(4)},
        "q_scale needs one element, or shape [2, 3] or [2, 4, 3]",
    ),
    (lambda a: {"scale": NAN}, "scale needs to be finite"),
    (lambda a: {"seq_lens": ints([1])}, "seq_lens needs shape [2], got [1]"),
    (lambda a: {"indices": slots()[:, :1]}, "indices needs shape [2, 3, "),
    (
        lambda a: {"indices": slots(), "block_table": ints([[0], [1]])},
        "indices name flat slots, so they need no block_table",
    ),
    (lambda a: {"indices": slots(), "window": 3}, "window needs index_positions in a sparse call"),
    (lambda a: {"indices": slots(), "index_positions": slots()}, "index_positions needs seq_lens"),
    (lambda a: {"index_counts": ints([1, 1])}, "index_counts needs indices"),
    (lambda a: {"extra_cache": packed(), "extra_indices": slots()}, "extra_cache needs indices"),
    (lambda a: {"indices": slots(), "extra_cache": packed()}, "extra_cache needs extra_indices"),
    (
        lambda a: {"indices": slots(), "extra_indices": slots()},
        "extra_indices, their counts and their positions need extra_cache",
    ),
    (lambda a: {"extra_scale": torch.ones(1)}, "extra_scale and extra_rope_cache need extra_cache"),
    (lambda a: {"out": a["q"][..., :512]}, "out is written, so it needs memory of its own, but it overlaps q"),
]
BAD_WRITES = [
    (lambda a: {"content": a["content"][..., :300]}, "content needs 256 or 512 columns, got 300"),
    (lambda a: {"rotary": a["rotary"][:, :2]}, "rotary needs shape [2, 3, 64], got [2, 2, 64]"),
    (lambda a: {"rotary": None}, "kv_cache needs shape [2, 8, 512], got [2, 8, 576]"),
    (lambda a: {"positions": None}, "needs positions or slots, got neither"),
    (lambda a: {"content": a["kv_cache"][:, :3, :512]}, "kv_cache is written, so it needs memory of its own"),
]
BAD_VALUES = [
    ("mla_attention", lambda a: {"seq_lens": ints([9, 1])}, "seq_lens needs values from 0 to 8, got 9"),
    (
        "mla_attention",
        lambda a: {"seq_lens": ints([6, 1]), "lens_include_rows": False},
        "seq_lens needs values from 0 to 5",
    ),
    ("mla_attention", lambda a: {"block_table": ints([[0], [2]])}, "block_table needs values from 0 to 1, got 2"),
    ("mla_attention", lambda a: {"indices": slots(16)}, "indices needs values from 0 to 15, got 16"),
    (
        "mla_attention",
        lambda a: {"indices": slots(-1), "index_counts": ints([5, 6])},
        "index_counts needs values from 0 to 5, got 6",
    ),
    ("mla_write", lambda a: {"positions": ints([0, 6])}, "positions needs values from 0 to 7, got 8"),
]
BAD_CALLS = [("mla_attention", *bad) for bad in BAD_ATTENTION] + [("mla_write", *bad) for bad in BAD_WRITES]


@pytest.mark.parametrize(("op", "change", "message"), BAD_CALLS, ids=[text for *_, text in BAD_CALLS])
def test_bad_calls(device, op, change, message):
    check_refused(good_arguments, op, change, message)


@pytest.mark.parametrize(("op", "change", "message"), BAD_VALUES, ids=[text for *_, text in BAD_VALUES])
def test_bad_values_are_errors_only_on_request(device, monkeypatch, op, change, message):
    monkeypatch.setenv("SAMEBITS_CHECK", "1")
    arguments = check_refused(good_arguments, op, change, message)
    monkeypatch.setenv("SAMEBITS_CHECK", "0")
    getattr(samebits, op)(**arguments)


def test_wrapper_only_refusals():
    arguments = good_arguments("mla_attention")
    with pytest.raises(RuntimeError, match="mla_attention: value_dim needs to be 256 or 512, got -1"):
        samebits.mla_attention(**arguments, value_dim=-1)
    with pytest.raises(RuntimeError, match=re.escape("out needs value_dim's 256 columns, got shape [2, 4, 3, 512]")):
        samebits.mla_attention(**arguments, value_dim=256)
    for op in ("mla_attention", "mla_write"):
        with pytest.raises(RuntimeError, match=f"{op}: kv_cache requires grad"):
            getattr(samebits, op)(**good_arguments(op) | {"kv_cache": torch.zeros(2, 8, 576, requires_grad=True)})
