"""mla_attention beside both of FlashInfer's MLA backends, and beside FlashMLA's times from another run on an H100."""

import importlib.metadata
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

import samebits
from attention_peers import PAGE, Shape, ints
from harness import Benchmark, Case, Row
from timing import graph_us, input_sets, machine, read_floor_us, require_close

SCALE = 192**-0.5
BACKENDS = ("fa2", "fa3")
SPARSE_KEYS, SPARSE_CONTEXT = 2048, 32768
LANES_BY_BATCH = {16: {"four_lanes_us": 4}, 128: {"one_lane_us": 1}}

Kernel = Callable[[Tensor], Tensor]
"""A cache in; `[B, H, n, 512]` out."""


class Dense(NamedTuple):
    lens: tuple[int, ...]
    rows: int
    heads: int
    flash_mla_us: float | None = None


class Sparse(NamedTuple):
    batch: int
    rows: int
    heads: int
    flash_mla_us: float


DENSE = [
    Dense((8192,), 1, 16, 25.2),
    Dense((8192,), 1, 128, 25.7),
    Dense((8192,) * 16, 1, 16, 58.9),
    Dense((4096,) * 128, 1, 16, 199.7),
    Dense((4096,) * 128, 2, 16, 202.0),
    Dense((4096,) * 128, 1, 128, 239.1),
    Dense((4096,) * 128, 2, 128, 456.1),
    Dense((1024,), 1, 128),
    Dense((65536,), 1, 16),
    Dense((8192,) * 16, 1, 128),
    Dense((8192,) * 48, 1, 16),
    Dense((65536,) + (512,) * 127, 1, 16),
    Dense(tuple(range(64, 8193, 64)), 1, 128),
]
SPARSE = [
    Sparse(1, 1, 128, 18.3),
    Sparse(16, 1, 128, 42.6),
    Sparse(128, 1, 64, 132.0),
    Sparse(128, 2, 128, 381.4),
]


def flashinfer_kernel(backend: str, q: Tensor, lens: Sequence[int]) -> Kernel:
    import flashinfer

    batch, heads, rows, _ = q.shape
    starts = [0, *accumulate(length // PAGE for length in lens)]
    wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(q.new_zeros(1 << 28, dtype=torch.uint8), backend=backend)
    layout = ints(range(0, batch * rows + 1, rows)), ints(starts), ints(range(starts[-1])), ints(lens)
    wrapper.plan(*layout, heads, 512, 64, PAGE, rows > 1, SCALE, q.dtype, q.dtype)
    parts = q.transpose(1, 2).flatten(0, 1).split(512, -1)
    return lambda cache: wrapper.run(*parts, *cache.split(512, -1)).unflatten(0, (batch, rows)).transpose(1, 2)


def random_queries(batch: int, rows: int, heads: int) -> Tensor:
    return torch.randn(batch, rows, heads, 576, device="cuda", dtype=torch.bfloat16).transpose(1, 2)


def last_row(q: Tensor, keys: Tensor) -> Tensor:
    """Plain float32 attention of the last sequence's last row."""
    return (q[-1, :, -1].float() @ keys.float().T * SCALE).softmax(-1) @ keys[:, :512].float()


def time_kernel(name: str, kernel: Kernel, caches: Tensor, want: Tensor) -> float:
    require_close(name, kernel(caches[0])[-1, :, -1], want)
    return graph_us(lambda index: kernel(caches[index]), len(caches))


def our_times(q: Tensor, caches: Tensor, want: Tensor, **arguments: Any) -> dict[str, float]:
    """With the default lanes; and at batches of 16 and 128, with the setting that suits them too."""

    def with_lanes(lanes: int | None) -> Kernel:
        return lambda cache: samebits.mla_attention(q, cache, scale=SCALE, lanes=lanes, **arguments)

    settings = {"ours_us": None, **LANES_BY_BATCH.get(len(q), {})}
    return {name: time_kernel("samebits", with_lanes(lanes), caches, want) for name, lanes in settings.items()}


def ratios(ours: dict[str, float], peer_us: float | None) -> dict[str, float]:
    return {name.replace("_us", "_ratio"): time / peer_us for name, time in ours.items()} if peer_us else {}


def measure_dense(case: Dense, backends: Sequence[str], **options: Any) -> Row:
    batch, tokens = len(case.lens), sum(case.lens)
    q = random_queries(batch, case.rows, case.heads)
    caches = torch.randn(input_sets(1152 * tokens), tokens // PAGE, PAGE, 576, device="cuda", dtype=torch.bfloat16)
    want = last_row(q, caches[0].flatten(0, 1)[-case.lens[-1] :])
    ours = our_times(
        q, caches, want, seq_lens=ints(case.lens), block_table=Shape(case.lens).block_table(PAGE), **options
    )
    peers = {f"{name}_us": time_kernel(name, flashinfer_kernel(name, q, case.lens), caches, want) for name in backends}
    return {
        **ours,
        **ratios(ours, min(peers.values(), default=None)),
        "read_share": read_floor_us(1152 * tokens) / min(ours.values()),
        "planned_us": samebits.plan_mla_attention(batch, case.rows, case.heads, tokens // batch).estimated_us,
        **peers,
        "flash_mla_dense_us": case.flash_mla_us,  # not flash_mla_us, which would enter the ratio over FlashInfer
    }


def measure_sparse(case: Sparse, **options: Any) -> Row:
    q, read_bytes = random_queries(case.batch, case.rows, case.heads), 656 * SPARSE_KEYS * case.batch * case.rows
    caches = q.new_empty((input_sets(read_bytes), case.batch, SPARSE_CONTEXT, 656), dtype=torch.uint8)
    tokens = torch.randn(1, SPARSE_CONTEXT, 576, device="cuda", dtype=torch.bfloat16)
    one = torch.empty_like(caches[0, :1])
    samebits.mla_write(one, *tokens.split(512, -1), ints([0]))
    caches.copy_(one)
    chosen = torch.rand(case.batch, case.rows, SPARSE_CONTEXT, device="cuda").topk(SPARSE_KEYS).indices
    indices = (chosen + SPARSE_CONTEXT * ints(range(case.batch))[:, None, None]).int()
    want = last_row(q, samebits.reference.dequantize_latent(one)[0, chosen[-1, -1]])
    ours = our_times(q, caches, want, indices=indices, **options)
    plan = samebits.plan_mla_attention(*case[:3], SPARSE_KEYS, topk=SPARSE_KEYS, cache_dtype=torch.uint8)
    return {
        **ours,
        **ratios(ours, case.flash_mla_us),
        "read_share": read_floor_us(read_bytes) / min(ours.values()),
        "planned_us": plan.estimated_us,
        "flash_mla_us": case.flash_mla_us,
    }


def cases(backends: Sequence[str], kernel: str | None) -> Iterator[Case]:
    def key(kind: str, batch: int, shape: Dense | Sparse, keys: int) -> Row:
        return {"case": kind, "batch": batch, "rows": shape.rows, "heads": shape.heads, "keys": keys}

    for dense in DENSE:
        kind = "dense" if len(set(dense.lens)) == 1 else "ragged"
        measure = partial(measure_dense, dense, backends, kernel=kernel)
        yield Case(key(kind, len(dense.lens), dense, max(dense.lens)), measure)
    for sparse in SPARSE:
        yield Case(key("sparse", sparse.batch, sparse, SPARSE_KEYS), partial(measure_sparse, sparse, kernel=kernel))


def card_and_versions(backends: Sequence[str]) -> str:
    return machine(f"FlashInfer {importlib.metadata.version('flashinfer-python')}") if backends else machine()


def main() -> None:
    benchmark = Benchmark(__doc__)
    benchmark.add_setting("--peers", nargs="*", choices=BACKENDS, default=list(BACKENDS))
    benchmark.add_setting("--kernel", choices=["mma", "wgmma"], help="in place of the planner's choice")
    arguments = benchmark.parse_args()
    benchmark.run(cases(arguments.peers, arguments.kernel), arguments, partial(card_and_versions, arguments.peers))


if __name__ == "__main__":
    main()
