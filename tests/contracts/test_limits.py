"""The table of limits in docs/api.md: calls work at the sizes that users bring, and are refused past the limits."""

import csv
import math
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_map_only

import samebits
from op_routes import tensors_in
from samebits.check.inputs import Inputs
from samebits.check.spec import MOST, Size
from support import assert_same_bits, halves, ints

KEYS, SEQUENCES = 1 << 22, (1 << 16) + 1  # one more than a grid's y and z can count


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


@pytest.mark.slow
def test_65537_sequences_have_the_bits_of_a_few(device, spec):
    """No other size of an example is 7, so an axis of 7 is the batch."""

    def tiled(tensor):
        if 7 not in tensor.shape:
            return tensor
        return tensor.index_select(tensor.shape.index(7), torch.arange(SEQUENCES) % 7)

    def everything_after(arguments):
        return tensors_in([spec.wrapper(**arguments), arguments])

    few = spec.example(Inputs(device, torch.float16), Size(batch=7, rows=1, keys=2))
    got = everything_after(tree_map_only(torch.Tensor, tiled, few))
    assert SEQUENCES in got[0].shape
    assert_same_bits(got, list(map(tiled, everything_after(few))))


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


def test_a_call_past_a_limit_is_refused_by_name(device, spec):
    for what, most, arguments in spec.limits(Inputs(device, torch.float16)):
        with pytest.raises(RuntimeError, match=rf"^{spec.name}: (?=.*{re.escape(what)}).* {most}\b.*, got"):
            spec.wrapper(**arguments)


@pytest.mark.slow
def test_memory_grows_no_faster_than_the_work(tmp_path):
    script, output = Path(__file__).parents[2] / "bench" / "scaling.py", tmp_path / "scaling.csv"
    subprocess.run([sys.executable, script, "--device", "cpu", "--output", output], check=True, capture_output=True)
    rows = list(csv.DictReader(output.read_text().splitlines()[1:]))
    assert len(rows) == 15
    for row in rows:
        assert float(row["workspace_kb"]) < float(row["extra_kb"]), row
        assert float(row["memory_ratio"]) <= (1 if row["grown"] == "keys" else 10), row
