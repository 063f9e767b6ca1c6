"""The table of limits in docs/api.md: calls work at the sizes that users bring, and are refused past the limits."""

import csv
import math
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import samebits
from op_calls import OP_NAMES, halves
from support import assert_same_bits, ints

KEYS, SEQUENCES = 1 << 22, (1 << 16) + 1  # one more than a grid's y and z can count
MOST, MOST_ROWS = 1 << 28, (1 << 31) - 1


def repeated(*shape, dtype=torch.float16):
    """Zeros of any size, in the memory of one row."""
    return torch.zeros(shape[-1:] if shape[-1] <= 1024 else (), dtype=dtype).expand(shape)


def attend(op, pool, lengths, table, **options):
    """With a query of zeros, each key that a row sees has the same weight. `pool` is `[pages, page_size, D]`."""
    q = torch.zeros(1, 1, 1, pool.shape[-1], dtype=pool.dtype)
    options |= {"block_table": table, "return_lse": True}
    if op == "attention":
        return samebits.attention(q, pool[:, None], pool[:, None], lengths, **options)
    return samebits.mla_attention(q, pool, lengths, scale=1.0, value_dim=256, **options)


def pages_of_1_and_3(op, page_size):
    values = torch.tensor([1.0, 3.0], dtype=torch.float16)
    return values[:, None, None].repeat(1, page_size, 16 if op == "attention" else 256)


@pytest.mark.parametrize("op", ["attention", "mla_attention"])
def test_four_million_keys_all_count(device, op):
    table = (torch.arange(KEYS // 256) >= KEYS // 512).int()[None]
    out, lse = attend(op, pages_of_1_and_3(op, 256), ints([KEYS]), table)
    assert (out == 2).all()
    assert lse.item() == pytest.approx(math.log(KEYS), abs=1e-5)  # one tile of 64 keys less would show


@pytest.mark.parametrize("op", ["attention", "mla_attention"])
def test_a_window_at_the_last_position(device, op):
    table = torch.zeros(1, MOST // 1024, dtype=torch.int32)
    table[0, -1] = 1
    out, lse = attend(op, pages_of_1_and_3(op, 1024), ints([MOST]), table, window=2048)
    assert (out == 2).all()
    assert lse.item() == pytest.approx(math.log(2048), abs=1e-5)


def test_writes_at_the_last_position(device):
    """Only the last page of the sequence is page 1, so a position that wrapped would land in page 0."""
    table = torch.zeros(1, MOST // 1024, dtype=torch.int32)
    table[0, -1] = 1
    start, rows, inv_freq = ints([MOST - 2]), halves(1, 1, 2, 256), torch.rand(128)

    def pools():
        return torch.zeros(2, 2, 1, 1024, 256, dtype=torch.float16).unbind()

    def assert_holds(pool, wanted):
        expected = torch.zeros_like(pool)
        expected[1, 0, -2:] = wanted[0, 0]
        assert_same_bits(pool, expected)

    k, v = pools()
    samebits.kv_write(k, v, rows, rows, start, block_table=table)
    assert_holds(k, rows)
    samebits.kv_accept(k, v, start, ints([[1]]), block_table=table)
    assert_holds(v, rows[:, :, [1, 1]])
    k, v = pools()
    samebits.rope_kv_write(k, v, rows, rows, rows, start, inv_freq, block_table=table)
    assert_holds(k, samebits.rope(rows, start, inv_freq))
    latents, _ = pools()
    samebits.mla_write(latents[:, 0], rows[:, 0], None, start, block_table=table)
    assert_holds(latents, rows)


def test_the_widest_rows_of_logits(device):
    width, zero = 1 << 23, ints([0])
    logits = torch.zeros(1, width, dtype=torch.float16)
    assert samebits.log_probs(logits, ints([width - 1])).item() == pytest.approx(-math.log(width), abs=1e-5)
    logits[0, -1] = 60
    assert samebits.select(logits).first.item() == width - 1
    assert samebits.sample(logits, zero, zero, top_p=0.9).item() == width - 1


def test_the_largest_vocabulary_of_a_candidate_head(device):
    head = torch.zeros(1 << 20, 16, dtype=torch.float16)
    head[-1] = 1
    ids, _ = samebits.candidate_head(head[-1:], None, head, head, 3)
    assert ids.tolist() == [[(1 << 20) - 1, 0, 1]]


def indices(high, *shape):
    return torch.randint(high, (7, *shape))


def kv(*names, slots=2):
    return {name: halves(7, 1, slots, 16) for name in names}


def new_token():
    return kv("k_cache", "v_cache") | kv("k", "v", slots=1) | {"positions": indices(2)}


# For seven sequences: the arguments that have an entry for each, and the others.
SEVEN = {
    "add_rmsnorm": lambda: ({"residual": halves(7, 16), "x": halves(7, 16)}, {"weight": halves(16)}),
    "attention": lambda: (kv("q", slots=1) | kv("k_cache", "v_cache") | {"seq_lens": indices(2) + 1}, {}),
    "candidate_head": lambda: (
        {"hidden": halves(7, 16)}, {"down": None, "up": halves(32, 16), "lm_head": halves(32, 16), "num_candidates": 2},
    ),
    "embed": lambda: ({"ids": indices(50)}, {"table": halves(50, 16)}),
    "gated_silu": lambda: ({"gate": halves(7, 16), "up": halves(7, 16)}, {}),
    "kv_accept": lambda: (kv("k_cache", "v_cache") | {"starts": indices(1), "path": indices(1, 1) + 1}, {}),
    "kv_write": lambda: (new_token(), {}),
    "linear": lambda: ({"x": halves(7, 16)}, {"weight": halves(8, 16)}),
    "log_probs": lambda: ({"logits": halves(7, 16), "ids": indices(16)}, {}),
    "merge_attention": lambda: ({"outs": [halves(7, 1, 1, 16)] * 2, "lses": list(torch.randn(2, 7, 1, 1))}, {}),
    "mla_attention": lambda: (
        {"q": halves(7, 1, 1, 256), "block_table": indices(5, 1), "seq_lens": indices(2) + 1},
        {"kv_cache": halves(5, 2, 256), "scale": 0.1, "value_dim": 256},
    ),
    "mla_write": lambda: (
        {"kv_cache": halves(7, 1, 256), "content": halves(7, 1, 256), "positions": indices(1)}, {"rotary": None},
    ),
    "rmsnorm": lambda: ({"x": halves(7, 16)}, {"weight": halves(16)}),
    "rope": lambda: (kv("x") | {"positions": indices(KEYS)}, {"inv_freq": torch.rand(8)}),
    "rope_kv_write": lambda: (new_token() | kv("q", slots=1), {"inv_freq": torch.rand(8)}),
    "sample": lambda: ({"logits": halves(7, 16), "seeds": indices(99), "positions": indices(KEYS)}, {}),
    "select": lambda: ({"logits": halves(7, 16)}, {}),
}  # fmt: skip


@pytest.mark.parametrize("op", OP_NAMES)
def test_65537_sequences_have_the_bits_of_a_few(device, op):
    def tiled(value):
        return list(map(tiled, value)) if isinstance(value, list) else value[torch.arange(SEQUENCES) % 7]

    def everything_after(arguments):
        results = getattr(samebits, op)(**arguments, **shared)
        return [*([results] if isinstance(results, torch.Tensor) else results or []), *arguments.values()]

    few, shared = SEVEN[op]()
    many = {name: tiled(value) for name, value in few.items()}
    assert_same_bits(everything_after(many), tiled(everything_after(few)))


@pytest.mark.parametrize("op", ["attention", "mla_attention"])
def test_65537_ragged_sequences(device, op):
    """Every 4,096th has a row and one key, whose value is then the result."""
    offsets = (torch.arange(SEQUENCES + 1) + 4095) // 4096
    pool, q = halves(17, 1, 256), torch.zeros(1, 1, 17, 256, dtype=torch.float16)
    options = {"seq_lens": offsets.diff(), "block_table": offsets[:-1, None].clamp(max=16), "row_offsets": offsets}
    if op == "attention":
        out = samebits.attention(q, pool[:, None], pool[:, None], **options)
    else:
        out = samebits.mla_attention(q, pool, scale=1.0, value_dim=256, **options)
    assert torch.equal(out[0, 0], pool[:, 0])


def small(*shape, dtype=torch.float16):
    return torch.zeros(shape, dtype=dtype)


def long_table():
    return repeated(1, MOST // 8 + 1, dtype=torch.int32)


def caches():
    return small(1, 1, 8, 16), small(1, 1, 8, 16)


def mla(q=None, kv_cache=None, **options):
    q, kv_cache = small(1, 1, 1, 256) if q is None else q, small(1, 8, 256) if kv_cache is None else kv_cache
    return samebits.mla_attention(q, kv_cache, scale=1.0, value_dim=256, **options)


def many_sequences():
    """One row, and so a small output, for more sequences than a call may have."""
    return {"row_offsets": repeated(MOST + 2, dtype=torch.int32)}


# The op, a call of it, and the message. Nearly all of these sizes exist only as strides of 0 or beside a size of 0, so
# a check that came after any work on them would run out of memory or time.
TOO_LARGE = [
    ("attention", lambda f: f(small(1, 1, 1, 16), *[repeated(1, 1, MOST + 1, 16)] * 2), "the cache's capacity", MOST),
    ("attention", lambda f: f(small(1, 1, 1, 16), *caches(), block_table=long_table()), "block_table spans", MOST),
    ("attention", lambda f: f(small(1, 1, 1, 16), *caches(), **many_sequences()), "the batch size", MOST),
    ("attention", lambda f: f(repeated(1, 2, MOST // 2 + 1, 1), *[small(1, 1, 8, 1)] * 2), "rows times heads", MOST),
    ("attention", lambda f: f(*[small(1, 1, 1, 513)] * 3), "q needs a head size", 512),
    (
        "attention",
        lambda f: f(small(1, 1, 1, 16), *[repeated(MOST_ROWS + 1, 1, 1, 16)] * 2, block_table=ints([[0]])),
        "the cache's first size", MOST_ROWS,
    ),
    ("attention", lambda f: f(small(1, 1, 65, 16), *caches(), parents=ints([[-1] * 65])), "parents", 64),
    ("mla_attention", lambda _: mla(kv_cache=repeated(1, MOST + 1, 256)), "the cache's capacity", MOST),
    ("mla_attention", lambda _: mla(block_table=long_table()), "block_table spans", MOST),
    ("mla_attention", lambda _: mla(**many_sequences()), "the batch size", MOST),
    ("mla_attention", lambda _: mla(indices=repeated(1, 1, MOST + 1, dtype=torch.int32)), "the indices", MOST),
    (
        "mla_attention", lambda _: mla(kv_cache=repeated(8, MOST, 256), indices=ints([[[0]]])),
        "a sparse cache's slot count", MOST_ROWS,
    ),
    ("merge_attention", lambda f: f([small(1, 1, 1, 8)] * 33, [small(1, 1, 1)] * 33), "outs", 32),
    ("kv_write", lambda f: f(*caches(), *[repeated(1, 1, MOST + 1, 16)] * 2, ints([0])), "k's row count", MOST),
    ("kv_write", lambda f: f(*caches(), *caches(), ints([0]), block_table=long_table()), "block_table spans", MOST),
    ("kv_write", lambda f: f(*caches(), *caches(), ints([0]), **many_sequences()), "the batch size", MOST),
    ("kv_accept", lambda f: f(*caches(), ints([0]), ints([[0]]), block_table=long_table()), "block_table spans", MOST),
    (
        "rope_kv_write",
        lambda f: f(*caches(), *caches(), small(1, 1, 8, 16), ints([0]), torch.ones(8), block_table=long_table()),
        "block_table spans", MOST,
    ),
    (
        "mla_write", lambda f: f(small(1, 8, 256), repeated(1, MOST + 1, 256), None, ints([0])),
        "content's row count", MOST,
    ),
    ("linear", lambda f: f(repeated(MOST + 1, 8), small(0, 8)), "x's row count", MOST),
    ("linear", lambda f: f(small(0, 8), repeated(MOST + 1, 8)), "weight's row count", MOST),
    ("linear", lambda f: f(*[small(0, MOST + 1)] * 2), "x's width", MOST),
    ("embed", lambda f: f(small(5, 0), repeated(MOST_ROWS + 1, dtype=torch.int32)), "the number of ids", MOST_ROWS),
    ("rmsnorm", lambda f: f(small(MOST_ROWS + 1, 0), small(0)), "x's row count", MOST_ROWS),
    ("add_rmsnorm", lambda f: f(*[small(MOST_ROWS + 1, 0)] * 2, small(0)), "x's row count", MOST_ROWS),
    ("gated_silu", lambda f: f(*[small(MOST_ROWS + 1, 0)] * 2), "gate's row count", MOST_ROWS),
    ("rope", lambda f: f(small(1, 0, MOST_ROWS + 1, 2), ints([0]), torch.ones(1)), "the row count", MOST_ROWS),
    ("select", lambda f: f(small(0, (1 << 30) + 1)), "logits' width", 1 << 30),
    ("sample", lambda f: f(small(0, (1 << 23) + 1), ints([]), ints([])), "logits' width", 1 << 23),
    (
        "sample", lambda f: f(repeated(MOST_ROWS + 1, 8), ints([0]), ints([0]), out=ints([0])),
        "logits' row count", MOST_ROWS,
    ),
    ("log_probs", lambda f: f(small(0, (1 << 23) + 1), ints([])), "logits' width", 1 << 23),
    (
        "candidate_head", lambda f: f(small(1, 16), None, *[repeated((1 << 20) + 1, 16)] * 2, 8),
        "the vocabulary size", 1 << 20,
    ),
    ("candidate_head", lambda f: f(small(1, 16), None, *[small(300, 16)] * 2, 257), "num_candidates", 256),
]  # fmt: skip


@pytest.mark.parametrize(
    ("op", "call", "what", "limit"), TOO_LARGE, ids=[f"{op}: {what}" for op, _, what, _ in TOO_LARGE]
)
def test_a_call_past_a_limit_is_refused_by_name(device, op, call, what, limit):
    with pytest.raises(RuntimeError, match=rf"^{op}: (?=.*{re.escape(what)}).* {limit}\b.*, got"):
        call(getattr(samebits, op))


def test_memory_grows_no_faster_than_the_work(tmp_path):
    script, output = Path(__file__).parents[2] / "bench" / "scaling.py", tmp_path / "scaling.csv"
    subprocess.run([sys.executable, script, "--device", "cpu", "--output", output], check=True, capture_output=True)
    rows = list(csv.DictReader(output.read_text().splitlines()[1:]))
    assert len(rows) == 15
    for row in rows:
        assert float(row["workspace_kb"]) < float(row["extra_kb"]), row
        assert float(row["memory_ratio"]) <= (1 if row["grown"] == "keys" else 10), row
