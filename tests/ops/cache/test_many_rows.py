"""Past 64 rows, `rope_kv_write` has another GPU kernel. It too has the bits of rmsnorm, rope and kv_write."""

import pytest
import torch

import samebits
from attention_cases import FLOAT8
from support import INF, NAN, assert_same_bits, bits, misaligned

PAGE = 16


def placement(kind, rows, sequences):
    """The batch, the pool's pages, and where the rows go. Some go nowhere."""
    if kind == "contiguous":
        return 2, 2, {"positions": torch.tensor([-3, 2])}
    pages = rows // PAGE + 1
    if kind == "slots":
        slots = torch.randperm(pages * PAGE + 4)[None, :rows] - 2
        return 1, pages, {"positions": torch.randint(1 << 20, (1, rows)), "slots": slots}
    if kind == "paged":
        table = torch.randperm(pages + 2).int()[None] - 1
        return 1, pages, {"positions": torch.tensor([5], dtype=torch.int32), "block_table": table}
    offsets = torch.randint(2, rows - 1, (sequences + 1,)).sort().values
    positions = torch.arange(rows)
    owners = (torch.searchsorted(offsets, positions, right=True) - 1).clamp(min=0)
    # Each sequence has its own turn of the pages, so a row that is given to the wrong one lands elsewhere.
    table = (torch.arange(pages) + torch.arange(sequences)[:, None]) % pages
    positions = (positions - owners * PAGE) % (pages * PAGE)
    return 1, pages, {"positions": positions[None], "row_offsets": offsets.int(), "block_table": table}


def check(
    dtype, head_dim=128, value_dim=None, pairs=None, heads=(5, 3), rows=70, kind="paged", sequences=3, scales=None,
    normed="qk", shifted=None, spoil=None, **turn,
):  # fmt: skip
    batch, pages, where = placement(kind, rows, sequences)
    counts, widths = (heads[0], heads[1], heads[1]), (head_dim, head_dim, value_dim or head_dim)
    columns = [count * width for count, width in zip(counts, widths, strict=True)]
    fused = torch.randn(batch, rows, sum(columns)).to(dtype)
    if spoil:
        spoil(fused)
    parts = zip(fused.split(columns, -1), counts, strict=True)
    q, k, v = (part.unflatten(-1, (count, -1)).transpose(1, 2) for part, count in parts)
    inv_freq = torch.rand(head_dim // 2 if pairs is None else pairs)
    weights = {f"{name}_weight": torch.randn(head_dim).to(dtype) for name in normed}

    cache, size = {}, rows if kind == "contiguous" else PAGE
    for name, width in zip("kv", widths[1:], strict=True):
        pool = torch.full((pages, size, heads[1], width), 7.0).to(FLOAT8 if scales else dtype)
        cache[f"{name}_cache"] = pool.transpose(1, 2)
        if shape := {"tensor": (1,), "head": heads[1:], "token": (pages, heads[1], size)}.get(scales):
            cache[f"{name}_scale"] = torch.rand(shape) + 0.01

    def turned(x, weight):
        x = x if weight is None else samebits.rmsnorm(x, weight, 1e-5, weight_offset=0.5)
        return samebits.rope(x, where["positions"], inv_freq, **turn)

    want = {name: tensor.clone() for name, tensor in cache.items()}
    places = where | {"positions": None} if kind == "slots" else where
    samebits.kv_write(k=turned(k, weights.get("k_weight")), v=v, **want, **places)
    assert not torch.equal(bits(want["k_cache"]), bits(cache["k_cache"]))
    want |= {"out": turned(q, weights.get("q_weight")), "k": k.clone(), "v": v.clone()}

    call = cache | weights | {"q": q, "k": k, "v": v, "out": q if kind == "paged" else torch.empty_like(want["out"])}
    if shifted:
        call[shifted] = misaligned(call[shifted])
    samebits.rope_kv_write(**call, **where, inv_freq=inv_freq, eps=1e-5, weight_offset=0.5, **turn)
    assert_same_bits([call[name] for name in want], list(want.values()))


@pytest.mark.parametrize(
    ("head_dim", "value_dim", "pairs"),
    [
        (8, 16, 4), (16, 8, 8), (32, 32, 0), (64, 64, 32), (80, 256, 16), (96, 96, 12), (128, 128, 64), (192, 128, 96),
        (256, 256, 128), (256, 24, 40), (264, 128, 128), (128, 264, 64), (46, 46, 16),
    ],
)  # fmt: skip
@pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "pairs"])
def test_every_head_size_and_rotary_width(device, dtype, head_dim, value_dim, pairs, interleaved):
    for normed, scales in (("", None), ("qk", "token"), ("q", "head"), ("k", None)):
        check(
            dtype, head_dim, value_dim, pairs, normed=normed, scales=scales, interleaved=interleaved,
            attention_factor=1.25,
        )  # fmt: skip


@pytest.mark.parametrize("kind", ["contiguous", "paged", "slots", "ragged"])
@pytest.mark.parametrize("scales", [None, "none", "tensor", "head", "token"])
def test_every_placement_and_cache_type(device, dtype, kind, scales):
    check(dtype, 64, kind=kind, scales=scales)


@pytest.mark.parametrize("sequences", [1, 31, 32, 33, 1023, 1024, 1100])
def test_a_ragged_row_finds_its_sequence(device, sequences):
    check(torch.bfloat16, 16, heads=(1, 1), rows=1500, kind="ragged", sequences=sequences)


@pytest.mark.parametrize("heads", [(1, 1), (32, 8), (131, 1), (3, 67)], ids=str)
@pytest.mark.parametrize("rows", [64, 65, 700])
def test_every_way_to_share_out_the_heads(device, heads, rows):
    check(torch.bfloat16, heads=heads, rows=rows, scales="head" if rows == 65 else None)


@pytest.mark.parametrize("shifted", ["q", "k", "v", "out", "k_cache", "v_cache", "q_weight", "k_weight"])
@pytest.mark.parametrize("scales", [None, "token"])
def test_one_unaligned_tensor(device, shifted, scales):
    check(torch.float16, kind="slots", scales=scales, shifted=shifted)


@pytest.mark.parametrize("scales", [None, "tensor", "token"])
@pytest.mark.parametrize("normed", ["", "qk"])
def test_quotients_at_every_magnitude_and_special_values(device, dtype, scales, normed):
    def spoil(fused):
        top = 15 if dtype == torch.float16 else 127
        fused[0, :200] *= torch.linspace(-top - 10, top - 2, 200).exp2()[:, None].to(dtype)
        fused[0, 200:240] *= (torch.rand_like(fused[0, 200:240]) * -top).exp2()
        for row, value in enumerate([0.0, -0.0, INF, -INF, NAN], 240):
            fused[0, row, 3::61] = value
        fused[0, 250] = 0

    check(dtype, rows=256, scales=scales, normed=normed, spoil=spoil)
