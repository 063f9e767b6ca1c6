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
LINEAR_CALLS_IN_A_BAND = 24
ATTENTION_CALLS_IN_A_BAND = 12
LONGEST_CONTEXT = 131_072
MLA_CONTENT, MLA_ROTARY = 512, 64
# One GPU's heads, and each sequence's rows.
MLA_BANDS = {
    "few heads": [(8, 1), (16, 1), (16, 2), (20, 1), (32, 1)],
    "many heads": [(16, 4), (64, 1), (64, 2), (128, 1), (128, 2)],
}


class LinearCall(NamedTuple):
    band: str
    outputs: int
    inputs: int
    rows: int


class Request(NamedTuple):
    rows: int
    keys: int
    """With those of the new rows."""


class AttentionCall(NamedTuple):
    """One ragged, causal call."""

    band: str
    q_heads: int
    kv_heads: int
    head_dim: int
    requests: Sequence[Request]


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
        for _ in range(LINEAR_CALLS_IN_A_BAND):
            outputs, inputs = generator.choice(one_gpus_share(generator).matrices())
            yield LinearCall(band, outputs, inputs, log_uniform(generator, *rows))


def running_requests(generator: random.Random, count: int, rows: int) -> list[Request]:
    """Their contexts are log-normal, about a median that is lower in a large batch, since they share one memory."""
    median = log_uniform(generator, 300, min(max(550_000 // count, 300), 20_000))
    contexts = [min(int(median * generator.lognormvariate(0, 0.9)), LONGEST_CONTEXT) for _ in range(count)]
    return [Request(rows, context + rows) for context in contexts]


def decode_requests(generator: random.Random) -> list[Request]:
    return running_requests(generator, count=log_uniform(generator, 1, 400), rows=1)


def verify_requests(generator: random.Random) -> list[Request]:
    return running_requests(generator, count=log_uniform(generator, 1, 64), rows=log_uniform(generator, 2, 16))


def prefill_requests(generator: random.Random) -> list[Request]:
    """Two times in five, a later chunk of one long prompt. Otherwise up to 8 whole prompts."""
    if generator.random() < 0.4:
        chunk = log_uniform(generator, 256, 4096)
        return [Request(chunk, log_uniform(generator, 1024, 32_768) + chunk)]
    lengths = [log_uniform(generator, 64, 4096) for _ in range(log_uniform(generator, 1, 8))]
    return [Request(length, length) for length in lengths]


def mixed_requests(generator: random.Random) -> list[Request]:
    """The decode rows come first."""
    return running_requests(generator, count=log_uniform(generator, 8, 200), rows=1) + prefill_requests(generator)


ATTENTION_BANDS = {
    "decode": decode_requests,
    "verify": verify_requests,
    "mixed": mixed_requests,
    "prefill": prefill_requests,
}


def attention_calls(seed: int) -> Iterator[AttentionCall]:
    generator = random.Random(seed)
    for band, draw_requests in ATTENTION_BANDS.items():
        for _ in range(ATTENTION_CALLS_IN_A_BAND):
            model = one_gpus_share(generator)
            yield AttentionCall(band, model.q_heads, model.kv_heads, model.head_dim, draw_requests(generator))


def mla_call(band: str, heads: int, requests: Sequence[Request]) -> AttentionCall:
    return AttentionCall(band, heads, 1, MLA_CONTENT + MLA_ROTARY, requests)


def mla_calls(seed: int) -> Iterator[AttentionCall]:
    generator = random.Random(seed)
    for band, choices in MLA_BANDS.items():
        for _ in range(ATTENTION_CALLS_IN_A_BAND):
            heads, rows = generator.choice(choices)
            yield mla_call(band, heads, running_requests(generator, log_uniform(generator, 1, 256), rows))


def summary(ratios: Sequence[float]) -> str:
    return f"geometric mean {statistics.geometric_mean(ratios):.2f}, worst {max(ratios):.2f}, of {len(ratios)} calls"
