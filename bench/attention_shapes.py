"""attention on listed shapes beside its peers, its variants beside itself, and rope_kv_write beside its floor."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import samebits
from attention_peers import PEERS, REFUSALS, Kernel, Shape, first_line, flash3_version, flashinfer_version, ints, ours
from harness import Benchmark, Case, Row
from timing import graph_us, input_sets, machine, read_floor_us, require_close

FLOAT8 = torch.float8_e4m3fn


class Contest(NamedTuple):
    group: str
    shape: Shape
    peers: Sequence[str] = tuple(PEERS)


def uniform(batch: int, rows: int, keys: int, **heads: int) -> Shape:
    return Shape((keys,) * batch, rows, **heads)


# Batch and keys.
DECODE = [(1, 1024), (1, 8192), (1, 32768), (1, 131072), (8, 8192), (64, 1024), (64, 8192), (256, 2048)]
# These batches' KV heads do not divide evenly among the 132 SMs of an H100 or an H200.
DECODE += [(12, 8192), (24, 8192)]
VERIFY = [(1, 1024), (1, 8192), (1, 32768), (8, 8192), (64, 8192)]
PREFILL = uniform(1, 2048, 2048)

CONTESTS = [
    *(Contest("decode", uniform(batch, 1, keys)) for batch, keys in DECODE),
    *(Contest("verify", uniform(batch, 8, keys)) for batch, keys in VERIFY),
    Contest("skewed", Shape((65536,) + (512,) * 63), peers=["flash3", "flashinfer"]),
    *(
        Contest("heads", uniform(batch, 1, 8192, **heads))
        for heads in ({"head_dim": 64}, {"head_dim": 256}, {"kv_heads": 32}, {"q_heads": 64})
        for batch in (1, 16)
    ),
    Contest("few heads", uniform(1, 1, 131072, q_heads=4, kv_heads=1)),
    Contest("few heads", uniform(1, 1, 131072, q_heads=8, kv_heads=2)),
    Contest("prefill", PREFILL, peers=["cudnn", "flash", "flash3"]),
]


def normal(*size: int) -> Tensor:
    return torch.randn(size, device="cuda", dtype=torch.bfloat16)


class Inputs:
    """A query, and sets of caches that are windows `step` tokens apart onto one buffer."""

    def __init__(self, shape: Shape, dtype: torch.dtype = torch.bfloat16, tokens: int = 0, step: int = 0) -> None:
        self._tokens = tokens or sum(shape.lens)
        self._step = step or self._tokens
        widths = shape.head_dim, shape.value_dim or shape.head_dim
        self.sets = input_sets(self._step * shape.kv_heads * sum(widths) * dtype.itemsize)
        size = self._tokens + (self.sets - 1) * self._step, shape.kv_heads
        self._q = normal(shape.batch, shape.rows, shape.q_heads, shape.head_dim)
        self._k, self._v = (normal(*size, width).to(dtype) for width in widths)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor, Tensor]:
        window = slice(index * self._step, index * self._step + self._tokens)
        return self._q, self._k[window], self._v[window]

    def time(self, name: str, kernel: Kernel, want: Tensor) -> float:
        require_close(name, kernel(*self[0]), want)
        return graph_us(lambda index: kernel(*self[index]), self.sets)

    def expected(
        self, shape: Shape, window: int | None = None, softcap: float | None = None, sinks: Tensor | None = None
    ) -> Tensor:
        """Plain float32 attention of set 0."""
        keys = slice(1 - shape.rows - window if window else 0, None)
        q, k, v = self[0]
        outs = []
        for rows, *sides in zip(
            q, k[: sum(shape.lens)].split(shape.lens), v[: sum(shape.lens)].split(shape.lens), strict=True
        ):
            seen_k, seen_v = (side[keys].float() for side in sides)
            scores = torch.einsum("nhgd,lhd->hgnl", rows.float().unflatten(1, (shape.kv_heads, -1)), seen_k)
            scores *= shape.head_dim**-0.5
            if softcap:
                scores = softcap * (scores / softcap).tanh()
            age = ints(range(len(seen_k) - shape.rows, len(seen_k)))[:, None] - ints(range(len(seen_k)))
            scores.masked_fill_((age < 0) | (age >= (window or len(seen_k))), -torch.inf)
            total = scores.logsumexp(-1, keepdim=True)
            if sinks is not None:
                total = total.logaddexp(sinks.view(shape.kv_heads, -1, 1, 1))
            weights = (scores - total).exp()
            outs.append(torch.einsum("hgnl,lhd->nhgd", weights, seen_v).flatten(1, 2))
        return torch.stack(outs)


def describe(group: str, shape: Shape) -> dict[str, object]:
    heads = f"{shape.q_heads}/{shape.kv_heads}x{shape.head_dim}" + (f"/{shape.value_dim}" if shape.value_dim else "")
    return {"case": group, "batch": shape.batch, "rows": shape.rows, "keys": max(shape.lens), "heads": heads}


def planned_us(shape: Shape, **options: Any) -> float:
    mean_keys = sum(shape.lens) // shape.batch
    sizes = shape.batch, shape.rows, shape.q_heads, shape.kv_heads, shape.head_dim, mean_keys
    return samebits.plan_attention(*sizes, value_dim=shape.value_dim, **options).estimated_us


def against_peers(contest: Contest, peers: Sequence[str]) -> Row:
    shape, inputs = contest.shape, Inputs(contest.shape)
    want = inputs.expected(shape)
    our_us = inputs.time("samebits", ours(shape), want)
    times: dict[str, float] = {}
    forms = [(peer, make) for peer in peers if peer in contest.peers for make in PEERS[peer]]
    for name, make in forms:
        try:
            times[name] = min(inputs.time(name, make(shape), want), times.get(name, torch.inf))
        except NotImplementedError:
            continue
        except (*REFUSALS, AssertionError) as error:
            print(f"# {name} is left out of {describe(contest.group, shape)}: {first_line(error)}")
    return {
        "ours_us": our_us,
        "ratio": our_us / min(times.values()) if times else None,
        "read_share": read_floor_us(shape.cache_bytes()) / our_us,
        "planned_us": planned_us(shape),
        **{f"{name}_us": time for name, time in times.items()},
    }


def against_itself(group: str, base: Shape, shape: Shape, layout: dict[str, Any], options: dict[str, Any]) -> Row:
    """The ratio is a variant's time over that of the plain call on `base`.

    `layout` goes to the variant's `Inputs`, and `options` to the kernel. `sinks=True` stands for random ones.
    """
    inputs, plain = Inputs(shape, **layout), Inputs(base)
    cache_dtype = inputs[0][1].dtype
    if cache_dtype == FLOAT8:
        options = options | dict.fromkeys(("k_scale", "v_scale"), torch.ones(1, device="cuda"))
    if options.get("sinks"):
        options = options | {"sinks": torch.randn(shape.q_heads, device="cuda")}
    base_us = plain.time("samebits", ours(base), plain.expected(base))
    want = inputs.expected(shape, options.get("window"), options.get("softcap"), options.get("sinks"))
    our_us = inputs.time(group, ours(shape, **options), want)
    return {
        "ours_us": our_us,
        "ratio": our_us / base_us,
        "read_share": read_floor_us(base.cache_bytes(cache_dtype.itemsize)) / our_us,
        "planned_us": planned_us(shape, cache_dtype=cache_dtype, window=options.get("window")),
        "plain_us": base_us,
    }


def rotated(x: Tensor, weight: Tensor | None, angles: Tensor) -> Tensor:
    """Plain float32 norm and rope of `x [B, H, n, D]`, by `angles [n, D / 2]`."""
    x = x.float()
    if weight is not None:
        x = torch.nn.functional.rms_norm(x, weight.shape, weight.float(), eps=1e-6)
    low, high = x.chunk(2, -1)
    return torch.cat([low * angles.cos() - high * angles.sin(), high * angles.cos() + low * angles.sin()], -1)


def against_floor(shape: Shape, norms: bool, page: int = 16) -> Row:
    """rope_kv_write of each sequence's last rows, from one fused projection into shuffled pages."""
    heads, size, keys = (shape.q_heads, shape.kv_heads, shape.kv_heads), shape.head_dim, shape.lens[0]
    read_bytes = 2 * shape.batch * shape.rows * sum(heads) * size
    sets, first = input_sets(read_bytes), keys - shape.rows
    projections = normal(sets, shape.batch, shape.rows, sum(heads), size).transpose(2, 3)
    # The caches hold only the pages that are written.
    pages = keys // page - first // page
    caches = normal(sets, 2, shape.batch * pages, page, shape.kv_heads, size).transpose(3, 4)
    written = ints(torch.randperm(shape.batch * pages).tolist()).view(shape.batch, pages)
    table, positions = torch.nn.functional.pad(written, (first // page, 0)), ints([first] * shape.batch)
    inv_freq = 1e6 ** (ints(range(0, size, 2)) / -size)
    q_weight, k_weight = (normal(size), normal(size)) if norms else (None, None)

    def run(index: int) -> Tensor:
        q, k, v = projections[index].split(heads, 1)
        return samebits.rope_kv_write(
            caches[index, 0], caches[index, 1], q, k, v, positions, inv_freq,
            block_table=table, q_weight=q_weight, k_weight=k_weight,
        )  # fmt: skip

    q, k, v = projections[0].split(heads, 1)
    angles = ints(range(first, keys))[:, None] * inv_freq
    require_close("q", run(0), rotated(q, q_weight, angles))
    for name, cache, want in zip("kv", caches[0], (rotated(k, k_weight, angles), v), strict=True):
        require_close(name, cache[written].transpose(1, 2).flatten(2, 3)[:, :, -shape.rows :], want)
    our_us, floor_us = graph_us(run, sets), read_floor_us(2 * read_bytes)
    return {"ours_us": our_us, "ratio": our_us / floor_us, "floor_us": floor_us}


def cases(peers: Sequence[str]) -> Iterator[Case]:
    def variant(group: str, base: Shape, shape: Shape, layout: dict[str, Any], **options: Any) -> Case:
        return Case(describe(group, shape), partial(against_itself, group, base, shape, layout, options))

    for contest in CONTESTS:
        yield Case(describe(contest.group, contest.shape), partial(against_peers, contest, peers))
    for shape in (uniform(1, 1, 8192), uniform(1, 1, 32768), uniform(64, 1, 1024), uniform(8, 8, 8192)):
        for page in (16, 64):
            yield variant(f"pages of {page}", shape, shape, {}, page=page)
    for shape in (uniform(1, 1, 32768), uniform(8, 1, 32768)):
        yield variant("float8", shape, shape, {"dtype": FLOAT8})
    long, short = uniform(1, 1, 131072), uniform(1, 1, 1024)
    yield variant("window of 4096", uniform(1, 1, 4096), long, {"step": 4096}, window=4096)
    yield variant("capacity 131072", short, short, {"tokens": 131072, "step": 1024})
    yield variant("prefill window of 1024", PREFILL, PREFILL, {}, window=1024)
    yield variant("prefill sinks", PREFILL, PREFILL, {}, sinks=True)
    yield variant("prefill softcap", PREFILL, PREFILL, {}, softcap=30.0)
    yield variant("prefill float8", PREFILL, PREFILL, {"dtype": FLOAT8})
    for head_dim, value_dim in ((64, None), (256, None), (192, 128)):
        yield variant("prefill head size", PREFILL, replace(PREFILL, head_dim=head_dim, value_dim=value_dim), {})
    for group, norms in (("rope_kv_write", False), ("rope_kv_write with norms", True)):
        for shape in (uniform(1, 1, 2048), uniform(64, 1, 2048), PREFILL):
            yield Case(describe(group, shape), partial(against_floor, shape, norms))


def card_and_versions(peers: Sequence[str]) -> str:
    versions = [f"cuDNN {torch.backends.cudnn.version()}"]
    if "flash3" in peers:
        versions.append(flash3_version())
    if {"flashinfer", "xqa"} & set(peers):
        versions.append(flashinfer_version())
    return machine(*versions)


def main() -> None:
    benchmark = Benchmark(__doc__)
    benchmark.add_setting("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    arguments = benchmark.parse_args()
    benchmark.run(cases(arguments.peers), arguments, partial(card_and_versions, arguments.peers))


if __name__ == "__main__":
    main()
