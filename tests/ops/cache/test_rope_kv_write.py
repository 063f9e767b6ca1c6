"""The fused op has the bits of rmsnorm, rope and kv_write."""

import pytest
import torch

import samebits
from attention_cases import FLOAT8
from samebits import reference
from support import INF, NAN, assert_same_bits, ints, misaligned

Q_HEADS, KV_HEADS, PAGES, PAGE = 11, 9, 2, 8


def projection(dtype, batch, rows, head_dim):
    """q, k and v as slices of one buffer."""
    heads = torch.randn(batch, rows, Q_HEADS + 2 * KV_HEADS, head_dim).to(dtype).transpose(1, 2)
    return heads.split([Q_HEADS, KV_HEADS, KV_HEADS], 1)


def caches(dtype, head_dim):
    return [torch.full((PAGES, KV_HEADS, PAGE, head_dim), 7.0).to(dtype) for _ in "kv"]


def apart(k_cache, v_cache, q, k, v, positions, inv_freq, q_weight=None, k_weight=None, turn=None, **write):
    def turned(x, weight):
        x = x if weight is None else samebits.rmsnorm(x, weight, 1e-3, weight_offset=1.0)
        return samebits.rope(x, positions, inv_freq, **turn or {})

    samebits.kv_write(k_cache, v_cache, turned(k, k_weight), v, None if "slots" in write else positions, **write)
    return turned(q, q_weight)


@pytest.mark.parametrize(
    ("head_dim", "pairs"), [(1, 0), (46, 23), (64, 32), (80, 16), (128, 64), (300, 150), (512, 256)]
)
@pytest.mark.parametrize("normed", [(), ("q_weight", "k_weight"), ("k_weight",)], ids=["plain", "both", "k"])
def test_every_head_size_in_place_and_unaligned(device, dtype, head_dim, pairs, normed):
    q, k, v = projection(dtype, 2, 3, head_dim)
    q[0, 0, 0, 0], k[0, 1, 0, -1], v[0, 2, 0, 0] = NAN, INF, NAN
    where = (ints([2, 6]), torch.rand(pairs))
    weights = {name: torch.randn(head_dim).to(dtype) for name in normed}
    turn = {"interleaved": head_dim in (46, 80), "attention_factor": 1.25}
    options = {"eps": 1e-3, "weight_offset": 1.0, **turn}
    want = caches(dtype, head_dim)
    want += [apart(*want, q, k, v, *where, **weights, turn=turn), k.clone(), v.clone()]

    got = [misaligned(cache) for cache in caches(dtype, head_dim)]
    shifted = {name: misaligned(tensor) for name, tensor in {"q": q, "k": k, "v": v, "out": q, **weights}.items()}
    got.append(samebits.rope_kv_write(*got, positions=where[0], inv_freq=where[1], **shifted, **options))
    assert_same_bits(got, want[:3])

    got = caches(dtype, head_dim)
    assert samebits.rope_kv_write(*got, q, k, v, *where, **weights, **options, out=q) is q
    assert_same_bits([*got, q, k, v], want)


PLACEMENTS = {
    "tree": (2, {"positions": [[100, 101, 101], [5, 6, -1]], "slots": [[3, 4, 5], [15, 16, -1]]}),
    "paged": (2, {"positions": [1, 7], "block_table": [[1, -1], [0, 9]]}),
    "ragged": (1, {"positions": [[4, 0, 1]], "row_offsets": [0, 1, 2]}),
}


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("float8", [False, True])
def test_every_placement_and_cache_type(device, dtype, placement, float8):
    batch, lists = PLACEMENTS[placement]
    rows, inv_freq = projection(dtype, batch, 3, 64), torch.rand(32)
    indices = {name: ints(values) for name, values in lists.items()}

    def run(op):
        cache = caches(FLOAT8 if float8 else dtype, 64)
        scales = {"k_scale": torch.ones(PAGES, KV_HEADS, PAGE), "v_scale": torch.full((1,), 0.02)} if float8 else {}
        return [op(*cache, *rows, inv_freq=inv_freq, **indices, **scales), *cache, *scales.values()]

    got = run(samebits.rope_kv_write)
    assert_same_bits(got, run(apart))
    assert (got[1].float() != 7).any()
    if not float8:
        torch.testing.assert_close(got, run(reference.rope_kv_write))
