"""mla_attention on listed shapes, beside FlashInfer's backends and FlashMLA's times from another run on an H100.

`DenseInputs` and `SparseInputs` time other options in the way that mla_drawn.py shows. Sparse shapes have no `peers`.
"""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import samebits
from attention_peers import ints
from checked_inputs import CheckedInputs, Run
from drawn import Request, mla_call
from drawn_benchmark import card_and_versions
from harness import Benchmark, Case, Row
from mla_drawn import PEERS, SCALE, Inputs, attend
from timing import input_sets, read_floor_us

SPARSE_KEYS, SPARSE_CONTEXT = 2048, 32768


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


class DenseInputs(Inputs):
    """The pages are in order, and our `q` is `[B, H, n, 576]`."""

    def __init__(self, shape: Dense) -> None:
        requests = [Request(shape.rows, keys) for keys in shape.lens]
        super().__init__(mla_call("listed", shape.heads, requests), shuffled=False)

    def ours(self, **options: Any) -> Run:
        return self._in_batches(len(self.call.requests), **options)


@cache
def packed_sequences(count: int) -> Tensor:
    """Copies of one random sequence in FlashMLA's format, `[count, SPARSE_CONTEXT, 656]`. None may be written to."""
    tokens = torch.randn(1, SPARSE_CONTEXT, 576, device="cuda", dtype=torch.bfloat16)
    one = tokens.new_empty((1, SPARSE_CONTEXT, 656), dtype=torch.uint8)
    samebits.mla_write(one, tokens[..., :512], tokens[..., 512:], ints([0]))
    return one.repeat(count, 1, 1)


class SparseInputs(CheckedInputs):
    """One `q [B, H, n, 576]`, one choice of keys for each row, and sets of caches."""

    def __init__(self, shape: Sparse) -> None:
        batch, rows, heads, _ = shape
        self.read_bytes = 656 * SPARSE_KEYS * batch * rows
        super().__init__(input_sets(self.read_bytes))
        count = self.sets * batch
        # Rounded up to a power of two, so that shapes share one allocation.
        self._caches = packed_sequences(1 << (count - 1).bit_length())[:count].unflatten(0, (self.sets, batch))
        self._q = torch.randn(batch, rows, heads, 576, device="cuda", dtype=torch.bfloat16)
        chosen = torch.rand(batch, rows, SPARSE_CONTEXT, device="cuda").topk(SPARSE_KEYS).indices
        self.indices = (chosen + SPARSE_CONTEXT * ints(range(batch))[:, None, None]).int()

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self._q.transpose(1, 2), self._caches[index]

    def ours(self, **options: Any) -> Run:
        """samebits.mla_attention with these options."""
        return lambda index: attend(*self[index], indices=self.indices, **options)

    def _expected(self) -> tuple[list[int], Tensor]:
        """The first and last rows."""
        q, indices, slots = (x.flatten(0, 1) for x in (self._q, self.indices, self._caches[0]))
        rows = [0, len(q) - 1]
        keys = samebits.reference.dequantize_latent(slots[indices[rows]]).float()
        return rows, (q[rows].float() @ keys.mT * SCALE).softmax(-1) @ keys[..., :512]


def measure_dense(shape: Dense, peers: Sequence[str], **options: Any) -> Row:
    batch, tokens = len(shape.lens), sum(shape.lens)
    row = DenseInputs(shape).measure(peers, **options)
    return {
        **row,
        "read_share": read_floor_us(1152 * tokens) / float(str(row["ours_us"])),
        "planned_us": samebits.plan_mla_attention(batch, shape.rows, shape.heads, tokens // batch).estimated_us,
        "flash_mla_dense_us": shape.flash_mla_us,  # not flash_mla_us, which would enter the ratio over FlashInfer
    }


def measure_sparse(shape: Sparse, **options: Any) -> Row:
    inputs = SparseInputs(shape)
    [our_us] = inputs.times({"ours": inputs.checked("samebits", inputs.ours(**options))}).values()
    plan = samebits.plan_mla_attention(*shape[:3], SPARSE_KEYS, topk=SPARSE_KEYS, cache_dtype=torch.uint8)
    return {
        "ours_us": our_us,
        "ratio": our_us / shape.flash_mla_us,
        "read_share": read_floor_us(inputs.read_bytes) / our_us,
        "planned_us": plan.estimated_us,
        "flash_mla_us": shape.flash_mla_us,
    }


def cases(peers: Sequence[str], **options: Any) -> Iterator[Case]:
    def key(kind: str, batch: int, shape: Dense | Sparse, keys: int) -> Row:
        return {"case": kind, "batch": batch, "rows": shape.rows, "heads": shape.heads, "keys": keys}

    for dense in DENSE:
        kind = "dense" if len(set(dense.lens)) == 1 else "ragged"
        measure = partial(measure_dense, dense, peers, **options)
        yield Case(key(kind, len(dense.lens), dense, max(dense.lens)), measure)
    for sparse in SPARSE:
        yield Case(key("sparse", sparse.batch, sparse, SPARSE_KEYS), partial(measure_sparse, sparse, **options))


def main() -> None:
    benchmark = Benchmark(__doc__)
    benchmark.add_setting("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    benchmark.add_setting("--kernel", choices=["mma", "wgmma"], help="in place of the planner's choice")
    arguments = benchmark.parse_args()
    options = {"kernel": arguments.kernel} if arguments.kernel else {}
    benchmark.run(cases(arguments.peers, **options), arguments, partial(card_and_versions, arguments.peers))


if __name__ == "__main__":
    main()
