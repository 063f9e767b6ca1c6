"""kv_write and kv_accept."""

import random

import pytest
import torch

import samebits
from attention_cases import FLOAT8, random_case, random_parents
from samebits import reference
from support import INF, NAN, assert_same_bits, bits, ints, misaligned

TABLE = [[4, 1, -1], [0, 9, 2]]  # of a pool of 5 pages
PLACEMENTS = {
    "first positions": lambda: {"positions": ints([5, 0])},
    "row positions": lambda: {"positions": ints([[7, 0, -1, 3], [2, 8, 2**32 + 1, 1]], torch.int64)},
    "slots": lambda: {"slots": ints([[15, -1, 0, 16], [8, 3, 2**32 + 1, 7]], torch.int64)},
    "paged": lambda: {"positions": ints([6, 14]), "block_table": ints(TABLE)},
    "paged slots": lambda: {"slots": ints([[39, 40, 0, 17], [8, -5, 2, 7]]), "block_table": ints(TABLE)},
    "ragged": lambda: {"positions": ints([6, 1]), "row_offsets": ints([1, 4, 7])},
    "ragged paged": lambda: {"positions": ints([7, 16]), "row_offsets": ints([0, 0, 8]), "block_table": ints(TABLE)},
    "ragged slots": lambda: {"slots": torch.arange(8)[None], "row_offsets": ints([2, 3, 6])},
}


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("scales", [None, "none", "tensor", "head", "token"])
@pytest.mark.parametrize("head_dim", [46, 128])
def test_kv_write_matches_the_reference(device, dtype, placement, scales, head_dim):
    where = PLACEMENTS[placement]()
    shape = (5 if "block_table" in where else 2, 3, 8, head_dim)
    k, v = (torch.randn(2, 4, 3, head_dim).to(dtype) * 30 for _ in "kv")
    k, v = (rows.flatten(0, 1)[None] if "row_offsets" in where else rows for rows in (k, v))
    ours = {name: torch.randn(shape).to(FLOAT8 if scales else dtype) for name in ("k_cache", "v_cache")}
    ours["v_cache"] = misaligned(ours["v_cache"])
    if scale_shape := {"tensor": (1,), "head": (3,), "token": shape[:3]}.get(scales):
        ours |= {name: torch.rand(scale_shape) + 0.05 for name in ("k_scale", "v_scale")}
    before, want = ours["k_cache"].clone(), {name: tensor.clone() for name, tensor in ours.items()}

    samebits.kv_write(k=k.transpose(1, 2), v=v.transpose(1, 2), **ours, **where)
    reference.kv_write(k=k.transpose(1, 2), v=v.transpose(1, 2), **want, **where)
    assert_same_bits(list(ours.values()), list(want.values()))
    assert not torch.equal(bits(before), bits(ours["k_cache"]))


def test_writes_out_of_range_are_dropped(device, dtype):
    buffer = torch.zeros(2, 1, 2, 48, 8, dtype=dtype)
    k_cache, v_cache = buffer[:, :, :, 8:40]
    rows = torch.ones(1, 2, 4, 8, dtype=dtype)
    samebits.kv_write(k_cache, v_cache, rows[:, :, :1], rows[:, :, :1], ints([-1]))
    samebits.kv_write(k_cache, v_cache, rows, rows, ints([30]))
    want = torch.zeros_like(buffer)
    want[:, :, :, 38:40] = 1
    assert_same_bits(buffer, want)


def test_float8_rounding_of_every_float16(device):
    values = torch.arange(-32768, 32768).short().view(torch.float16).view(1, 1, 256, 256)
    k_cache, v_cache = (torch.zeros(values.shape, dtype=FLOAT8) for _ in "kv")
    samebits.kv_write(k_cache, v_cache, values, values, ints([0]))
    want = values.float().clamp(-448, 448).to(FLOAT8)
    torch.testing.assert_close(k_cache.float(), want.float(), rtol=0, atol=0, equal_nan=True)


def test_token_scales_ignore_what_is_not_finite(device):
    rows = torch.tensor([[0, 0, 0, 0], [896, -INF, NAN, 2]])[None, None]
    k_cache, v_cache = (torch.zeros(rows.shape, dtype=FLOAT8) for _ in "kv")
    scale = torch.zeros(1, 1, 2)
    samebits.kv_write(k_cache, v_cache, rows, rows, ints([0]), k_scale=scale)
    want = torch.tensor([[0, 0, 0, 0], [896, -896, NAN, 2]])[None, None]
    torch.testing.assert_close(k_cache.float() * scale[..., None], want, equal_nan=True)


@pytest.mark.parametrize("float8", [None, "token"])
@pytest.mark.parametrize("page_size", [None, 5])
@pytest.mark.parametrize("op", [samebits.kv_accept, reference.kv_accept])
def test_an_accepted_path_is_where_plain_decoding_puts_it(device, dtype, float8, page_size, op):
    parents = random_parents(random.Random(1), 20)
    path = [19]
    while parents[path[0]] >= 0:
        path.insert(0, parents[path[0]])
    assert path != list(range(len(path)))
    tree = random_case(dtype, [75, 30], 20, head_dim=40, float8=float8, parents=ints([parents] * 2))
    tree = tree.paged(page_size) if page_size else tree
    verified, _ = tree.run()

    cache = {name: value for name, value in tree.options.items() if name != "parents"}
    op(tree.k, tree.v, ints([55, 10]), ints([[*path, -1, 3]] * 2), **cache)
    plain = samebits.attention(tree.q[:, :, path], tree.k, tree.v, ints([55, 10]) + len(path), **cache)
    assert_same_bits(plain, verified[:, :, path])
