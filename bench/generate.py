"""The decoder beside compiled torch and transformers, on random bfloat16 weights of Llama 3's shapes.

A step is the time from one token to the next in `generate`, host included, at 1,024 keys on average: the median of
three texts' means. Its peer is a replayed graph with no host work. `pass_us` is our pass alone, timed as the peer is.
"""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

import torch
import transformers
from torch import Tensor

import samebits
from generate_peer import compiled_step
from harness import Benchmark, Case, Row
from samebits.models.blocks import CacheSize, LayerCache, PassInputs
from samebits.models.transformer import Transformer
from timing import graph_us, machine, require_close

VOCAB, KEYS, PREFILL = 128256, 1024, 2048
WARM_TOKENS, TIMED_TOKENS, TEXTS = 40, 128, 3  # the first prompt's warm tokens outlast the others' prefill
SHAPES = {
    "1b": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "8b": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
}
# Two bfloat16 forward passes drift apart layer by layer; a wrong one is off by about 1.
TOLERANCE = 0.2


def random_model(shape: str) -> Any:
    config = transformers.LlamaConfig(
        vocab_size=VOCAB, num_attention_heads=32, num_key_value_heads=8, max_position_embeddings=8192,
        eos_token_id=None, **SHAPES[shape],
    )  # fmt: skip
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def token_us(decoder: samebits.Decoder, batch: int, **options: Any) -> tuple[float, float]:
    """The time from one token to the next once the graphs are captured, and the tokens a pass."""
    prompts = torch.randint(0, VOCAB, (batch, KEYS - WARM_TOKENS - TIMED_TOKENS // 2)).tolist()
    times: list[float] = []

    def note(index: int, _token: int, _logits: Tensor) -> None:
        if index == 0:
            times.append(time.perf_counter())

    spans = []
    for _ in range(TEXTS):
        result = decoder.generate(prompts, WARM_TOKENS + TIMED_TOKENS, on_token=note, **options)[0]
        spans.append(times[-1] - times[-1 - TIMED_TOKENS])
    return statistics.median(spans) * 1e6 / TIMED_TOKENS, len(result.tokens) / result.passes


def forward_pass(model: Transformer, tokens: Tensor, cache: list[LayerCache]) -> Callable[[], Tensor]:
    """A call that gives the logits of `tokens [batch, rows]`, which are at the last positions of a full cache."""
    batch, rows = tokens.shape
    positions, sequences = torch.arange(KEYS - rows, KEYS).expand(batch, rows), torch.arange(batch + 1)
    slots, lengths = positions + KEYS * sequences[:-1, None], torch.full((batch,), KEYS)
    inputs = PassInputs(tokens.flatten(), positions.flatten(), slots.flatten(), rows * sequences, lengths)
    inputs = inputs._replace(row_offsets=None) if rows == 1 else inputs
    logits = cache.new_empty(batch * rows, VOCAB)
    return lambda: model.head(model.forward(inputs, cache), logits)


def compared(ours: float, peer: str, theirs: float, **more: float) -> Row:
    return {"ours_us": ours, "peer": peer, "peer_us": theirs, "ratio": ours / theirs, **more}


def random_cache(model: Transformer, batch: int) -> list[LayerCache]:
    return [[side.normal_() for side in layer] for layer in model.new_cache(CacheSize(batch, KEYS))]


def step(decoder: samebits.Decoder, batch: int) -> Row:
    model, tokens = decoder._model, torch.randint(0, VOCAB, (batch, 1))
    cache = random_cache(model, batch)
    ours, theirs = forward_pass(model, tokens, cache), compiled_step(model, tokens[:, 0], cache)
    require_close("samebits", ours(), theirs(), TOLERANCE)
    pass_us, peer_us = graph_us(lambda _: ours(), 1), graph_us(lambda _: theirs().argmax(-1), 1)
    us, _ = token_us(decoder, batch)
    return compared(us, "compiled torch", peer_us, pass_us=pass_us, tokens_per_s=batch * 1e6 / us)


def verify(decoder: samebits.Decoder, rows: int) -> Row:
    cache = random_cache(decoder._model, 1)

    def pass_us(rows: int) -> float:
        call = forward_pass(decoder._model, torch.randint(0, VOCAB, (1, rows)), cache)
        return graph_us(lambda _: call(), 1)

    one_row = pass_us(1)
    return compared(pass_us(rows), "our pass of 1 row", one_row)


def ngram(decoder: samebits.Decoder) -> Row:
    """Random weights sample random text, so no draft is accepted; a round has its 5 rows all the same."""
    plain, _ = token_us(decoder, 1, temperature=1.0)
    drafted, tokens_per_pass = token_us(decoder, 1, temperature=1.0, draft="ngram", adapt=False)
    return compared(drafted, "our step", plain, tokens_per_pass=tokens_per_pass)


def prefill(decoder: samebits.Decoder, hf_model: Any) -> Row:
    ids = torch.randint(0, VOCAB, (1, PREFILL))
    prompts = ids.tolist()

    def theirs() -> Tensor:
        return hf_model(ids, logits_to_keep=1).logits[0, -1]

    def median_us(call: Callable[[], object]) -> float:
        times = []
        for _ in range(7):
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        return statistics.median(times[2:]) * 1e6

    decoder.generate(prompts, 1, on_token=lambda *seen: require_close("samebits", seen[2], theirs(), TOLERANCE))
    ours = median_us(lambda: decoder.generate(prompts, 1))
    return compared(ours, "transformers", median_us(lambda: theirs().argmax().item()))


def cases(shared: bool) -> Iterator[Case]:
    @lru_cache(maxsize=1)
    def models(shape: str) -> tuple[samebits.Decoder, Any]:
        hf_model = random_model(shape)
        return samebits.Decoder.from_transformers(hf_model, copy=not shared), hf_model

    runs: dict[str, Callable[[samebits.Decoder, Any], Row]] = {
        "step, batch 1": lambda decoder, _: step(decoder, 1),
        "verify, 8 rows": lambda decoder, _: verify(decoder, 8),
        "verify, 16 rows": lambda decoder, _: verify(decoder, 16),
        "n-gram drafts, none accepted": lambda decoder, _: ngram(decoder),
        "step, batch 64": lambda decoder, _: step(decoder, 64),
        f"prefill, {PREFILL} tokens": prefill,
    }

    def measure(shape: str, case: str) -> Row:
        return runs[case](*models(shape))

    return (Case({"model": shape, "case": case}, partial(measure, shape, case)) for shape in SHAPES for case in runs)


def main() -> None:
    benchmark = Benchmark(__doc__)
    benchmark.add_setting("--shared", action="store_true", help="share the transformers model's weights")
    arguments = benchmark.parse_args()
    torch.set_default_device("cuda")
    torch.set_grad_enabled(False)
    benchmark.run(cases(arguments.shared), arguments, partial(machine, f"transformers {transformers.__version__}"))


if __name__ == "__main__":
    main()
