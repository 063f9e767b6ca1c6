"""The messages of MLA's bad calls, and bad values on the device."""

import re

import pytest
import torch

import samebits
from attention_cases import FLOAT8
from support import NAN, check_refused, ints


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


def v4():
    return torch.zeros(2, 8, 584, dtype=torch.uint8)


def v4_with_gaps():
    return torch.zeros(2, 8, 592, dtype=torch.uint8)[..., :584]


# What to change in a good call `a`, and the message that follows "op: ".
BAD_ATTENTION = [
    (lambda a: {"q": a["q"][..., :192]}, "q needs a head size of 512 or 576 with value_dim 512, got 192"),
    (lambda a: {"q": a["q"].half()}, "out needs dtype float16, got float32"),
    (lambda a: {"kv_cache": a["kv_cache"][:, None]}, "kv_cache needs shape [B or pages, capacity or page_size, D]"),
    (lambda a: {"kv_cache": a["kv_cache"][..., :512]}, "kv_cache needs shape [2, 8, 576], got [2, 8, 512]"),
    (lambda a: {"kv_cache": a["kv_cache"][:1]}, "kv_cache needs shape [2, any, any] or a block_table"),
    (
        lambda a: {"kv_cache": a["kv_cache"].half()},
        "kv_cache needs dtype float32 or float8_e4m3fn or uint8, got float16",
    ),
    (
        lambda a: {"kv_cache": packed()[..., :576]},
        "kv_cache is uint8, so it needs 656 or 584 bytes a token, got shape [2, 8, 576]",
    ),
    (lambda a: {"kv_cache": v4()}, "kv_cache has 584-byte tokens, which need q of 512 columns and value_dim 512"),
    (
        lambda a: {"kv_cache": v4(), "q": a["q"][..., :512], "kv_scale": torch.ones(1)},
        "kv_cache has 584-byte tokens, which need no kv_scale",
    ),
    (
        lambda a: {"kv_cache": v4_with_gaps(), "q": a["q"][..., :512]},
        "kv_cache has 584-byte tokens, so each page needs to be 8 * 584 consecutive bytes, got a token stride of 592",
    ),
    (
        lambda a: {
            "kv_cache": v4(),
            "q": a["q"][..., :512],
            "indices": slots(),
            "extra_cache": v4_with_gaps(),
            "extra_indices": slots(),
        },
        "extra_cache has 584-byte tokens, so each page needs",
    ),
    (lambda a: {"max_logits": torch.ones(2, 4, 2)}, "max_logits needs shape [2, 4, 3], got [2, 4, 2]"),
    (
        lambda a: {"kv_cache": packed(), "kv_scale": torch.ones(1)},
        "kv_cache has 656-byte tokens, which need no kv_scale",
    ),
    (lambda a: {"kv_cache": packed(), "q": a["q"][..., :512]}, "kv_cache has 656-byte tokens, which need q of 576"),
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
    (lambda a: {"kv_cache": v4()}, "kv_cache has 584-byte tokens, which need whole keys of 512 columns as content"),
    (lambda a: {"content": a["content"][..., :448]}, "content needs 256 or 512 columns, got 448. A 584-byte cache"),
    (lambda a: {"kv_cache": v4_with_gaps(), "rotary": None}, "kv_cache has 584-byte tokens, so each page needs"),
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
