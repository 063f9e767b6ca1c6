"""The calls that bench/cpu.py times. Each takes a number, which picks one of several sets of inputs."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import linear, scaled_dot_product_attention

import samebits
from timing import require_close

BFLOAT16, FLOAT8 = torch.bfloat16, torch.float8_e4m3fn
COLD_BYTES = 600_000_000  # of all the sets of a case, so that no call finds its own in a cache


@dataclass(frozen=True)
class Calls:
    ours: Callable[[int], object]
    peers: Mapping[str, Callable[[int], object]]  # torch's forms of the call, the usual best one first
    read: Callable[[int], object]
    check: Callable[[], None]


class InputSets:
    """Copies of one tensor."""

    def __init__(self, one: Tensor) -> None:
        count = -(-COLD_BYTES // one.nbytes)
        while math.gcd(count, 30) > 1:  # so that each of up to 6 calls that take turns meets every set
            count += 1
        self._sets = one.expand(count, *one.shape).contiguous().unbind()

    def __len__(self) -> int:
        return len(self._sets)

    def __call__(self, number: int) -> Tensor:
        return self._sets[number % len(self._sets)]

    def read(self, number: int) -> Tensor:
        return self(number).view(torch.float32).sum()


def attention(
    dtype: torch.dtype, rows: int, keys: int = 8192, heads: tuple[int, int] = (32, 8), stored: torch.dtype | None = None
) -> Calls:
    """Torch has no float8 cache, so it reads one of `dtype`. It is spared the causal mask where that helps it."""
    shape = (2, 1, heads[1], keys, 128)
    q, caches = torch.randn(1, heads[0], rows, 128).to(dtype), InputSets(torch.randn(shape).to(stored or dtype))
    theirs = InputSets(caches(0).to(dtype)) if stored else caches

    def folded(kv: Tensor) -> Tensor:
        return scaled_dot_product_attention(q.view(1, heads[1], -1, 128), *kv).view(q.shape)

    def check() -> None:
        require_close("attention", samebits.attention(q, *caches(0), causal=False), folded(caches(0).to(dtype)))

    peers = {
        "folded": lambda i: folded(theirs(i)),
        "enable_gqa": lambda i: scaled_dot_product_attention(q, *theirs(i), enable_gqa=True, is_causal=rows == keys),
    }
    return Calls(lambda i: samebits.attention(q, *caches(i)), peers, caches.read, check)


def mla(heads: int, packed: bool = False) -> Calls:
    """One row over 8,192 keys. Torch has no 656-byte format, so it reads bfloat16."""
    q, theirs = torch.randn(1, heads, 1, 576).to(BFLOAT16), InputSets(torch.randn(1, 8192, 576).to(BFLOAT16))
    caches = theirs
    if packed:
        tokens = torch.empty(1, 8192, 656, dtype=torch.uint8)
        samebits.mla_write(tokens, *theirs(0).split([512, 64], -1), torch.tensor([0]))
        caches = InputSets(tokens)

    def matmuls(i: int) -> Tensor:
        return (q[0, :, 0] * 0.07 @ theirs(i)[0].T).softmax(-1) @ theirs(i)[0, :, :512]

    def folded(i: int) -> Tensor:
        keys = theirs(i)[None]  # equal head sizes keep torch on its fused kernel
        return scaled_dot_product_attention(q.transpose(1, 2), keys, keys, scale=0.07)[..., :512]

    def ours(i: int) -> Tensor:
        return samebits.mla_attention(q, caches(i), scale=0.07)

    def check() -> None:
        for peer in (matmuls, folded):
            require_close("mla_attention", ours(0).flatten(), peer(0).flatten(), 0.1 if packed else 2e-2)

    return Calls(ours, {"matmuls": matmuls, "folded": folded}, caches.read, check)


def projection(dtype: torch.dtype, rows: int) -> Calls:
    x, weights = torch.randn(rows, 4096).to(dtype), InputSets(torch.randn(4096, 4096).to(dtype))
    peers = {"linear": lambda i: linear(x, weights(i)), "weight first": lambda i: weights(i) @ x.T}
    if rows == 1:
        peers["mv"] = lambda i: weights(i).mv(x[0])

    def check() -> None:
        require_close("linear", samebits.linear(x, weights(0)), linear(x, weights(0)))

    return Calls(lambda i: samebits.linear(x, weights(i)), peers, weights.read, check)


def quantized_projections(rows: int) -> dict[str, Callable[[int], object]]:
    """Our `linear` on one matrix in bfloat16, and in each quantised format with `quantize`'s defaults."""
    x, dense = torch.randn(rows, 4096).to(BFLOAT16), InputSets(torch.randn(4096, 4096).to(BFLOAT16))

    def call_with(weight: samebits.QuantizedWeight) -> Callable[[int], object]:
        require_close("linear", samebits.linear(x, weight), linear(x.float(), weight.dequantize().float()))
        codes = InputSets(weight.codes)
        copies = [replace(weight, codes=codes(i), scales=weight.scales.clone()) for i in range(len(codes))]
        return lambda i: samebits.linear(x, copies[i % len(copies)])

    calls = {f"{form}_ms": call_with(samebits.quantize(dense(0), form)) for form in ("int4", "float8")}
    return {"bfloat16_ms": lambda i: samebits.linear(x, dense(i)), **calls}


def head(rows: int, rank: int | None, form: Literal["int8", "int4"] | None = None) -> Calls:
    """64 candidates of Llama-3.2-1B's head, beside torch's full head. With no rank, our own full head."""
    hidden = torch.randn(rows, 2048).to(BFLOAT16)
    lm_head = torch.empty(128256, 2048, dtype=BFLOAT16).normal_(std=0.02)
    peers = {
        "full head": lambda _: linear(hidden, lm_head).topk(64),
        "full head, weight first": lambda _: (lm_head @ hidden.T).T.topk(64),
        **({"full head, mv": lambda _: lm_head.mv(hidden[0]).topk(64)} if rows == 1 else {}),
    }
    if rank is None:
        return Calls(
            lambda _: samebits.linear(hidden, lm_head).topk(64),
            peers,
            lambda _: lm_head.view(torch.float32).sum(),
            lambda: require_close("linear", samebits.linear(hidden, lm_head), linear(hidden, lm_head)),
        )
    down, up, scale = torch.randn(rank, 2048).mul(0.02).to(BFLOAT16), torch.randn(128256, rank).to(BFLOAT16), None
    if form:
        up, scale = samebits.quantize_up(up, form)
    copy = up.clone()  # the full heads between the calls empty the caches

    def ours(_: int) -> tuple[Tensor, Tensor]:
        return samebits.candidate_head(hidden, down, up, lm_head, 64, up_scale=scale)

    def check() -> None:
        want, _ = samebits.reference.candidate_head(hidden, down, up, lm_head, 64, up_scale=scale)
        if (ours(0)[0][:, :, None] == want[:, None]).any(-1).float().mean() < 0.95:
            raise AssertionError("candidate_head is wrong: its ids are not the reference's")

    return Calls(ours, peers, lambda _: copy.view(torch.float32).sum(), check)


MAIN_CASES = {
    "attention float32 1 row": partial(attention, torch.float32, 1),
    "attention bfloat16 1 row": partial(attention, BFLOAT16, 1),
    "attention bfloat16 8 rows": partial(attention, BFLOAT16, 8),
    "linear bfloat16 1 row": partial(projection, BFLOAT16, 1),
    "linear bfloat16 8 rows": partial(projection, BFLOAT16, 8),
    "mla bfloat16 16 heads": partial(mla, 16),
}
CASES = {
    **MAIN_CASES,
    "attention float8 1 row": partial(attention, BFLOAT16, 1, stored=FLOAT8),
    "attention bfloat16 prefill 1024": partial(attention, BFLOAT16, 1024, 1024),
    "attention float32 prefill 1024": partial(attention, torch.float32, 1024, 1024),
    "mla bfloat16 128 heads": partial(mla, 128),
    "mla 656 bytes 16 heads": partial(mla, 16, packed=True),
    "linear bfloat16 16 rows": partial(projection, BFLOAT16, 16),
    "linear bfloat16 64 rows": partial(projection, BFLOAT16, 64),
    "linear bfloat16 256 rows": partial(projection, BFLOAT16, 256),
    "linear float16 8 rows": partial(projection, torch.float16, 8),
    "linear float32 1 row": partial(projection, torch.float32, 1),
    "linear float32 8 rows": partial(projection, torch.float32, 8),
    "linear float32 256 rows": partial(projection, torch.float32, 256),
    "full head 1 row": partial(head, 1, None),
    "candidate head rank 256 1 row": partial(head, 1, 256),
    "candidate head rank 256 8 rows": partial(head, 8, 256),
    "candidate head rank 512 int8 1 row": partial(head, 1, 512, "int8"),
    "candidate head rank 512 int4 1 row": partial(head, 1, 512, "int4"),
}
SCALING_CASES = {
    **{name: make for name, make in MAIN_CASES.items() if "bfloat16" in name},
    "attention bfloat16 one KV head 32768 keys": partial(attention, BFLOAT16, 1, 32768, (8, 1)),
}
