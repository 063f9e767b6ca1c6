"""Values whose head size is not that of the keys."""

import re

import pytest
import torch

import samebits
from attention_cases import FLOAT8
from samebits import reference
from support import assert_same_bits, ints

HEADS, PAGES, PAGE, ROWS = 3, 4, 8, 6


@pytest.fixture(params=[(192, 128), (24, 16), (16, 200), (1, 512), (46, 3)], ids=str)
def sizes(request):
    return dict(zip("kv", request.param, strict=True))


@pytest.fixture(params=[None, "head", "token"])
def cache(request, device, dtype, sizes):
    """Gives the cache as an op leaves it: the left of wider buffers, where a row written too far would show."""
    kind = FLOAT8 if request.param else dtype
    tensors = {f"{name}_cache": torch.randn(PAGES, HEADS, PAGE, 512).to(kind) for name in "kv"}
    if shape := {"head": (HEADS,), "token": (PAGES, HEADS, PAGE)}.get(request.param):
        tensors |= {f"{name}_scale": torch.rand(shape) + 0.05 for name in "kv"}

    def after(op, **arguments):
        whole = {name: tensor.clone() for name, tensor in tensors.items()}
        views = {f"{name}_cache": whole[f"{name}_cache"][..., :size] for name, size in sizes.items()}
        op(**whole | views, block_table=ints([[2, 0], [1, 3]]), **arguments)
        return list(whole.values())

    return after


def new_rows(dtype, sizes):
    return {name: torch.randn(2, HEADS, ROWS, size).to(dtype) for name, size in sizes.items()}


def test_kv_write(cache, dtype, sizes):
    call = new_rows(dtype, sizes) | {"positions": ints([5, 0])}
    assert_same_bits(cache(samebits.kv_write, **call), cache(reference.kv_write, **call))


def test_rope_kv_write(cache, dtype, sizes):
    rows, positions, inv_freq = new_rows(dtype, sizes), ints([5, 0]), torch.rand(sizes["k"] // 2)
    weight, out = torch.randn(sizes["k"]).to(dtype), torch.empty_like(rows["k"])
    turned = samebits.rope(samebits.rmsnorm(rows["k"], weight), positions, inv_freq)
    call = rows | {"q": rows["k"], "q_weight": weight, "k_weight": weight, "positions": positions, "inv_freq": inv_freq}
    got = cache(samebits.rope_kv_write, **call, out=out)
    assert_same_bits([out, *got], [turned, *cache(reference.kv_write, k=turned, v=rows["v"], positions=positions)])
    assert_same_bits(cache(reference.rope_kv_write, **call)[1], got[1])


def test_kv_accept(cache):
    call = {"starts": ints([5, 0]), "path": ints([[0, 2, 7], [3, 4, -1]])}
    assert_same_bits(cache(samebits.kv_accept, **call), cache(reference.kv_accept, **call))


@pytest.mark.parametrize(
    ("cache_size", "size", "message"),
    [(8, 16, "v needs shape [1, 2, 3, 8], got [1, 2, 3, 16]"), (513, 513, "v's head size needs to be at most 512")],
)
def test_a_size_that_does_not_fit_is_refused(device, cache_size, size, message):
    caches, k = [torch.zeros(1, 2, 4, width) for width in (16, cache_size)], torch.ones(1, 2, 3, 16)
    with pytest.raises(RuntimeError, match=re.escape(message)):
        samebits.rope_kv_write(*caches, k, k, torch.ones(1, 2, 3, size), ints([0]), torch.ones(8))
    assert not any(cache.any() for cache in caches)
