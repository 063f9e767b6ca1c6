"""The cache writes, on drawn calls. The references fix every bit, whatever the batch and the layout."""

import torch

from attention_cases import FLOAT8
from drawing import drawn
from host_calls import run_on, unwritten
from mla_cases import FORMATS, columns_of, content_and_rotary, empty_cache, relaid
from samebits import reference
from support import assert_same_bits, ints


class Pool:
    """A cache's pages, and sequences that own some of them. No two rows are ever sent to one slot."""

    def __init__(self, draw):
        self.draw, self.batch, self.page_size = draw, draw.integer("batch", 1, 4), draw.size("page size", 1, 40)
        self.pages, self.capacity, self.table = self.batch, self.page_size, {}
        if draw.flag("paged"):
            width = draw.integer("pages a sequence", 1, 4)
            self.pages, self.capacity = self.batch * width + 1, width * self.page_size
            entries = torch.randperm(self.pages + 2) - 1  # one is -1, and one is past the pool
            self.table = {"block_table": entries[: self.batch * width].view(self.batch, width)}

    def placement(self, kinds=("first positions", "row positions", "slots")):
        """The new rows' batch and count, and the arguments that say where they go. Some go nowhere."""
        batch, rows, where = self.batch, self.draw.size("rows", 1, 9), dict(self.table)
        if self.draw.flag("ragged"):
            offsets = torch.randint(batch * rows + 1, (batch + 1,)).sort().values
            batch, rows, where["row_offsets"] = 1, batch * rows, offsets
        kind = self.draw.choice("placement", *kinds)
        if kind == "first positions":
            where["positions"] = torch.randint(-2, self.capacity + 1, (self.batch,))
        elif kind == "row positions":
            where["positions"] = torch.rand(batch, max(rows, self.capacity) + 3).argsort()[:, :rows] - 2
        else:
            slots = torch.randperm(max(batch * rows, self.pages * self.page_size) + 3) - 2
            where["slots"] = slots[: batch * rows].view(batch, rows)
        return batch, rows, where

    def kv_cache(self, dtype):
        shape = (self.pages, self.draw.size("heads", 1, 9), self.page_size)
        sizes = dict.fromkeys("kv", self.draw.size("head size", 1, 512))
        if self.draw.flag("values of their own size"):
            sizes["v"] = self.draw.size("value size", 1, 512)
        scales = self.draw.choice("float8", None, None, "none", "tensor", "head", "token")
        cache = {f"{name}_cache": torch.randn(*shape, sizes[name]).to(FLOAT8 if scales else dtype) for name in "kv"}
        if scale_shape := {"tensor": (1,), "head": shape[1:2], "token": shape}.get(scales):
            cache |= {name: torch.rand(scale_shape) + 0.05 for name in ("k_scale", "v_scale")}
        return cache, shape[1], sizes


def tokens(dtype, *shape):
    return (torch.randn(shape) * torch.randn(*shape[:-1], 1).mul(2).exp().clamp(max=1000)).to(dtype)


def check_against_reference(draw, device, op, cache, inputs):
    want = {name: tensor.clone() for name, tensor in cache.items()}
    getattr(reference, op)(**want, **inputs)
    assert_same_bits(run_on(device, op, cache | inputs), list(want.values()))
    assert_same_bits(run_on(device, op, relaid(cache | inputs, draw.layout)), list(want.values()), "in another layout")


@drawn(percent=3)
def test_kv_write(draw, device):
    dtype, pool = draw.dtype(), Pool(draw)
    (cache, heads, sizes), (batch, rows, where) = pool.kv_cache(dtype), pool.placement()
    new = {name: tokens(dtype, batch, heads, rows, sizes[name]) for name in "kv"}
    check_against_reference(draw, device, "kv_write", cache, new | where)


@drawn(percent=3)
def test_mla_write(draw, device):
    dtype, pool, form = draw.dtype(), Pool(draw), draw.choice("format", *FORMATS)
    columns = draw.choice("columns", *columns_of(form))
    cache, (batch, rows, where) = empty_cache(form, dtype, pool.pages, pool.page_size, columns), pool.placement()
    new = content_and_rotary(tokens(dtype, batch, rows, sum(columns)), columns)
    check_against_reference(draw, device, "mla_write", cache, new | where)


@drawn(percent=2)
def test_kv_accept(draw, device):
    pool, nodes = Pool(draw), draw.size("nodes", 1, 20)
    cache, _, _ = pool.kv_cache(draw.dtype())
    paths = [sorted(draw.rng.sample(range(nodes), draw.integer("accepted", 0, nodes))) for _ in range(pool.batch)]
    path = ints([each + [-1] * (nodes - len(each)) for each in paths])
    inputs = {"starts": torch.randint(pool.capacity, (pool.batch,)), "path": path}
    check_against_reference(draw, device, "kv_accept", cache, inputs | pool.table)


@drawn(percent=3)
def test_rope_kv_write_has_the_bits_of_its_steps(draw, device):
    def turned(x, weight):
        out = unwritten(x.shape, dtype)
        if weight is not None:
            [x] = run_on(device, "rmsnorm", {"out": out, "x": x, "weight": weight})
        return run_on(device, "rope", {"out": out, "x": x, "positions": angles} | turn)[0]

    dtype, pool = draw.dtype(), Pool(draw)
    (cache, heads, sizes), (batch, rows, where) = pool.kv_cache(dtype), pool.placement(["row positions", "slots"])
    head_dim = sizes["k"]
    q = tokens(dtype, batch, draw.size("q heads", 1, 20), rows, head_dim)
    k, v = (tokens(dtype, batch, heads, rows, sizes[name]) for name in "kv")
    angles = where.get("positions", torch.randint(100_000, (batch, rows)))
    turn = {"inv_freq": torch.rand(draw.size("pairs", 0, head_dim // 2)), "interleaved": draw.flag("interleaved")}
    norms = draw.options(**dict.fromkeys(("q_weight", "k_weight"), lambda: torch.randn(head_dim).to(dtype)))

    want = {name: tensor.clone() for name, tensor in cache.items()}
    reference.kv_write(**want, k=turned(k, norms.get("k_weight")), v=v, **where)
    call = {"out": unwritten(q.shape, dtype), **cache, "q": q, "k": k, "v": v, **where, "positions": angles}
    got = run_on(device, "rope_kv_write", draw.layout(call | turn | norms))
    assert_same_bits(got, [turned(q, norms.get("q_weight")), *want.values()])
