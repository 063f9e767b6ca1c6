"""attention beside cuDNN, SDPA's flash backend, FlashInfer and its XQA, and its variants beside itself."""

import importlib.metadata
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import samebits
from attention_peers import PEERS, Kernel, Shape, ours
from harness import Benchmark, Case, Row
from timing import graph_us, input_sets, machine, read_floor_us, require_close

FLOAT8 = torch.float8_e4m3fn


class Contest(NamedTuple):
    group: str
    shape: Shape
    lanes: int | None = None
    peers: Sequence[str] = tuple(PEERS)


def uniform(batch: int, rows: int, keys: int, **heads: int) -> Shape:
    return Shape((keys,) * batch, rows, **heads)


# Batch and keys.
DECODE = [(1, 1024), (1, 8192), (1, 32768), (1, 131072), (8, 8192), (64, 1024), (64, 8192), (256, 2048)]
# On an H100, these batches' KV heads do not divide evenly among the SMs.
DECODE += [(12, 8192), (24, 8192)]
VERIFY = [(1, 1024), (1, 8192), (1, 32768), (8, 8192), (64, 8192)]

CONTESTS = [
    *(Contest("decode", uniform(batch, 1, keys)) for batch, keys in DECODE),
    *(Contest("verify", uniform(batch, 8, keys)) for batch, keys in VERIFY),
    Contest("skewed", Shape((65536,) + (512,) * 63), peers=["flashinfer"]),
    *(
        Contest("heads", uniform(batch, 1, 8192, **heads))
        for heads in ({"head_dim": 64}, {"head_dim": 256}, {"kv_heads": 32}, {"q_heads": 64})
        for batch in (1, 16)
    ),
    Contest("few heads", uniform(1, 1, 131072, q_heads=4, kv_heads=1), lanes=128),
    Contest("few heads", uniform(1, 1, 131072, q_heads=8, kv_heads=2), lanes=64),
    Contest("prefill", uniform(1, 2048, 2048), peers=["cudnn", "flash"]),
]


class Inputs:
    """A query, and sets of caches that are windows `step` tokens apart onto one buffer."""

    def __init__(self, shape: Shape, dtype: torch.dtype = torch.bfloat16, tokens: int = 0, step: int = 0) -> None:
        self._tokens = tokens or sum(shape.lens)
        self._step = step or self._tokens
        self.sets = input_sets(2 * self._step * shape.kv_heads * shape.head_dim * dtype.itemsize)
        size = (self._tokens + (self.sets - 1) * self._step, shape.kv_heads, shape.head_dim)
        self._q = torch.randn(shape.batch, shape.rows, shape.q_heads, shape.head_dim, device="cuda").bfloat16()
        self._k, self._v = (torch.randn(size, device="cuda", dtype=torch.bfloat16).to(dtype) for _ in "kv")

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor, Tensor]:
        window = slice(index * self._step, index * self._step + self._tokens)
        return self._q, self._k[window], self._v[window]

    def time(self, name: str, kernel: Kernel, want: Tensor) -> float:
        require_close(name, kernel(*self[0]), want)
        return graph_us(lambda index: kernel(*self[index]), self.sets)

    def expected(self, shape: Shape, keys: slice = slice(None)) -> Tensor:
        """Plain float32 attention of set 0, over `keys` of each sequence."""
        q, k, v = self[0]
        outs = []
        for rows, *sides in zip(
            q, k[: sum(shape.lens)].split(shape.lens), v[: sum(shape.lens)].split(shape.lens), strict=True
        ):
            seen_k, seen_v = (side[keys].float() for side in sides)
            scores = torch.einsum("nhgd,lhd->hgnl", rows.float().unflatten(1, (shape.kv_heads, -1)), seen_k)
            future = torch.ones_like(scores[0, 0], dtype=torch.bool).triu(len(seen_k) - shape.rows + 1)
            weights = (scores * shape.head_dim**-0.5).masked_fill(future, -torch.inf).softmax(-1)
            outs.append(torch.einsum("hgnl,lhd->nhgd", weights, seen_v).flatten(1, 2))
        return torch.stack(outs)


def describe(group: str, shape: Shape) -> dict[str, object]:
    heads = f"{shape.q_heads}/{shape.kv_heads}x{shape.head_dim}"
    return {"case": group, "batch": shape.batch, "rows": shape.rows, "keys": max(shape.lens), "heads": heads}


def planned_us(shape: Shape, **options: Any) -> float:
    mean_keys = sum(shape.lens) // shape.batch
    sizes = shape.batch, shape.rows, shape.q_heads, shape.kv_heads, shape.head_dim, mean_keys
    return samebits.plan_attention(*sizes, **options).estimated_us


def against_peers(contest: Contest, peers: Sequence[str]) -> Row:
    shape, inputs = contest.shape, Inputs(contest.shape)
    want = inputs.expected(shape)
    our_us = inputs.time("samebits", ours(shape, lanes=contest.lanes), want)
    times = {}
    for name in (name for name in peers if name in contest.peers):
        try:
            times[name] = inputs.time(name, PEERS[name](shape), want)
        except NotImplementedError:
            continue
        except RuntimeError as error:
            print(f"# {name} refuses {describe(contest.group, shape)}: {str(error).splitlines()[0]}")
    return {
        "ours_us": our_us,
        "ratio": our_us / min(times.values()) if times else None,
        "read_share": read_floor_us(shape.cache_bytes()) / our_us,
        "planned_us": planned_us(shape, lanes=contest.lanes),
        **{f"{name}_us": time for name, time in times.items()},
    }


def against_itself(group: str, base: Shape, shape: Shape, layout: dict[str, Any], options: dict[str, Any]) -> Row:
    """The ratio is a variant's time over that of the plain call on `base`. `layout` goes to the variant's `Inputs`."""
    inputs, plain = Inputs(shape, **layout), Inputs(base)
    cache_dtype = inputs[0][1].dtype
    if cache_dtype == FLOAT8:
        options = options | dict.fromkeys(("k_scale", "v_scale"), torch.ones(1, device="cuda"))
    base_us = plain.time("samebits", ours(base), plain.expected(base))
    want = inputs.expected(shape, slice(-options.get("window", 0), None))
    our_us = inputs.time(group, ours(shape, **options), want)
    return {
        "ours_us": our_us,
        "ratio": our_us / base_us,
        "read_share": read_floor_us(base.cache_bytes(cache_dtype.itemsize)) / our_us,
        "planned_us": planned_us(shape, cache_dtype=cache_dtype, window=options.get("window")),
        "plain_us": base_us,
    }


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


def card_and_versions(peers: Sequence[str]) -> str:
    versions = [f"cuDNN {torch.backends.cudnn.version()}"]
    if {"flashinfer", "xqa"} & set(peers):
        versions.append(f"FlashInfer {importlib.metadata.version('flashinfer-python')}")
    return machine(*versions)


def main() -> None:
    benchmark = Benchmark(__doc__)
    benchmark.add_setting("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    arguments = benchmark.parse_args()
    benchmark.run(cases(arguments.peers), arguments, partial(card_and_versions, arguments.peers))


if __name__ == "__main__":
    main()
