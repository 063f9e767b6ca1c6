"""The messages of bad calls, and bad values on the device. test_bad_arguments.py goes through every argument."""

import re

import pytest
import torch

import samebits
from attention_cases import FLOAT8, random_case
from support import assert_same_bits, capture, check_refused, ints


def good_arguments(op):
    def floats(*shape):
        return torch.randn(shape)

    cache = {"k_cache": floats(2, 2, 8, 16), "v_cache": floats(2, 2, 8, 16)}
    rows = {"x": floats(3, 16), "weight": floats(16), "eps": 1e-6, "out": floats(3, 16)}
    heads = floats(2, 4, 3, 16)
    write = {**cache, "k": floats(2, 2, 3, 16), "v": floats(2, 2, 3, 16), "positions": ints([0, 4])}
    return {
        "attention": {"q": heads, **cache, "seq_lens": ints([8, 5]), "out": floats(2, 4, 3, 16)},
        "merge_attention": {"outs": [heads], "lses": [floats(2, 4, 3)], "out": heads + 1, "lse": floats(2, 4, 3)},
        "kv_write": write,
        "rope_kv_write": {**write, "q": heads, "inv_freq": floats(8), "out": floats(2, 4, 3, 16)},
        "kv_accept": {**cache, "starts": ints([0, 4]), "path": ints([[0, 2], [1, -1]])},
        "linear": {"x": floats(3, 16), "weight": floats(5, 16), "bias": floats(5), "out": floats(3, 5)},
        "embed": {"table": floats(5, 16), "ids": ints([1, 2, 3]), "out": floats(3, 16)},
        "rmsnorm": rows,
        "add_rmsnorm": {**rows, "residual": floats(3, 16)},
        "gated_silu": {"gate": floats(3, 16), "up": floats(3, 16), "out": floats(3, 16)},
        "rope": {"x": heads, "positions": ints([0, 4]), "inv_freq": floats(8), "out": floats(2, 4, 3, 16)},
        "sample": {"logits": floats(2, 9), "seeds": ints([1, 2]), "positions": ints([0, 4]), "out": ints([7, 7])},
        "log_probs": {"logits": floats(2, 9), "ids": ints([1, 2]), "out": floats(2)},
    }[op]


def float8_cache(arguments):
    return {name: arguments[name].to(FLOAT8) for name in ("k_cache", "v_cache")}


# The op, what to change in a good call `a`, and the message that follows "op: ".
BAD_CALLS = [
    (
        "attention",
        lambda a: {"k_cache": torch.randn(2, 2, 8, 32)[..., ::2]},
        "k_cache needs stride 1 in its last dimension, got 2",
    ),
    ("attention", lambda a: {"q": a["q"][0]}, "q needs shape [B, heads, n, D], got [4, 3, 16]"),
    ("attention", lambda a: {"q": a["q"].double()}, "q needs dtype float16 or bfloat16 or float32, got float64"),
    (
        "attention",
        lambda a: {"q": torch.randn(2, 7, 3, 16), "out": torch.randn(2, 7, 3, 16)},
        "q needs a head count that is a multiple of k_cache's 2, got 7",
    ),
    ("attention", lambda a: {"v_cache": a["v_cache"].half()}, "v_cache needs dtype float32, got float16"),
    ("attention", lambda a: {"k_cache": a["k_cache"][:1]}, "k_cache needs shape [2, any, any, any], got [1, 2, 8, 16]"),
    ("attention", lambda a: {"q": a["q"][..., :8], "out": a["out"][..., :8]}, "k_cache needs q's head size 8, got 16"),
    ("attention", lambda a: {"seq_lens": torch.ones(2)}, "seq_lens needs dtype int32 or int64, got float32"),
    ("attention", lambda a: {"seq_lens": ints([1])}, "seq_lens needs shape [2], got [1]"),
    ("attention", lambda a: {"block_table": ints([0, 1])}, "block_table needs shape [2, any], got [2]"),
    ("attention", lambda a: {"out": a["q"]}, "out is written, so it needs memory of its own, but it overlaps q"),
    (
        "attention",
        lambda a: {"out": a["out"][:1].expand(2, -1, -1, -1)},
        "out is written, so it needs strides that do not overlap",
    ),
    ("attention", lambda a: {"window": 0}, "window needs to be 1 or more, got 0"),
    ("attention", lambda a: {"window_right": 2}, "window_right needs causal=False"),
    ("attention", lambda a: {"softcap": 0.0}, "softcap needs to be finite and above 0, got 0"),
    ("attention", lambda a: {"scale": float("nan")}, "scale needs to be finite"),
    ("attention", lambda a: {"v_cache": a["v_cache"][..., :8]}, "out needs shape [2, 4, 3, 8], got [2, 4, 3, 16]"),
    ("attention", lambda a: {"schedule": "fast"}, "schedule needs to be whole, split, balanced, prefill or mixed"),
    ("attention", lambda a: {"sinks": torch.ones(2)}, "sinks needs shape [4], got [2]"),
    ("attention", lambda a: {"alibi_slopes": torch.ones(2)}, "alibi_slopes needs shape [4] or [2, 4], got [2]"),
    ("attention", lambda a: {"k_scale": torch.ones(1)}, "k_scale needs a float8_e4m3fn cache"),
    (
        "attention",
        lambda a: {**float8_cache(a), "v_scale": torch.ones(3)},
        "v_scale needs one element, or shape [2] or [2, 2, 8], got [3]",
    ),
    (
        "attention",
        lambda a: {"row_offsets": ints([0, 1, 3])},
        "q needs shape [1, heads, total rows, D] with row_offsets",
    ),
    ("attention", lambda a: {"parents": ints([[-1, 0, 0]] * 2), "causal": False}, "parents needs causal=True"),
    ("attention", lambda a: {"workspace": torch.ones(1 << 16)}, "workspace needs dtype uint8, got float32"),
    (
        "attention",
        lambda a: {"workspace": torch.ones(1 << 20, dtype=torch.uint8)[1:]},
        "workspace needs 16-byte alignment",
    ),
    ("merge_attention", lambda a: {"lses": a["lses"] * 2}, "lses needs 1 parts like outs, got 2"),
    ("merge_attention", lambda a: {"outs": a["outs"] * 33}, "outs needs 1 to 32 parts, got 33"),
    ("kv_write", lambda a: {"positions": None}, "needs positions or slots, got neither"),
    ("kv_write", lambda a: {"slots": ints([[0] * 3] * 2)}, "needs positions or slots, got both"),
    ("kv_write", lambda a: {"k": a["k"].half()}, "k needs dtype float32, got float16"),
    ("kv_write", lambda a: {"positions": ints([[0, 1]])}, "positions needs shape [2] or [2, 3], got [1, 2]"),
    (
        "kv_write",
        lambda a: {"v_cache": a["k_cache"]},
        "k_cache is written, so it needs memory of its own, but it overlaps v_cache",
    ),
    ("rope_kv_write", lambda a: {"k": a["k"][:, :, :2]}, "k needs shape [2, any, 3, 16], got [2, 2, 2, 16]"),
    ("rope_kv_write", lambda a: {"k_weight": torch.ones(8)}, "k_weight needs shape [16], got [8]"),
    ("rope_kv_write", lambda a: {"eps": -1.0}, "eps needs to be finite and not negative, got -1"),
    (
        "rope_kv_write",
        lambda a: {"row_offsets": ints([0, 1, 3])},
        "positions needs shape [1, total rows] with row_offsets",
    ),
    (
        "rope_kv_write",
        lambda a: {"k": a["out"][:, :2]},
        "out is written, so it needs memory of its own, but it overlaps k",
    ),
    (
        "rope_kv_write",
        lambda a: dict.fromkeys(("q", "out"), torch.ones(2, 4, 3, 513)),
        "q's head size needs to be at most 512, got 513",
    ),
    ("kv_accept", lambda a: {"path": ints([0, 1])}, "path needs shape [2, any], got [2]"),
    ("linear", lambda a: {"weight": torch.randn(5, 15)}, "weight needs shape [any, 16], got [5, 15]"),
    ("linear", lambda a: {"weight": torch.randn(16, 5).T}, "weight needs stride 1 in its last dimension, got 5"),
    ("linear", lambda a: {"bias": torch.randn(4)}, "bias needs shape [5], got [4]"),
    ("linear", lambda a: {"x": torch.tensor(1.0)}, "x needs 1 or more dimensions, got 0"),
    ("linear", lambda a: {"out": a["x"][:, 11:]}, "out is written, so it needs memory of its own, but it overlaps x"),
    ("embed", lambda a: {"ids": ints([1, 2, 3], torch.int16)}, "ids needs dtype int32 or int64"),
    ("embed", lambda a: {"out": a["out"][:2]}, "out needs shape [3, 16], got [2, 16]"),
    ("rmsnorm", lambda a: {"eps": -1.0}, "eps needs to be finite and not negative, got -1"),
    (
        "rmsnorm",
        lambda a: {"x": a["out"][:2], "out": a["out"][1:]},
        "out is written, so it needs memory of its own, but it overlaps x",
    ),
    (
        "add_rmsnorm",
        lambda a: {"residual": a["out"]},
        "out is written, so it needs memory of its own, but it overlaps residual",
    ),
    ("gated_silu", lambda a: {"up": a["up"][:1]}, "up needs shape [3, 16], got [1, 16]"),
    ("rope", lambda a: {"inv_freq": torch.ones(9)}, "inv_freq's length needs to be at most 8, got 9"),
    ("rope", lambda a: {"inv_freq": a["inv_freq"].bfloat16()}, "inv_freq needs dtype float32, got bfloat16"),
    ("sample", lambda a: {"temperature": -1.0}, "temperature needs to be finite and not negative, got -1"),
    ("sample", lambda a: {"temperature": float("nan")}, "temperature needs to be finite and not negative, got nan"),
    ("sample", lambda a: {"temperature": 1e300}, "temperature needs to be finite and not negative, got 1e+300"),
    ("sample", lambda a: {"top_k": -1}, "top_k needs to be 0 or more, got -1"),
    ("sample", lambda a: {"top_p": 0.0}, "top_p needs to be above 0 and at most 1, got 0"),
    ("sample", lambda a: {"top_p": 1.5}, "top_p needs to be above 0 and at most 1, got 1.5"),
    ("sample", lambda a: {"min_p": 2.0}, "min_p needs to be from 0 to 1, got 2"),
    ("sample", lambda a: {"seeds": ints([1])}, "seeds needs shape [2], got [1]"),
    ("sample", lambda a: {"positions": torch.ones(2)}, "positions needs dtype int32 or int64, got float32"),
    ("sample", lambda a: {"token_ids": ints([1, 2])}, "token_ids needs shape [9] or [2, 9], got [2]"),
    ("sample", lambda a: {"logits": a["logits"][:, :0]}, "logits needs 1 or more columns, got 0"),
    ("sample", lambda a: {"out": a["seeds"]}, "out is written, so it needs memory of its own, but it overlaps seeds"),
    ("log_probs", lambda a: {"temperature": 0.0}, "temperature needs to be finite and above 0, got 0"),
    ("log_probs", lambda a: {"ids": ints([1])}, "ids needs shape [2] or [2, any], got [1]"),
    ("log_probs", lambda a: {"out": a["out"].half()}, "out needs dtype float32, got float16"),
]

# Values that kernels bound, and that SAMEBITS_CHECK=1 refuses.
BAD_VALUES = [
    ("attention", lambda a: {"seq_lens": ints([8, 9])}, "seq_lens needs values from 0 to 8, got 9"),
    ("attention", lambda a: {"block_table": ints([[0], [2]])}, "block_table needs values from 0 to 1, got 2"),
    ("attention", lambda a: {"key_starts": ints([0, 9])}, "key_starts needs values from"),
    ("attention", lambda a: {"parents": ints([[-1, 1, 0]] * 2)}, "parents needs values from -1 to 0, got 1"),
    (
        "attention",
        lambda a: {"q": a["q"][:1], "out": a["out"][:1], "row_offsets": ints([0, 3, 2])},
        "row_offsets needs values from 3 to 3, got 2",
    ),
    ("kv_write", lambda a: {"positions": ints([0, 6])}, "positions needs values from 0 to 7, got 8"),
    (
        "kv_write",
        lambda a: {"positions": None, "slots": ints([[0, 1, 16]] * 2)},
        "slots needs values from 0 to 15, got 16",
    ),
    ("kv_write", lambda a: {"block_table": ints([[0], [-1]])}, "block_table needs values from 0 to 1, got -1"),
    ("rope_kv_write", lambda a: {"positions": ints([0, 6])}, "positions needs values from 0 to 7, got 8"),
    ("kv_accept", lambda a: {"path": ints([[2, 1], [0, 1]])}, "path needs values from 3 to 7, got 1"),
    ("embed", lambda a: {"ids": ints([1, 5, 3])}, "ids needs values from 0 to 4, got 5"),
    ("sample", lambda a: {"token_ids": torch.full((9,), 2**31)}, "token_ids needs values from 0 to 2147483647"),
    ("log_probs", lambda a: {"ids": ints([-1, 9])}, "ids needs values from 0 to 8, got 9"),
]


@pytest.mark.parametrize(("op", "change", "message"), BAD_CALLS, ids=[f"{op}: {text}" for op, _, text in BAD_CALLS])
def test_bad_calls(device, op, change, message):
    check_refused(good_arguments, op, change, message)


@pytest.mark.parametrize(("op", "change", "message"), BAD_VALUES, ids=[f"{op}: {text}" for op, _, text in BAD_VALUES])
def test_bad_values_are_errors_only_on_request(device, monkeypatch, op, change, message):
    monkeypatch.setenv("SAMEBITS_CHECK", "1")
    arguments = check_refused(good_arguments, op, change, message)
    monkeypatch.setenv("SAMEBITS_CHECK", "0")
    getattr(samebits, op)(**arguments)


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("temperature", [1.0], "temperature needs shape [2], got [1]"),
        ("top_p", [1, 1], "top_p needs dtype float32, got int64"),
        ("top_k", [1.0, 1.0], "top_k needs dtype int32 or int64, got float32"),
        ("top_k", [1, -1], "top_k needs values from 0 to"),
        ("min_p", [0.0, 2.0], "min_p needs to be from 0 to 1, got 2 (SAMEBITS_CHECK)"),
    ],
)
def test_bad_options_by_row(device, monkeypatch, name, values, message):
    monkeypatch.setenv("SAMEBITS_CHECK", "1")
    for function, keyword in ((samebits.sample, name), (torch.ops.samebits.sample, f"row_{name}")):
        with pytest.raises(RuntimeError, match=re.escape(f"sample: {message}")):
            function(**good_arguments("sample"), **{keyword: torch.tensor(values)})


def test_a_padded_graph_batch_is_no_error(device, dtype, monkeypatch):
    monkeypatch.setenv("SAMEBITS_CHECK", "1")
    case = random_case(dtype, [40, 0]).paged(16)
    table = case.options["block_table"]
    table[1] = table[0]
    before, rows = (case.k.clone(), case.v.clone()), torch.ones(2, 2, 1, 64, dtype=dtype)
    samebits.kv_write(case.k, case.v, rows, rows, slots=ints([[-1], [-1]]), block_table=table)
    assert_same_bits((case.k, case.v), before)
    assert (case.run()[0][1] == 0).all()


def test_value_checks_stand_aside_during_capture(cuda, monkeypatch):
    monkeypatch.setenv("SAMEBITS_CHECK", "1")
    arguments = good_arguments("embed") | {"ids": ints([1, 5, 3])}
    capture(lambda: samebits.embed(**arguments)).replay()
    assert (arguments["out"][1] == 0).all()


def test_overlap_is_judged_byte_by_byte():
    buffer, table = torch.zeros(400), torch.ones(1)
    for _ in range(500):
        views, elements = [], []
        for _ in "ab":
            offset, inner, outer = (int(torch.randint(low, high, ())) for low, high in ((0, 30), (2, 9), (0, 30)))
            layout = ((2, 3, 2), (2 * inner + 2 + outer, inner, 1), offset)
            views.append(buffer.as_strided(*layout))
            elements.append(set(torch.arange(400).as_strided(*layout).flatten().tolist()))
        if elements[0] & elements[1]:
            with pytest.raises(RuntimeError, match="overlaps x"):
                samebits.linear(views[0], table.expand(2, 2).clone(), out=views[1])
        else:
            samebits.linear(views[0], table.expand(2, 2).clone(), out=views[1])


def test_wrapper_only_refusals():
    with pytest.raises(ValueError, match="linear: mode needs to be one of fixed, rows, gemm, batched_gemv, got 'fast'"):
        samebits.linear(**good_arguments("linear"), mode="fast")
    with pytest.raises(RuntimeError, match=re.escape("linear: out needs shape [3, 5], got [2, 5]")):
        samebits.linear(**good_arguments("linear") | {"out": torch.zeros(2, 5)}, mode="gemm")
    with pytest.raises(RuntimeError, match="select: logits needs 1 or more columns"):
        samebits.select(torch.zeros(3, 0))
