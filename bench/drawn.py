"""Calls that a server makes, drawn from a seed, so that no figure rests on shapes that the kernels were tuned for."""

import math
import random
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple


class Model(NamedTuple):
    hidden: int
    inner: int
    q_heads: int
    kv_heads: int
    head_dim: int

    def matrices(self) -> list[tuple[int, int]]:
        """The outputs and inputs of a layer's four products: QKV, attention's output, gate with up, and down."""
        queries, keys = self.q_heads * self.head_dim, self.kv_heads * self.head_dim
        hidden, inner = self.hidden, self.inner
        return [(queries + 2 * keys, hidden), (hidden, queries), (2 * inner, hidden), (hidden, inner)]


MODELS = {
    "Qwen3-0.6B": Model(1024, 3072, 16, 8, 128),
    "Llama-3.2-1B": Model(2048, 8192, 32, 8, 64),
    "Qwen3-4B": Model(2560, 9728, 32, 8, 128),
    "Gemma-3-4B": Model(2560, 10240, 8, 4, 256),
    "Llama-3.2-3B": Model(3072, 8192, 24, 8, 128),
    "Qwen3-8B": Model(4096, 12288, 32, 8, 128),
    "Llama-3.1-8B": Model(4096, 14336, 32, 8, 128),
    "Qwen3-14B": Model(5120, 17408, 40, 8, 128),
    "Llama-3.1-70B": Model(8192, 28672, 64, 8, 128),
}
LINEAR_BANDS = {"few rows": (1, 16), "batch": (17, 256), "prefill": (257, 8192)}
CALLS_IN_A_BAND = 24


class LinearCall(NamedTuple):
    band: str
    outputs: int
    inputs: int
    rows: int


def log_uniform(generator: random.Random, low: int, high: int) -> int:
    return round(math.exp(generator.uniform(math.log(low), math.log(high))))


def one_gpus_share(generator: random.Random) -> Model:
    """Of a model under tensor parallelism: the larger it is, the more GPUs it may be spread over."""
    model = generator.choice(list(MODELS.values()))
    gpus = generator.choice((2, 4, 8) if model.hidden >= 8192 else (1, 2) if model.hidden >= 4096 else (1,))
    kv_heads = max(model.kv_heads // gpus, 1)
    return Model(model.hidden, model.inner // gpus, model.q_heads // gpus, kv_heads, model.head_dim)


def linear_calls(seed: int) -> Iterator[LinearCall]:
    generator = random.Random(seed)
    for band, rows in LINEAR_BANDS.items():
        for _ in range(CALLS_IN_A_BAND):
            outputs, inputs = generator.choice(one_gpus_share(generator).matrices())
            yield LinearCall(band, outputs, inputs, log_uniform(generator, *rows))


def summary(ratios: Sequence[float]) -> str:
    return f"geometric mean {statistics.geometric_mean(ratios):.2f}, worst {max(ratios):.2f}, of {len(ratios)} calls"
